"""Prints the error for an object that no adapter takes, and its cause, when `torch` is broken."""

import sys
import types

import otel_infer

sys.modules["torch"] = types.ModuleType("torch")
try:
    otel_infer.configure().instrument({})
except TypeError as error:
    print(error, "|", type(error.__cause__).__name__)
