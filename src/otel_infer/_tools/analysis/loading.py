"""Reads files into samples, leaving out warm-ups and unfinished runs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from otel_infer._model import attributes as names
from otel_infer._model.jobs import checked_count
from otel_infer._model.records import Record
from otel_infer._tools.analysis.samples import Samples
from otel_infer._tools.analysis.span_log import SpanKey, parent_key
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
        parents: set[SpanKey] = set()
        known_spans = len(samples.spans)
        for record in records(file):
            if not record.model:  # a request, a call or another of the application's spans
                samples.add(record)
                continue
            if warmup:
                parents.add(parent_key(record))
            seen[record.model] += not record.is_load
            if not record.is_load and seen[record.model] <= warmup:
                samples.skipped += 1
                samples.warm_ups.add(parent_key(record))
            elif names.UNFINISHED in record.run.attributes:
                unfinished.append(record)
            else:
                samples.add(record)
                if len(paths) > 1 and record.has_own_ids and not record.is_load:
                    ids.add((record.span_context.trace_id, record.span_context.span_id))
        if warmup:
            _skip_first_generations(samples, known_spans, parents, warmup)
        # Both copies stay, since each may hold what the other lacks: the verdict, or the jobs.
        if twice := len(ids & earlier_ids):
            cause = "counted twice, since an earlier file has the same ids"
            file.warnings.append(f"{file.path}: {cause}: {counted(twice)}")
        earlier_ids |= ids
        samples.file_warnings += map(encodable, file.warnings)  # They hold paths.
    _add_unfinished(samples, unfinished)
    has_runs = any(model.durations or model.failures for model in samples.models.values())
    kinds = {span.kind for key, span in samples.spans.items() if key not in samples.warm_ups}
    if not (samples.totals or has_runs or kinds & {"generate", "batched"}):
        cause = f"no run is left after {samples.skipped} warm-ups" if samples.skipped else "no runs"
        raise ProfileError(f"{', '.join(map(str, paths))}: {cause}")
    return samples


def _skip_first_generations(
    samples: Samples, first: int, parents: set[SpanKey], count: int
) -> None:
    """Skip each model's first generations that have no runs, among the spans from `first` on."""
    seen = Counter[str]()
    for span in islice(samples.spans.values(), first, None):
        if span.kind == "generate" and span.key not in parents and seen[span.model] < count:
            seen[span.model] += 1
            samples.skipped += 1
            samples.warm_ups.add(span.key)


def _add_unfinished(samples: Samples, records: Sequence[Record]) -> None:
    """Use unfinished runs only if there is no other, since their times are too short."""
    used = not any(model.durations for model in samples.models.values())
    if used:
        for record in records:
            samples.add(record)
    fate = "the figures are of" if used else "left out"
    for name, count in Counter(record.model for record in records).items():
        samples.file_warnings.append(f"{name}: {fate} {counted(count)} that may be unfinished")
