"""Walks JSON that is too large to hold, or that was cut off. msgspec does the decoding."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Final, TypeVar

import msgspec

from otel_infer._tools.importers.source import Source
from otel_infer._util.errors import ProfileError

_CATEGORIES: Final = rb"cpu_op|user_annotation|gpu_user_annotation|python_function|Operator"
# After a quote. Unless `pid` comes next, the file is not as PyTorch laid it out.
_NAME_IS_OVER: Final = rb',\s*+"\w++":|\s*+\}\s*+[,\]]|cat":'
_FAULTS: Final = (
    re.compile(
        rb'("cat": "(?:%b)",\s*+"name": ")((?:[^"\n]++|"(?!%b))*+)(?=",\s*+"pid": )'
        % (_CATEGORIES, _NAME_IS_OVER)
    ),
    # Windows paths.
    re.compile(rb'("(?:traceName|Call stack)": ")([^"\n]*+)(?<!\\)(?=")'),
)
_AS_WRITTEN: Final = str.maketrans(
    {"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
)
T = TypeVar("T")

MAX_ELEMENT_BYTES: Final = 256 * 2**20
MAX_DEPTH: Final = 200
_LOOKAHEAD_BYTES: Final = 2**16
_LONGEST_TOKEN: Final = 12  # A cut within `false`, a number or an escape reads as damage.
_STRING: Final = rb'"(?:[^"\\]++|\\.)*+"'
_TO_BRACKET: Final = re.compile(rb'(?:[^"\[\]{}]++|%b)*+([\[\]{}])' % _STRING, re.DOTALL)
_SCALAR: Final = re.compile(rb'%b|[^\s,:\[\]{}"]++(?=.)' % _STRING, re.DOTALL)
_NOT_FINITE: Final = re.compile(rb"(%b)|NaN|-?Infinity" % _STRING, re.DOTALL)
_SPACE: Final = re.compile(rb"\s*+")
_FIRST_KEY: Final = re.compile(rb'\{\s*"[^"\\]{0,40}"')
_PLACE: Final = re.compile(r" \(byte (\d+)\)| - at `\$\[(\d+)\]([^`]*)`")
_AS_SQUARE: Final = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE: Final = bytes(set(range(256)) - set(b'"[]{}'))


def frame_name(decoded: str) -> str:
    r"""A Windows path such as `torch\nn\functional.py` happens to be valid JSON, of other text."""
    return decoded.translate(_AS_WRITTEN)


def _is_sound(text: bytes) -> bool:
    try:
        msgspec.json.decode(b'"%b"' % text.decode(errors="replace").encode(), type=str)
    except ValueError:
        return False
    return True


def escape_names(text: bytes | bytearray) -> tuple[bytes, str | None]:
    """The text, and one of the names that were mended, if any was."""
    mended: list[str] = []

    def escape(match: re.Match[bytes]) -> bytes:
        if _is_sound(match[2]):
            return match[0]
        mended.append(match[2].decode(errors="replace"))
        return match[1] + msgspec.json.encode(mended[-1])[1:-1]

    text = bytes(text)
    for fault in _FAULTS:
        text = fault.sub(escape, text)
    return text, mended[0][:80] if mended else None


def _is_shallow(text: bytearray) -> bool:
    """Whether nothing in this piece of JSON can be nested past the limit. Far faster than a walk.

    msgspec recurses in C, and so overflows the stack where a program has raised Python's limit.
    """
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(_AS_SQUARE, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    for levels in range(MAX_DEPTH):
        if b"[]" not in brackets:
            return levels + brackets.count(b"[") <= MAX_DEPTH
        brackets = brackets.replace(b"[]", b"")
    return False


class CutOffError(Exception):
    """The file ends in the middle of a value."""


class JsonStream:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._chunks = source.chunks()
        self._buffer = bytearray()  # which drops its start without copying the rest
        self._offset = 0  # of the buffer within the text
        self._may_guess = True
        self._may_need_repair = True
        self._has_repaired = False
        self.elements = 0

    def error(self, cause: str, at: int = 0) -> ProfileError:
        return self._source.error(f"byte {self._offset + at}", cause)

    def head(self) -> bytes:
        """The start of what is left, for recognising a format."""
        self.peek()
        while len(self._buffer) < _LOOKAHEAD_BYTES and self._fill():
            pass
        return bytes(self._buffer[:_LOOKAHEAD_BYTES])

    def peek(self) -> bytes:
        """The next character that is not white space; empty at the end."""
        while True:
            space = _SPACE.match(self._buffer)
            self._drop(space.end() if space else 0)
            if self._buffer or not self._fill():
                return bytes(self._buffer[:1])

    def keys(self) -> Iterator[str]:
        """Those of the object that comes next. After each, take its `value` or its `batches`."""
        self._expect(b"{")
        while self._next_in(b"}"):
            if self.peek() != b'"':
                raise self.error("not JSON: expected a key")
            key = self.value()
            self._expect(b":")
            yield key

    def items(self) -> Iterator[None]:
        """Steps to each item of the array that comes next. At each, take its `keys` or `value`."""
        self._expect(b"[")
        while self._next_in(b"]"):
            yield

    def value(self) -> Any:
        first = self.peek()
        if first and first in b",:]}":
            raise self.error("not JSON: expected a value")
        while True:
            if first in (b"[", b"{"):
                end = next(iter(self._ends(stop_at_first=True)[0]), 0)
            else:
                end = scalar.end() if (scalar := _SCALAR.match(self._buffer)) else 0
            if end:
                (decoded,) = self._decode(msgspec.json.decode, end, counted=False)
                return decoded
            if not self._fill():
                raise self._unfinished()

    def batches(self, decode: Callable[[bytes], list[T]]) -> Iterator[list[T]]:
        """The array of objects that comes next, some at a time. `decode` takes an array."""
        self._expect(b"[")
        while self._next_in(b"]"):
            if self.peek() != b"{":
                raise self.error(f"element {self.elements + 1} is not an object")
            while (batch := self._guessed_batch(decode)) is None:
                if self._repair():
                    continue
                ends, closed = self._ends(stop_at_first=False)
                if closed:
                    # In JSON lines, each guess would copy all the lines that follow, and fail.
                    self._may_guess = False
                if ends:
                    batch = self._decode(decode, ends[-1], counted=True)
                    break
                if closed or not self._fill():
                    raise self._unfinished()
            yield batch

    def salvage(self, decode: Callable[[bytes], list[T]], around: bytes) -> list[T]:
        """After a cut: the element that it fell in, up to its last whole part in these brackets."""
        opened, position, end = b"", 0, 0
        while match := _TO_BRACKET.match(self._buffer, position):
            position = match.end()
            opened = opened + match[1] if match[1] in b"[{" else opened[:-1]
            if opened == around and match[1] == b"}":
                end = position
        if not end:
            return []
        self._buffer = self._buffer[:end] + around[::-1].translate(bytes.maketrans(b"[{", b"]}"))
        return self._decode(decode, len(self._buffer), counted=True)

    def _guessed_batch(self, decode: Callable[[bytes], list[T]]) -> list[T] | None:
        """Elements tend to begin alike. If all before such a beginning decodes, it was one."""
        if len(self._buffer) < _LOOKAHEAD_BYTES:
            self._fill()
        if not self._may_guess:
            return None
        first_key = _FIRST_KEY.match(self._buffer)
        last = self._buffer.rfind(first_key[0]) if first_key else 0
        # Or the array may end with the buffer.
        for end in (self._buffer.rfind(b"}", 0, last) + 1, self._buffer.rfind(b"}") + 1):
            if end:
                try:
                    batch = decode(b"".join((b"[", self._buffer[:end], b"]")))
                except (ValueError, RecursionError):
                    continue
                self._drop(end)
                self.elements += len(batch)
                return batch
        return None

    def _repair(self) -> bool:
        """Before brackets are counted, since a stray quote turns strings inside out."""
        if not self._may_need_repair:
            return False
        self._may_need_repair = False
        text, example = escape_names(self._buffer)
        if example is None:
            return False
        if not self._has_repaired:
            self._source.warn(f"repaired names that PyTorch wrote unescaped, such as {example}")
        self._offset -= len(text) - len(self._buffer)
        self._buffer, self._has_repaired = bytearray(text), True
        self._may_guess = _is_shallow(self._buffer)
        return True

    def _ends(self, stop_at_first: bool) -> tuple[list[int], bool]:
        """Where each whole object or array in the buffer ends, and whether their array does."""
        ends: list[int] = []
        depth = position = 0
        while match := _TO_BRACKET.match(self._buffer, position):
            position = match.end()
            depth += 1 if match[1] in b"[{" else -1
            if depth > MAX_DEPTH:
                raise self.error(f"nested deeper than the limit of {MAX_DEPTH}", position)
            if depth == 0:
                ends.append(position)
            if depth < 0 or (ends and stop_at_first):
                return ends, True
        return ends, False

    def _unfinished(self) -> Exception:
        """What is left holds no whole value. Either the file was cut off, or it is damaged."""
        try:
            msgspec.json.decode(self._buffer.rstrip(b"\0\r\n").decode(errors="replace"))
        except ValueError as error:
            if place := _PLACE.search(str(error)):
                at = int(place[1] or 0)
                if at < len(self._buffer.rstrip(b"\0\r\n")) - _LONGEST_TOKEN:
                    return self.error(_PLACE.sub("", str(error)), at)
        return CutOffError()

    def _decode(self, decode: Callable[[bytes], list[T]], end: int, counted: bool) -> list[T]:
        # A name in another encoding should not cost the file.
        text = self._buffer[:end].decode(errors="replace").encode()
        if b"NaN" in text or b"Infinity" in text:  # as Python's json writes them
            text = _NOT_FINITE.sub(lambda found: found[1] or b'"%b"' % found[0], text)
        try:
            batch = decode(b"[%b]" % text)
        except ValueError as error:
            place = _PLACE.search(str(error))
            cause = _PLACE.sub("", str(error))
            if place and place[2]:
                number = self.elements + int(place[2]) + 1
                raise self._source.error(f"element {number}{place[3]}", cause) from None
            raise self.error(cause, int(place[1]) - 1 if place else 0) from None
        self._drop(end)
        self.elements += len(batch) * counted
        return batch

    def _next_in(self, closer: bytes) -> bool:
        """Step to the next member. A comma at the end, as many writers leave, is let pass."""
        while (character := self.peek()) == b",":
            self._drop(1)
        if not character:
            raise CutOffError
        if character == closer:
            self._drop(1)
        return character != closer

    def _expect(self, character: bytes) -> None:
        if not (found := self.peek()):
            raise CutOffError
        if found != character:
            raise self.error(f"expected {character.decode()!r}")
        self._drop(1)

    def _drop(self, count: int) -> None:
        del self._buffer[:count]
        self._offset += count

    def _fill(self) -> bool:
        """Doubles the buffer, so that a large element is not scanned over and over."""
        if len(self._buffer) > MAX_ELEMENT_BYTES:
            raise self.error(f"one element is over the limit of {MAX_ELEMENT_BYTES >> 20} MiB")
        before = len(self._buffer)
        for chunk in self._chunks:
            self._buffer += chunk
            if len(self._buffer) >= max(1, 2 * before):
                break
        if grown := len(self._buffer) > before:
            self._may_guess, self._may_need_repair = _is_shallow(self._buffer), True
        return grown
