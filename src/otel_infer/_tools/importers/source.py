"""Finds the file that a user names, and reads it as UTF-8 however it was saved."""

import codecs
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple

from otel_infer._util.errors import ProfileError

_OURS: Final = "trace.json"
# In order of preference, since JAX writes one profile in several forms. The last is only there so
# that its message is given.
_FORMS: Final = ("*.trace.json.gz", "*.trace.json", "perfetto_trace.json.gz", "*.xplane.pb")
# TensorBoard's layout is LOGDIR/[RUN/]plugins/profile/TIME/, and any level of it may be named.
_PLACES: Final = (".", "*", "profile/*", "plugins/profile/*", "*/plugins/profile/*")
MAX_BYTES: Final = 8 * 2**30
# Profiles shrink about 20 to 100 times, and a bomb a thousand.
MAX_COMPRESSION: Final = 400
_JUDGED_FROM_BYTES: Final = 32 * 2**20
_CHUNK_BYTES: Final = 2**20
_UNDECODED_BYTES: Final = 2**12
_SHORT_MEMBER_BYTES: Final = 32  # too few to hold an event


class NoSuchRunError(Exception):
    """No slice or span has the name that `--run` gives."""


class ImportOptions(NamedTuple):
    model: str  # or else the file's name
    model_was_given: bool
    run: str | None  # the name of the slices or spans that are runs

    def model_of(self, name: str) -> str:
        """For a run whose slice names its model."""
        return self.model if self.model_was_given or not name else name


def _profiles(folder: Path) -> list[Path]:
    """The newest is last."""
    found: dict[Path, list[Path]] = {}
    for form in reversed(_FORMS):
        files = [file for place in _PLACES for file in folder.glob(f"{place}/{form}")]
        of_this_form: dict[Path, list[Path]] = {}
        for file in filter(Path.is_file, files):
            of_this_form.setdefault(file.parent, []).append(file)
        found |= of_this_form
    # A profile's folder is named for its time, which unlike a file's time survives a copy.
    return sorted(
        (file for files in found.values() for file in files),
        key=lambda file: (file.parent.name, file.stat().st_mtime_ns, file.name),
    )


def resolve(path: Path) -> Path:
    """A folder stands for our trace there, or else for the newest of a profiler's."""
    if not path.is_dir():
        return path
    if (path / _OURS).exists():
        return path / _OURS
    if profiles := _profiles(path):
        return profiles[-1]
    raise ProfileError(f"{path}: the folder holds no {_OURS} and no profiler's trace; name a file")


def log_name(file: Path) -> str:
    """The folder above `plugins/profile/TIME`, whose files are named only after their host."""
    parts = file.absolute().parts
    return parts[-5] if len(parts) > 5 and parts[-4:-2] == ("plugins", "profile") else ""


def passed_over(path: Path) -> list[str]:
    """Warnings of what else a folder holds."""
    if not path.is_dir():
        return []
    if (path / _OURS).exists():
        others = len(list(path.glob("trace.*.json")))
        unread = f"{others} rotated or other processes' traces are not read"
        return [f"{path}: {unread}; name them, as in {path / 'trace*.json'}"] if others else []
    profiles = _profiles(path)
    if len(profiles) < 2:
        return []
    return [f"{path}: of its {len(profiles)} profiles, only the newest is read: {profiles[-1]}"]


def _is_whole_member(packed: bytes) -> bool:
    try:
        zlib.decompress(packed, wbits=31)
    except zlib.error:
        return False
    return True


class Source:
    """`advance` is told how many of the file's own bytes have been read."""

    def __init__(self, path: Path, file: BinaryIO, advance: Callable[[int], None]) -> None:
        self.path = path
        self.warnings: list[str] = []
        self.cut_off = False
        self.undecoded_head = b""  # once `head` is read; a binary file can pass for UTF-16
        self._file = file
        self._advance = advance
        self._read = 0
        self._chunks = self._as_utf8()
        self._head: bytes | None = None

    def error(self, place: str, cause: str) -> ProfileError:
        return ProfileError(f"{self.path}: {place}: {cause}")

    def warn(self, message: str) -> None:
        self.warnings.append(f"{self.path}: {message}")

    def head(self) -> bytes:
        """The start of the file, for telling its format."""
        if self._head is None:
            self._head = b""
            while (
                len(self._head) < _CHUNK_BYTES and (chunk := next(self._chunks, None)) is not None
            ):
                self._head += chunk
        return self._head

    def chunks(self) -> Iterator[bytes]:
        """From the start. They can be taken once."""
        yield self.head()
        yield from self._chunks

    def _as_utf8(self) -> Iterator[bytes]:
        decoder, head, size = None, b"", 0
        for chunk in self._decompressed():
            size += len(chunk)
            if size > MAX_BYTES:
                raise self.error(f"byte {size}", f"larger than the limit of {MAX_BYTES >> 30} GiB")
            if len(head) < 4:
                chunk = head = head + chunk
                if len(head) < 4:
                    continue
                self.undecoded_head = head[:_UNDECODED_BYTES]
                if not (encoding := json.detect_encoding(head)).startswith("utf-8"):
                    decoder = codecs.getincrementaldecoder(encoding)("replace")
                chunk = chunk.removeprefix(codecs.BOM_UTF8)
            yield decoder.decode(chunk).encode() if decoder else chunk
        if len(head) < 4:
            yield head

    def _raw(self) -> bytes:
        chunk = self._file.read(_CHUNK_BYTES)
        self._read += len(chunk)
        self._advance(len(chunk))
        return chunk

    def _decompressed(self) -> Iterator[bytes]:
        chunk = self._raw()
        if not chunk.startswith(b"\x1f\x8b"):
            while chunk:
                yield chunk
                chunk = self._raw()
            return
        # Not the gzip module, which would lose the end of a stream that was cut off.
        member, size = zlib.decompressobj(wbits=31), 0
        while chunk:
            if member.eof:
                while len(chunk) <= _SHORT_MEMBER_BYTES and (more := self._raw()):
                    chunk += more
                # Our writer appends over a short last member, so a kill can leave a mix of two.
                if len(chunk) <= _SHORT_MEMBER_BYTES and not _is_whole_member(chunk):
                    self.cut_off = True
                    return
                member = zlib.decompressobj(wbits=31)
            try:
                plain = member.decompress(chunk, _CHUNK_BYTES)
            except zlib.error as error:
                raise self.error(f"near byte {self._read}", f"broken gzip data ({error})") from None
            chunk = member.unused_data.lstrip(b"\0") if member.eof else member.unconsumed_tail
            size += len(plain)
            if size > max(_JUDGED_FROM_BYTES, MAX_COMPRESSION * (self._read - len(chunk))):
                raise self.error(f"byte {size}", f"expands over {MAX_COMPRESSION} times, the limit")
            yield plain
            chunk = chunk or self._raw()
        if not member.eof:
            self.cut_off = True
            yield member.flush()
