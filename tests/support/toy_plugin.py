"""Installs the toy runtime of `tests/programs/adapters/toy`, and its adapter's entry point."""

import importlib
import shutil
import sys
from contextlib import contextmanager

from otel_infer._adapters.registry import registry
from support.processes import PROGRAMS


@contextmanager
def toy_installer(folder, monkeypatch):
    """Yield a function that installs it, for this process and its children, and returns it."""

    def install(fault="", entry="toyrt = toy_adapter"):
        shutil.copytree(PROGRAMS / "adapters" / "toy", folder, dirs_exist_ok=True)
        (info := folder / "toy-2.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: toy\nVersion: 2.0\n")
        (info / "entry_points.txt").write_text(f"[otel_infer.adapters]\n{entry}\n")
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
        monkeypatch.setenv("TOY_FAULT", fault)
        registry.cache_clear()
        return importlib.import_module("toyrt")

    try:
        yield install
    finally:
        registry.cache_clear()
        for name in ("toyrt", "toy_adapter"):
            sys.modules.pop(name, None)
