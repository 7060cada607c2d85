"""A file as UTF-8, however it was saved: compressed, with a BOM, or in UTF-16."""

import codecs
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Final

from otel_infer._util.errors import ProfileError

MAX_BYTES: Final = 8 * 2**30
# Profiles shrink about 20 to 100 times, and a bomb a thousand.
MAX_COMPRESSION: Final = 400
_JUDGED_FROM_BYTES: Final = 32 * 2**20
_CHUNK_BYTES: Final = 2**20
_UNDECODED_BYTES: Final = 2**12
_SHORT_MEMBER_BYTES: Final = 32  # too few to hold an event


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
