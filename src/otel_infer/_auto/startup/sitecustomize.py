"""Starts tracing in each Python process under `otel-infer run`."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _run_the_one_we_hide() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    try:
        from otel_infer._auto import hooks
    except (ImportError, ValueError) as error:  # The second is a ConfigurationError.
        print(f"otel-infer: {sys.executable} is not traced: {error}", file=sys.stderr)
    else:
        hooks.start(writes_tables=True)


if __name__ == "sitecustomize":
    _start()
    _run_the_one_we_hide()
