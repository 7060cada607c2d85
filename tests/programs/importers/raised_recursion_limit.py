"""Reads a file with Python's recursion limit raised so far that it guards no stack."""

import sys

from otel_infer import analysis

sys.setrecursionlimit(10**6)
analysis.analyze(sys.argv[1])
