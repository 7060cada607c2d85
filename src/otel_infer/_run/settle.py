"""Restores the rule that a child lies within its parent, for the rare run that breaks it."""

from collections.abc import Mapping
from itertools import starmap

from otel_infer._model.records import ENTRY, NO_PARENT, Entry


def settle(entries: bytes, run_start_ns: int, run_end_ns: int) -> tuple[bytes, list[int]]:
    """Move each entry up to the nearest ancestor that holds it, which keeps its times true.

    Only time outside the run is cut off. Returns the entries and the indexes of those cut.
    """
    settled: list[Entry] = []
    clipped: list[int] = []
    for index, (start, end, parent, thread) in enumerate(ENTRY.iter_unpack(entries)):
        if not run_start_ns <= start <= end <= run_end_ns:
            start = min(max(start, run_start_ns), run_end_ns)
            end = min(max(end, start), run_end_ns)
            clipped.append(index)
        while parent != NO_PARENT and not settled[parent][0] <= start <= end <= settled[parent][1]:
            parent = settled[parent][2]
        settled.append((start, end, parent, thread))
    return b"".join(starmap(ENTRY.pack, settled)), clipped


def with_durations(entries: bytes, durations: Mapping[int, int]) -> bytes:
    """Give some entries, by index, the duration that a device's own timer reported."""
    changed = bytearray(entries)
    for index, duration in durations.items():
        start, _, parent, thread = ENTRY.unpack_from(entries, index * ENTRY.size)
        ENTRY.pack_into(changed, index * ENTRY.size, start, start + duration, parent, thread)
    return bytes(changed)
