"""Finds the file that a user names, and reads it as UTF-8 however it was encoded or compressed."""

import codecs
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple

from otel_infer._util.errors import ProfileError

_OWN_TRACE: Final = "trace.json"
# In order of preference, since JAX writes one profile in several forms. The last cannot be read,
# but finding it lets the error say how to convert it.
_FILE_PATTERNS: Final = ("*.trace.json.gz", "*.trace.json", "perfetto_trace.json.gz", "*.xplane.pb")
# TensorBoard's layout is LOGDIR/[RUN/]plugins/profile/TIME/, and any level of it may be named.
_FOLDER_PATTERNS: Final = (".", "*", "profile/*", "plugins/profile/*", "*/plugins/profile/*")
MAX_BYTES: Final = 8 * 2**30
# Profiles shrink about 20 to 100 times, and a bomb a thousand.
MAX_COMPRESSION: Final = 400
_MIN_BOMB_BYTES: Final = 32 * 2**20
_CHUNK_BYTES: Final = 2**20
_UNDECODED_BYTES: Final = 2**12
_SHORT_MEMBER_BYTES: Final = 32  # too few to hold an event


class NoSuchRunError(Exception):
    """No slice or span has the name that `--run` gives."""


class ImportOptions(NamedTuple):
    """What the user has said about a file's model and runs."""

    model: str  # as given by --model, or else the file's name
    model_is_explicit: bool
    run: str | None  # the name of the slices or spans that are runs

    def model_of(self, name: str) -> str:
        """Return the model that a run's slice names, unless the user gave one."""
        return self.model if self.model_is_explicit or not name else name

    def ignore_run(self, source: "Source", reason: str) -> None:
        """Warn, if `--run` was given, that it does not apply to this format."""
        if self.run is not None:
            source.warn(f"--run is ignored: {reason}")


def _find_profiles(folder: Path) -> list[Path]:
    """List the profilers' traces under a folder, the newest last."""
    by_folder: dict[Path, list[Path]] = {}
    for pattern in reversed(_FILE_PATTERNS):
        files = [file for within in _FOLDER_PATTERNS for file in folder.glob(f"{within}/{pattern}")]
        matches: dict[Path, list[Path]] = {}
        for file in filter(Path.is_file, files):
            matches.setdefault(file.parent, []).append(file)
        by_folder |= matches
    # A profile's folder is named for its time, which unlike a file's time survives a copy.
    return sorted(
        (file for files in by_folder.values() for file in files),
        key=lambda file: (file.parent.name, file.stat().st_mtime_ns, file.name),
    )


def resolve(path: Path) -> Path:
    """Return the file that a path stands for: in a folder, our trace or the newest profile."""
    if not path.is_dir():
        return path
    if (path / _OWN_TRACE).exists():
        return path / _OWN_TRACE
    if profiles := _find_profiles(path):
        return profiles[-1]
    raise ProfileError(
        f"{path}: the folder holds no {_OWN_TRACE} and no profiler's trace; name a file"
    )


def log_folder_name(file: Path) -> str:
    """Return the name of the folder above `plugins/profile/TIME`, whose files name only a host."""
    parts = file.absolute().parts
    return parts[-5] if len(parts) > 5 and parts[-4:-2] == ("plugins", "profile") else ""


def unread_file_warnings(path: Path) -> list[str]:
    """Return warnings about the traces in a folder that `resolve` does not pick."""
    if not path.is_dir():
        return []
    if (path / _OWN_TRACE).exists():
        others = len(list(path.glob("trace.*.json")))
        unread = f"{others} rotated or other processes' traces are not read"
        return [f"{path}: {unread}; name them, as in {path / 'trace*.json'}"] if others else []
    profiles = _find_profiles(path)
    if len(profiles) < 2:
        return []
    return [f"{path}: of its {len(profiles)} profiles, only the newest is read: {profiles[-1]}"]


def _is_complete_gzip_member(compressed: bytes) -> bool:
    try:
        zlib.decompress(compressed, wbits=31)
    except zlib.error:
        return False
    return True


class Source:
    """An open file as chunks of UTF-8. `advance` is told how many raw bytes each read takes."""

    def __init__(self, path: Path, file: BinaryIO, advance: Callable[[int], None]) -> None:
        self.path = path
        self.warnings: list[str] = []
        self.cut_off = False
        self.undecoded_head = b""  # once `head` is read; a binary file can pass for UTF-16
        self._file = file
        self._advance = advance
        self._offset = 0
        self._chunks = self._as_utf8()
        self._head: bytes | None = None

    def error(self, location: str, cause: str) -> ProfileError:
        return ProfileError(f"{self.path}: {location}: {cause}")

    def warn(self, message: str) -> None:
        self.warnings.append(f"{self.path}: {message}")

    def head(self) -> bytes:
        """Return the start of the text, for recognising its format."""
        if self._head is None:
            self._head = b""
            while (
                len(self._head) < _CHUNK_BYTES and (chunk := next(self._chunks, None)) is not None
            ):
                self._head += chunk
        return self._head

    def chunks(self) -> Iterator[bytes]:
        """Yield the text from its start. It can be iterated only once."""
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

    def _read_chunk(self) -> bytes:
        chunk = self._file.read(_CHUNK_BYTES)
        self._offset += len(chunk)
        self._advance(len(chunk))
        return chunk

    def _decompressed(self) -> Iterator[bytes]:
        chunk = self._read_chunk()
        if not chunk.startswith(b"\x1f\x8b"):
            while chunk:
                yield chunk
                chunk = self._read_chunk()
            return
        # Not the gzip module, which would lose the end of a stream that was cut off.
        member, size = zlib.decompressobj(wbits=31), 0
        while chunk:
            if member.eof:
                while len(chunk) <= _SHORT_MEMBER_BYTES and (more := self._read_chunk()):
                    chunk += more
                # Our writer appends over a short last member, so a kill can leave a mix of two.
                if len(chunk) <= _SHORT_MEMBER_BYTES and not _is_complete_gzip_member(chunk):
                    self.cut_off = True
                    return
                member = zlib.decompressobj(wbits=31)
            try:
                plain = member.decompress(chunk, _CHUNK_BYTES)
            except zlib.error as error:
                cause = f"broken gzip data ({error})"
                raise self.error(f"near byte {self._offset}", cause) from None
            chunk = member.unused_data.lstrip(b"\0") if member.eof else member.unconsumed_tail
            size += len(plain)
            if size > max(_MIN_BOMB_BYTES, MAX_COMPRESSION * (self._offset - len(chunk))):
                raise self.error(f"byte {size}", f"expands over {MAX_COMPRESSION} times, the limit")
            yield plain
            chunk = chunk or self._read_chunk()
        if not member.eof:
            self.cut_off = True
            yield member.flush()
