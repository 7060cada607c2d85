"""Time spent in a span but in none of its children."""

from collections.abc import Iterable

from otel_infer._model.records import NO_PARENT, Record


def self_times(record: Record, launched: Iterable[int] = ()) -> list[int]:
    """Each entry's, with the run's last. Children that overlap count once.

    So does only the part of a child that lies within its parent. The `launched` entries ran on a
    device while their parents went on, so they take time only from the run.
    """
    entries = list(record.unpacked())
    for index in launched:
        start, end, _, thread = entries[index]
        entries[index] = start, end, NO_PARENT, thread
    # The run is last, which is where NO_PARENT points.
    covered_until = [*(entry[0] for entry in entries), record.start_ns]
    ends = [*(entry[1] for entry in entries), record.end_ns]
    own = [end - start for start, end in zip(covered_until, ends, strict=True)]
    for start, end, parent, _ in sorted(entries):
        if start < covered_until[parent]:
            start = covered_until[parent]
        if end > ends[parent]:
            end = ends[parent]
        if end > start:
            own[parent] -= end - start
            covered_until[parent] = end
    return own
