"""Reads profiles and traces into the same records as live runs.

`files` is the way in. Each format has a module, and most make the trees of `tree`.
"""
