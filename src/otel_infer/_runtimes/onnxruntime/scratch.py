"""A private folder for each profiled run. Once it is gone, ONNX Runtime can write nothing more."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

_PREFIX: Final = "otel-infer-run-"
_STALE_SECONDS: Final = 3600
_BLOCK_BYTES: Final = 4096  # A file system may keep less than a block in the inode.


def make_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix=_PREFIX))


def check_room(folder: Path) -> None:
    """Raise the OSError that ONNX Runtime would have met there, and kept to itself."""
    (folder / "room").write_bytes(bytes(_BLOCK_BYTES))


def remove_folder(folder: Path) -> None:
    for _ in range(2):  # Another run that shares the caller's options may just have written there.
        shutil.rmtree(folder, ignore_errors=True)


def remove_stale_folders() -> None:
    """Those of processes that were killed in mid-run."""
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError):
                status = folder.lstat()
                ours = not hasattr(os, "getuid") or status.st_uid == os.getuid()
                if ours and time.time() - status.st_mtime > _STALE_SECONDS:
                    shutil.rmtree(folder)  # which follows no link
