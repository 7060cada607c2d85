"""Tracing with no change to the program."""
