"""The signatures in a .tflite or .circle file, which onert takes no notice of."""

import mmap
import struct
from pathlib import Path
from typing import Final

# The places of the fields in both formats' flatbuffer schemas.
_SIGNATURE_DEFS: Final = 7
_KEY: Final = 2
_SUBGRAPH_INDEX: Final = 4


def signatures_in(path: Path) -> dict[str, int]:
    """The index of each one's subgraph. onert must have accepted the file."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def number(at: int, form: str = "<I") -> int:
            return int(struct.unpack_from(form, data, at)[0])

        def field(table: int, place: int) -> int:
            """Where it lies, or 0 if it is left out."""
            layout, entry = table - number(table, "<i"), 4 + 2 * place
            offset = number(layout + entry, "<H") if entry < number(layout, "<H") else 0
            return offset and table + offset

        def items(pointer: int, size: int) -> range:
            """Where each item of a vector or a string lies."""
            start = pointer + number(pointer) + 4
            return range(start, start + size * number(start - 4), size) if pointer else range(0)

        found = {}
        for pointer in items(field(number(0), _SIGNATURE_DEFS), 4):
            table = pointer + number(pointer)
            key, index = items(field(table, _KEY), 1), field(table, _SUBGRAPH_INDEX)
            found[data[key.start : key.stop].decode(errors="replace")] = index and number(index)
        return found
