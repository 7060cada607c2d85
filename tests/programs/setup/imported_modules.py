"""Prints the modules that importing `configure` loads."""

import sys

from otel_infer import configure  # noqa: F401

print(*sys.modules)
