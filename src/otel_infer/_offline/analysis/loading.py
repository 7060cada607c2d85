"""From files to samples."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from otel_infer._model import attributes as names
from otel_infer._model.jobs import checked_count
from otel_infer._model.records import Record
from otel_infer._offline.analysis.samples import Samples
from otel_infer._offline.importers.files import ProfileFile
from otel_infer._offline.importers.totals import OnlyTotalsError
from otel_infer._util.errors import ProfileError


def load_samples(
    paths: Sequence[Path],
    warmup: int,
    model: str | None,
    advance: Callable[[int], None] = lambda size: None,
    unnamed: str | None = None,
    run: str | None = None,
) -> Samples:
    """Skips the first `warmup` runs of each model in each file.

    `unnamed` stands in for the files' names as that of a model that has none.
    """
    samples, warmup = Samples(), checked_count(warmup, "warmup", 2**63)
    unfinished: list[Record] = []

    def records(file: ProfileFile) -> Iterator[Record]:
        try:
            yield from file.records(advance)
        except OnlyTotalsError as found:
            if run is not None:
                file.warnings.append(f"{file.path}: --run is ignored: totals have no runs")
            if warmup:
                file.warnings.append(f"{file.path}: per-layer totals have no warm-up runs to skip")
            samples.totals[file.path] = found.totals

    for path in paths:
        file, seen = ProfileFile(path, model, unnamed, run), Counter[str]()
        for record in records(file):
            seen[record.model] += not record.is_load
            if names.UNFINISHED in record.run.attributes:
                unfinished.append(record)
            elif record.is_load or seen[record.model] > warmup:
                samples.add(record)
            else:
                samples.skipped += bool(record.model)
        samples.file_warnings += file.warnings
    if not any(one.durations for one in samples.models.values()):
        for record in unfinished:
            samples.add(record)
    if not (samples.totals or any(m.durations or m.failures for m in samples.models.values())):
        cause = f"no run is left after {samples.skipped} warm-ups" if samples.skipped else "no runs"
        raise ProfileError(f"{', '.join(map(str, paths))}: {cause}")
    return samples
