"""Turns records into a report, a comparison or the explanation of one run.

`loading` and `samples` collect the times. `breakdown`, `comparison` and `explanation` analyse them.
"""
