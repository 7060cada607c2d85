"""Makes a model's version: a short hash of its file, its bytes or its weights."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Final

from otel_infer._util.interrupts import reraise_signal_exception

_BLOCK_BYTES: Final = 2**16
_MAX_BLOCKS: Final = 4096  # of one file, so that the largest model takes under a second
_DIGITS: Final = 12


def of_parts(parts: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:_DIGITS]


def _blocks(size: int, read: Callable[[int], bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Yield all of so many bytes, or evenly spread blocks of them if they are too many."""
    yield size.to_bytes(8)
    yield from map(read, range(0, size, max(_BLOCK_BYTES, size // _MAX_BLOCKS)))


def of_bytes(content: bytes) -> str:
    view = memoryview(content)
    return of_parts(_blocks(len(view), lambda at: view[at : at + _BLOCK_BYTES]))


def of_files(*paths: str | os.PathLike[str]) -> str | None:
    """Hash those of the files that exist. Return None if none does, or one cannot be read."""
    try:
        files = [(file, file.stat()) for file in map(Path, dict.fromkeys(paths)) if file.is_file()]
        identities = [(file, s.st_size, s.st_ino, s.st_mtime_ns) for file, s in files]
        return _of_unchanged_files(*identities) if files else None
    except OSError:
        reraise_signal_exception()
        return None


# Cached, so that a program that loads its model in each request is not slowed any further.
@lru_cache(maxsize=256)
def _of_unchanged_files(*identities: tuple[Path, int, int, int]) -> str:
    return of_parts(block for file, size, *_ in identities for block in _file_blocks(file, size))


def _file_blocks(path: Path, size: int) -> Iterator[bytes | memoryview]:
    with path.open("rb", buffering=0) as file:

        def read(at: int) -> bytes:
            file.seek(at)
            return file.read(_BLOCK_BYTES)

        yield from _blocks(size, read)
