"""Makes JSON of Triton's trace file, in which request ids, names and tensors are not escaped.

Only Triton's exact layout tells where such a text ends. A file in any other layout has been
through a JSON tool, and needs no repair.
"""

import re
from collections.abc import Iterator
from typing import Final

from otel_infer._tools.importers import json_stream
from otel_infer._tools.importers.source import Source

_ENTRY_START: Final = rb'\{"id":\d{1,20},"(?:model_name|timestamps|activity)":'
_FILE_START: Final = re.compile(rb"\[" + _ENTRY_START)
_SEPARATOR: Final = re.compile(rb",(?=%b)" % _ENTRY_START)
_MAX_SEPARATOR_BYTES: Final = 64  # with what it looks ahead to
_HAS_TEXT: Final = re.compile(rb'\{"id":\d+,"(?:model_name|activity)"')
# The first entry holds the array's opening bracket, and the last its closing one.
_REQUEST: Final = re.compile(
    rb'(\[?\{"id":\d+,"model_name":")(?>(.*?)(","model_version":-?\d+))'
    rb'(?:(,"request_id":")(.*)("))?((?:,"parent_id":\d+)?\}\]?\s*)',
    re.DOTALL,
)
_TENSOR: Final = re.compile(
    rb'(\[?\{"id":\d+,"activity":"\w+","tensor":\{"name":")(?>(.*?)(","data":"))'
    rb'(.*)(","shape":"[\d,]*+","dtype":"\w++"\}\}\]?\s*)',
    re.DOTALL,
)


def recognises(head: bytes) -> bool:
    return _FILE_START.match(head) is not None


def _escape(entry: bytes) -> bytes | None:
    """Make JSON of a whole entry that holds text. Return None for any other."""
    if request := _REQUEST.fullmatch(entry):
        start, model, version, before_id, request_id, *rest = request.groups(b"")
        model, request_id = map(json_stream.escape_text, (model, request_id))
        return b"".join((start, model, version, before_id, request_id, *rest))
    if tensor := _TENSOR.fullmatch(entry):
        start, name, before_data, data, end = tensor.groups()
        # The data, which can be any bytes, is not used. Blanks keep the offsets in errors right.
        return b"".join((start, json_stream.escape_text(name), before_data, b" " * len(data), end))
    return None


def json_chunks(source: Source) -> Iterator[bytes]:
    """Yield the file's text with its entries escaped. Raises ProfileError."""
    pending, offset = bytearray(), 0
    for chunk in source.chunks():
        if len(pending) > json_stream.MAX_ELEMENT_BYTES:
            raise source.error(f"byte {offset - len(pending)}", json_stream.too_large())
        searched = max(len(pending) - _MAX_SEPARATOR_BYTES, 0)
        pending += chunk
        offset += len(chunk)
        if _SEPARATOR.search(pending, searched):
            *entries, rest = _SEPARATOR.split(bytes(pending))
            pending = bytearray(rest)
            yield b"".join((_escape(entry) or entry) + b"," for entry in entries)
    last = bytes(pending)
    # An entry that is cut off within its text would read as damage, and so is held back.
    if escaped := _escape(last):
        yield escaped
    elif last.rstrip().endswith(b"}]") or not _HAS_TEXT.match(last):
        yield last
