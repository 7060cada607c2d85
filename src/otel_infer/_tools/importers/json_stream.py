"""Reads JSON piece by piece, since a file may be too large to hold, or cut off.

This module only finds where the pieces end, and repairs the names that PyTorch writes unescaped.
msgspec does the decoding.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, Final, TypeVar

import msgspec

from otel_infer._tools.importers.source import Source
from otel_infer._tools.importers.values import decode_float
from otel_infer._util.errors import ProfileError

_TORCH_CATEGORIES: Final = rb"cpu_op|user_annotation|gpu_user_annotation|python_function|Operator"
# What follows a closing quote. Unless `pid` comes next, the file is not as PyTorch laid it out.
_AFTER_NAME: Final = rb',\s*+"\w++":|\s*+\}\s*+[,\]]|cat":'
_UNESCAPED_NAMES: Final = (
    re.compile(
        rb'("cat": "(?:%b)",\s*+"name": ")((?:[^"\n]++|"(?!%b))*+)(?=",\s*+"pid": )'
        % (_TORCH_CATEGORIES, _AFTER_NAME)
    ),
    # Windows paths.
    re.compile(rb'("(?:traceName|Call stack)": ")([^"\n]*+)(?<!\\)(?=")'),
)
_REESCAPE: Final = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
T = TypeVar("T")

MAX_ELEMENT_BYTES: Final = 256 * 2**20
MAX_DEPTH: Final = 200
_LOOKAHEAD_BYTES: Final = 2**16
_LARGE_ELEMENT_BYTES: Final = 2**21
_MAX_TOKEN_BYTES: Final = 12  # A cut within `false`, a number or an escape reads as damage.
_STRING: Final = rb'"(?:[^"\\]++|\\.)*+"'
_TO_BRACKET: Final = re.compile(rb'(?:[^"\[\]{}]++|%b)*+([\[\]{}])' % _STRING, re.DOTALL)
_SCALAR: Final = re.compile(rb'%b|[^\s,:\[\]{}"]++(?=.)' % _STRING, re.DOTALL)
_NOT_FINITE: Final = re.compile(rb"(%b)|NaN|-?Infinity" % _STRING, re.DOTALL)
_SPACE: Final = re.compile(rb"\s*+")
_FIRST_KEY: Final = re.compile(rb'\{\s*"[^"\\]{0,40}"')
_ERROR_LOCATION: Final = re.compile(r" \(byte (\d+)\)| - at `\$\[(\d+)\]([^`]*)`")
_AS_SQUARE: Final = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE: Final = bytes(set(range(256)) - set(b'"[]{}'))
_decode_values: Final = msgspec.json.Decoder(list[Any], float_hook=decode_float).decode
decode_objects: Final = msgspec.json.Decoder(list[dict[str, Any]], float_hook=decode_float).decode


def too_large() -> str:
    return f"one element is over the limit of {MAX_ELEMENT_BYTES >> 20} MiB"


def restore_backslashes(decoded: str) -> str:
    r"""Restore a Windows path such as `torch\nn\functional.py`, which decodes as JSON escapes."""
    return decoded.translate(_REESCAPE)


def escape_text(text: bytes) -> bytes:
    """Escape what stood between two quotes, unless it is a JSON string's content already."""
    decoded = text.decode(errors="replace")
    try:
        msgspec.json.decode(f'"{decoded}"', type=str)
    except ValueError:
        return msgspec.json.encode(decoded)[1:-1]
    return text


def _escape_names(text: bytes | bytearray) -> tuple[bytes, str | None]:
    """Escape the names that PyTorch did not. Return the text, and one such name if any."""
    repaired: list[str] = []

    def escape(match: re.Match[bytes]) -> bytes:
        if (escaped := escape_text(match[2])) != match[2]:
            repaired.append(match[2].decode(errors="replace"))
        return match[1] + escaped

    text = bytes(text)
    for pattern in _UNESCAPED_NAMES:
        text = pattern.sub(escape, text)
    return text, repaired[0][:80] if repaired else None


def _unescaped(text: bytes | bytearray) -> bytes | bytearray:
    """Remove escaped backslashes and quotes, so that each quote left begins or ends a string."""
    return text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text


