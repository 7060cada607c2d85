"""Looks for a runtime without importing it, and prints the modules that are then loaded."""

import importlib.util
import sys

importlib.util.find_spec("torch")
print(*sys.modules)
