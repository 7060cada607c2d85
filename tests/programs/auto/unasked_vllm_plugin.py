"""Loads vLLM's plugin, and prints the modules that this took from outside the standard library."""

import importlib
import sys

before = set(sys.modules)
importlib.import_module("otel_infer._auto.vllm_plugin").register()
new = set(sys.modules) - before
print(*sorted(name for name in new if name.partition(".")[0] not in sys.stdlib_module_names))
