"""Starts a hook's trial, as a script in a process of its own, where a crash harms nobody.

The trial's `main` gets the runtime, then each file as a module, then its own arguments. Files are
loaded by their paths, because importing otel_infer would take longer than most trials do.
"""

import importlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any


def _load(path: str) -> Any:
    spec = importlib.util.spec_from_file_location(Path(path).name.partition(".")[0], path)
    if spec is None or spec.loader is None:
        raise RuntimeError(f"{path} cannot be loaded")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main(
    search_path: list[str],
    script: str,
    runtime_name: str,
    runtime_file: str,
    files: list[str],
    arguments: list[str],
) -> None:
    sys.path[:] = search_path
    trial = _load(script)
    # Importing a module that is None here fails at once.
    sys.modules.update(dict.fromkeys(getattr(trial, "NOT_IMPORTED", ()), None))
    runtime = importlib.import_module(runtime_name)
    if runtime.__file__ != runtime_file:
        raise RuntimeError("a new process imports another copy of it")
    trial.main(runtime, *map(_load, files), *arguments)


if __name__ == "__main__":
    try:
        main(*json.loads(sys.argv[1]))
    except Exception as error:
        sys.exit(" ".join(str(error).split()))  # Only the last line is read.
