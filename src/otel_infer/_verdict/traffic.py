"""A model's latest runs and all else that is known of it: what its findings are drawn from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import Any, Final, NamedTuple

from otel_infer._core import core
from otel_infer._model.jobs import Job
from otel_infer._model.records import ENTRY
from otel_infer._verdict.evidence import Observed
from otel_infer._verdict.reference import Circumstances, Reference
from otel_infer._verdict.repeats import Repeats
from otel_infer._verdict.sampler import Totals

SHORT_WINDOW: Final = 32  # runs, enough for what either is so in a run or is not
MIN_BEGUN_ALONE: Final = 0.2  # of the runs. With fewer, the process is all but always busy.
_PARTS: Final = 3
_MIN_RUNS_PER_PART: Final = 5
_KEY_MASK: Final = 2**63 - 1


class JobSample(NamedTuple):
    """The jobs of one detailed run."""

    jobs: Sequence[Job]
    ids: Sequence[int]  # in its buffer, if it had one
    entries: bytes
    counters: core.RunCounters

    def names_by_key(self) -> dict[int, str]:
        """Return the jobs' names, by the keys under which `JobShares` has them."""
        keys = self.ids or [hash(job.name) & _KEY_MASK for job in self.jobs]
        return {key: job.name for key, job in zip(keys, self.jobs, strict=False)}

    def leaves(self) -> list[tuple[Job, int]]:
        """Return each job that has none within it, with its duration."""
        entries = list(ENTRY.iter_unpack(self.entries))
        parents = {parent for _, _, parent, _ in entries}
        pairs = enumerate(zip(self.jobs, entries, strict=True))
        return [(job, entry[1] - entry[0]) for at, (job, entry) in pairs if at not in parents]


class Deployment(NamedTuple):
    """What the adapter has said of a model."""

    runtime: str | None = None
    version: str | None = None
    threads: int | None = None
    has_lost_pool: bool = False  # whether its threads were made in a process that has since forked


@dataclass
class Traffic:
    """The evidence for one model's findings. `runs` is never empty, and has the oldest first."""

    runs: Sequence[Observed]
    deployment: Deployment
    symptoms: Mapping[str, list[Any]]  # noted during the `latest` runs
    job_samples: Sequence[JobSample]
    lead_share: float | None  # of a run, before its first job
    references: Mapping[str | None, Reference]  # by the kind of step
    repeats: Sequence[Repeats]  # the longest horizon first
    circumstances: Callable[[str | None], Circumstances]
    process: Totals  # their growth during these runs
    cores: float
    quota: float  # in cores
    peaks: dict[tuple[str, str | None], float]  # of the findings that hold, by kind and step

    @cached_property
    def latest(self) -> Sequence[Observed]:
        return self.runs[-SHORT_WINDOW:]

    @cached_property
    def typical_ns(self) -> float:
        return median(run.duration_ns for run in self.latest)

    def share(self, is_so: Callable[[Observed], object]) -> float:
        """Return the share of the latest runs of which something is true."""
        return sum(map(bool, map(is_so, self.latest))) / len(self.latest)

    def still_costs(self, kind: str, step: str | None, extra: float, least: float) -> bool:
        """Say whether a finding that holds still adds the `least` to each unit of the model's work.

        It does not once most of its cost has gone. What is left must then begin it anew.
        """
        peak = self.peaks[kind, step] = max(extra, self.peaks.get((kind, step), 0))
        return extra >= max(least, peak / 4)

    def symptom_share(self, kind: str) -> float:
        """Return for what share of the latest runs a symptom was noted."""
        return min(1, len(self.symptoms.get(kind, ())) / len(self.latest))


def medians_by_part(values: Iterable[float | None]) -> list[float]:
    """Return the median of each third of the values, so that what lasts is told from a burst.

    None stands for a run that does not count. A third with too few others gives 0.
    """
    values = list(values)
    cuts = [len(values) * part // _PARTS for part in range(_PARTS + 1)]
    parts = ([one for one in values[start:end] if one is not None] for start, end in pairwise(cuts))
    return [median(part) if len(part) >= _MIN_RUNS_PER_PART else 0 for part in parts]
