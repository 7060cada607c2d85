"""Tracing with no change to the program."""

from typing import Final

# How `otel-infer run` tells its processes when it began, in Unix nanoseconds.
STARTED_VARIABLE: Final = "_OTEL_INFER_STARTED"