def _brackets(unescaped: bytes | bytearray) -> tuple[bytes, bool]:
    """Return the brackets outside strings, all square, and whether the text ends in a string."""
    parts = unescaped.translate(_AS_SQUARE, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
    return b"".join(parts[::2]), len(parts) % 2 == 0


def _unmatched(brackets: bytes) -> tuple[bytes, int]:
    """Remove pairs, innermost first and up to the limit. Return the rest, and how many levels."""
    levels = 0
    while levels <= MAX_DEPTH and b"[]" in brackets:
        brackets, levels = brackets.replace(b"[]", b""), levels + 1
    return brackets, levels


def _is_shallow(text: bytearray) -> bool:
    """Tell, far faster than a walk would, that nothing in the text is nested past the limit.

    msgspec recurses in C, and so overflows the stack where a program has raised Python's limit.
    """
    rest, levels = _unmatched(_brackets(_unescaped(text))[0])
    return levels + rest.count(b"[") <= MAX_DEPTH


class _EndFinder:
    """Follows an object, an array or a string from its second byte on, without parsing it."""

    def __init__(self, first: bytes | bytearray) -> None:
        self._is_string = first == b'"'
        self._carried = b""  # the open brackets, and any quote and backslash that are open

    def goes_on_after(self, piece: bytes | bytearray) -> bool:
        """Tell whether the value is still open after this piece, and not nested too deep."""
        text = _unescaped(self._carried + piece)
        self._carried = b"\\" * text.endswith(b"\\")
        if self._is_string:
            return b'"' not in text
        brackets, in_string = _brackets(text)
        rest, _ = _unmatched(brackets)
        self._carried = rest + b'"' * in_string + self._carried
        return b"]" not in rest and len(rest) < MAX_DEPTH


def read_more(buffer: bytearray, chunks: Iterator[bytes]) -> bool:
    """Add to a buffer that holds part of an element, and tell whether there was any more.

    The buffer doubles, so that an element is not parsed too often. A large element is read on to
    its end, so that one past the limit is never parsed. That raises ValueError.
    """
    before, end = len(buffer), _EndFinder(buffer[:1])
    is_large = before > _LARGE_ELEMENT_BYTES and buffer[0] in b'[{"'
    is_open = is_large and end.goes_on_after(buffer[1:])
    enough = min(max(1, 2 * before), MAX_ELEMENT_BYTES + 1)
    for chunk in chunks:
        if len(buffer) > MAX_ELEMENT_BYTES:
            raise ValueError(too_large())
        buffer += chunk
        is_open = is_open and end.goes_on_after(chunk)
        if len(buffer) >= enough and not is_open:
            break
    return len(buffer) > before


class CutOffError(Exception):
    """The file ends in the middle of a value."""


class JsonStream:
    """A cursor in the `chunks` of a JSON text. `elements` counts what `batches` has given."""

    def __init__(self, source: Source, chunks: Iterator[bytes]) -> None:
        self._source = source
        self._chunks = chunks
        self._buffer = bytearray()  # which drops its start without copying the rest
        self._offset = 0  # of the buffer within the text
        self._may_guess = True
        self._may_need_repair = True
        self._has_repaired = False
        self.elements = 0

    def error(self, cause: str, at: int = 0) -> ProfileError:
        return self._source.error(f"byte {self._offset + at}", cause)

    def head(self) -> bytes:
        """Return the start of the unread text, for recognising a format."""
        self.peek()
        while len(self._buffer) < _LOOKAHEAD_BYTES and self._fill():
            pass
        return bytes(self._buffer[:_LOOKAHEAD_BYTES])

    def peek(self) -> bytes:
        """Return the next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._buffer)
            self._drop(space.end() if space else 0)
            if self._buffer or not self._fill():
                return bytes(self._buffer[:1])

    def keys(self) -> Iterator[str]:
        """Yield the keys of the next object. After each, take its `value` or its `batches`."""
        self._expect(b"{")
        while self._has_member(b"}"):
            if self.peek() != b'"':
                raise self.error("not JSON: expected a key")
            key = self.value()
            self._expect(b":")
            yield key

    def items(self) -> Iterator[None]:
        """Step to each item of the next array. At each, take its `keys` or its `value`."""
        self._expect(b"[")
        while self._has_member(b"]"):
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
                (decoded,) = self._decode(_decode_values, end, counted=False)
                return decoded
            if not self._fill():
                raise self._incomplete_error()

    def batches(self, decode: Callable[[bytes], list[T]]) -> Iterator[list[T]]:
        """Yield the next array's objects, some at a time. `decode` takes a JSON array."""
        self._expect(b"[")
        while self._has_member(b"]"):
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
                    raise self._incomplete_error()
            yield batch

    def salvage(self, decode: Callable[[bytes], list[T]], brackets: bytes) -> list[T]:
        """Decode the element that a cut fell in, up to its last whole object within `brackets`."""
        opened, position, end = b"", 0, 0
        while match := _TO_BRACKET.match(self._buffer, position):
            position = match.end()
            opened = opened + match[1] if match[1] in b"[{" else opened[:-1]
            if opened == brackets and match[1] == b"}":
                end = position
        if not end:
            return []
        self._buffer = self._buffer[:end] + brackets[::-1].translate(bytes.maketrans(b"[{", b"]}"))
        return self._decode(decode, len(self._buffer), counted=True)

    def _guessed_batch(self, decode: Callable[[bytes], list[T]]) -> list[T] | None:
        """Decode up to the last place that looks like an element's start, if it proves to be."""
        if len(self._buffer) < _LOOKAHEAD_BYTES:
            self._fill()
        if not self._may_guess:
            return None
        first_key = _FIRST_KEY.match(self._buffer)  # Elements tend to begin alike.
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
        """Escape the buffer's names, since a stray quote would upset the count of brackets."""
        if not self._may_need_repair:
            return False
        self._may_need_repair = False
        text, example = _escape_names(self._buffer)
        if example is None:
            return False
        if not self._has_repaired:
            self._source.warn(f"repaired names that PyTorch wrote unescaped, such as {example}")
        self._offset -= len(text) - len(self._buffer)
        self._buffer, self._has_repaired = bytearray(text), True
        self._may_guess = _is_shallow(self._buffer)
        return True

    def _ends(self, stop_at_first: bool) -> tuple[list[int], bool]:
        """Find where each whole object or array in the buffer ends, and whether theirs does."""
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

    def _incomplete_error(self) -> Exception:
        """Return the error for a buffer without a whole value: the file is cut off or damaged."""
        try:
            msgspec.json.decode(self._buffer.rstrip(b"\0\r\n").decode(errors="replace"))
        except ValueError as error:
            if location := _ERROR_LOCATION.search(str(error)):
                at = int(location[1] or 0)
                if at < len(self._buffer.rstrip(b"\0\r\n")) - _MAX_TOKEN_BYTES:
                    return self.error(_ERROR_LOCATION.sub("", str(error)), at)
        return CutOffError()

    def _decode(self, decode: Callable[[bytes], list[T]], end: int, counted: bool) -> list[T]:
        # A name in another encoding should not cost the file.
        text = self._buffer[:end].decode(errors="replace").encode()
        if b"NaN" in text or b"Infinity" in text:  # as Python's json writes them
            text = _NOT_FINITE.sub(lambda match: match[1] or b'"%b"' % match[0], text)
        try:
            batch = decode(b"[%b]" % text)
        except ValueError as error:
            location = _ERROR_LOCATION.search(str(error))
            cause = _ERROR_LOCATION.sub("", str(error))
            if location and location[2]:
                number = self.elements + int(location[2]) + 1
                raise self._source.error(f"element {number}{location[3]}", cause) from None
            raise self.error(cause, int(location[1]) - 1 if location else 0) from None
        self._drop(end)
        self.elements += len(batch) if counted else 0
        return batch

    def _has_member(self, closer: bytes) -> bool:
        """Step to the next member, if any. Many writers leave a last comma, so it is allowed."""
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
        try:
            grown = read_more(self._buffer, self._chunks)
        except ValueError as error:
            raise self.error(str(error)) from None
        if grown:
            self._may_guess, self._may_need_repair = _is_shallow(self._buffer), True
        return grown
