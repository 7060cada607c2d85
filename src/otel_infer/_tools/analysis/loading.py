"""Reads files into samples, leaving out warm-ups and unfinished runs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from otel_infer._model import attributes as names
from otel_infer._model.jobs import checked_count
from otel_infer._model.records import Record
from otel_infer._tools.analysis.samples import Samples
from otel_infer._tools.importers.files import ProfileFile
from otel_infer._tools.importers.totals import OnlyTotalsError
from otel_infer._util.errors import ProfileError
from otel_infer._util.text import counted, encodable


def load_samples(
    paths: Sequence[Path],
    warmup: int,
    model: str | None,
    advance: Callable[[int], None] = lambda size: None,
    default_model: str | None = None,
    run: str | None = None,
) -> Samples:
    """Read the files, skipping the first `warmup` runs of each model in each.

    `default_model` stands in for the files' names as that of a model that has none.
    """
    samples, warmup = Samples(), checked_count(warmup, "warmup", math.inf)
    unfinished: list[Record] = []
    earlier_ids: set[tuple[int, int]] = set()

    def records(file: ProfileFile) -> Iterator[Record]:
        try:
            yield from file.records(advance)
        except OnlyTotalsError as error:
            if run is not None:
                file.warnings.append(f"{file.path}: --run is ignored: totals have no runs")
            if warmup:
                file.warnings.append(f"{file.path}: per-layer totals have no warm-up runs to skip")
            samples.totals[file.path] = error.totals

    for path in paths:
        file, seen = ProfileFile(path, model, default_model, run), Counter[str]()
        ids: set[tuple[int, int]] = set()
        for record in records(file):
            if not record.model:  # one of the application's spans
                continue
            seen[record.model] += not record.is_load
            if not record.is_load and seen[record.model] <= warmup:
                samples.skipped += 1
            elif names.UNFINISHED in record.run.attributes:
                unfinished.append(record)
            else:
                samples.add(record)
                if len(paths) > 1 and record.has_own_ids and not record.is_load:
                    ids.add((record.span_context.trace_id, record.span_context.span_id))
        # Both copies stay, since each may hold what the other lacks: the verdict, or the jobs.
        if twice := len(ids & earlier_ids):
            cause = "counted twice, since an earlier file has the same ids"
            file.warnings.append(f"{file.path}: {cause}: {counted(twice)}")
        earlier_ids |= ids
        samples.file_warnings += map(encodable, file.warnings)  # They hold paths.
    _add_unfinished(samples, unfinished)
    if not (samples.totals or any(m.durations or m.failures for m in samples.models.values())):
        cause = f"no run is left after {samples.skipped} warm-ups" if samples.skipped else "no runs"
        raise ProfileError(f"{', '.join(map(str, paths))}: {cause}")
    return samples


def _add_unfinished(samples: Samples, records: Sequence[Record]) -> None:
    """Use unfinished runs only if there is no other, since their times are too short."""
    used = not any(model.durations for model in samples.models.values())
    if used:
        for record in records:
            samples.add(record)
    fate = "the figures are of" if used else "left out"
    for name, count in Counter(record.model for record in records).items():
        samples.file_warnings.append(f"{name}: {fate} {counted(count)} that may be unfinished")
