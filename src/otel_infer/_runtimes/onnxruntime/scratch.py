"""A private folder for each profiled run. Once it is gone, ONNX Runtime can write nothing more."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

from otel_infer._pipeline.process import is_multiprocessing_child

_PREFIX: Final = "otel-infer-run-"
_STALE_SECONDS: Final = 3600

# Empty ones, kept while runs come fast: making and removing one costs as much as reading a profile.
_spare: Final[list[str]] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spare.clear)


def take_folder() -> str:
    try:
        return _spare.pop()
    except IndexError:
        return tempfile.mkdtemp(prefix=_PREFIX)


def release_folder(folder: str, *, reusable: bool) -> None:
    """It is `reusable` only if no run can still write there."""
    try:
        for name in os.listdir(folder):
            os.unlink(f"{folder}/{name}")
        # A pool kills its workers as soon as their work is done.
        if reusable and not is_multiprocessing_child():
            _spare.append(folder)
        else:
            os.rmdir(folder)
    except OSError:  # Another run that shares the caller's options has just written there.
        shutil.rmtree(folder, ignore_errors=True)


def remove_spare_folders() -> None:
    with suppress(IndexError):
        while True:
            release_folder(_spare.pop(), reusable=False)


def remove_stale_folders() -> None:
    """Those of processes that were killed in mid-run."""
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError):
                status = folder.lstat()
                ours = not hasattr(os, "getuid") or status.st_uid == os.getuid()
                if ours and time.time() - status.st_mtime > _STALE_SECONDS:
                    shutil.rmtree(folder)  # which follows no link
