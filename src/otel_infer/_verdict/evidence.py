"""The measurements of one slow run, of the ordinary runs, and of each cause's part in it."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from statistics import median_low
from typing import Final, NamedTuple, cast

from otel_infer._core import core
from otel_infer._core.fallback import Vitals
from otel_infer._model.shapes import InputShapes

UNKNOWN: Final = "unknown"
_RUNS_COMPARED: Final = 7
_RUNS_AVERAGED: Final = 32
_MIN_HELPERS: Final = 0.25
_FULL_CORES: Final = 0.65
_OVERLAP: Final = Vitals._fields.index("overlap")
_DURATION: Final = attrgetter("duration_ns")
_SIZE: Final = attrgetter("size")


class DeviceCounters:
    """The counters of a run or a call whose device went on working after the host had returned.

    That time counts as the thread's own, as if it had spun, so that no pause is seen in it.
    """

    __slots__ = ("_host", "end_ns", "start_ns", "tail_ns")

    def __init__(self, host: core.RunCounters, end_ns: int) -> None:
        self._host, self.start_ns, self.end_ns = host, host.start_ns, end_ns
        self.tail_ns = end_ns - host.end_ns

    def stop(self) -> None:
        """Do nothing, since the host's counters have stopped."""

    def figures(self) -> tuple[int | None, int | None, int]:
        return self._host.figures()

    def collections(self) -> list[tuple[int, int]]:
        return self._host.collections()

    def counts(self) -> Vitals:
        host, tail_ns = Vitals(*self._host.counts()), self.tail_ns
        return host._replace(
            cpu=None if host.cpu is None else host.cpu + tail_ns,
            process_cpu=None if host.process_cpu is None else host.process_cpu + tail_ns,
            blocks_loop=host.blocks_loop and 2 * tail_ns < self.end_ns - self.start_ns,
        )


def extended_to(counters: core.RunCounters, end_ns: int) -> core.RunCounters:
    """Return counters that last until a device had finished, if that was after they stopped."""
    if end_ns <= counters.end_ns:
        return counters
    return cast(core.RunCounters, DeviceCounters(counters, end_ns))


class Sample(NamedTuple):
    """One run, as a baseline remembers it."""

    size: int
    duration_ns: int
    counters: core.RunCounters
    shapes: InputShapes | None
    slow: bool = False
    paused: bool = False  # if so, it says nothing of how much the model's own time varies
    step: str | None = None

    @property
    def is_decode(self) -> bool:
        return self.step is not None and self.step.endswith("decode")

    @property
    def is_shared(self) -> bool:
        """Whether other runs were under way for over a tenth of it."""
        return 10 * (self.counters.counts()[_OVERLAP] or 0) > self.duration_ns


class Observed(NamedTuple):
    """One run, with its counters read out for the findings."""

    sample: Sample
    vitals: Vitals
    concurrency: int
    shape_age: float  # how many runs ago its shape last came. Infinite if it is not remembered.
    met_by_chance: bool  # whether it overlapped others, though runs often begin with none under way

    @property
    def duration_ns(self) -> int:
        return self.sample.duration_ns or 1

    @property
    def unqueued_ns(self) -> float:
        """Its duration, less its wait for a core."""
        return max(1, self.duration_ns - (self.vitals.queue_wait or 0))


class JobTime(NamedTuple):
    """A job's time in the slow run, or with no `entry` the time outside all jobs.

    `entry`, `start_ns` and `end_ns` are those of the job's longest execution.
    """

    own_ns: int
    share: float  # of an ordinary run
    entry: int | None = None
    name: str = ""
    start_ns: int = 0
    end_ns: int = 0
    is_launch: bool = False  # whether it only queues work on a device


@dataclass(slots=True)
class Evidence:
    """Everything from which `causes.explain` draws a verdict."""

    duration_ns: int
    typical_ns: float
    vitals: Vitals
    usual: Vitals  # of an ordinary run that lasts `usual_ns`
    usual_ns: float
    shapes: InputShapes | None
    usual_shapes: InputShapes | None = None
    proportional_ns: float = 0  # a time in proportion to its input, if that is larger than usual
    earlier_runs: int = 0  # if they are all that it is compared with, for want of a baseline
    is_new_shape: bool = False
    has_unusual_denormals: bool = False
    idle_ns: int = 0  # if it was far longer than usual
    slowed_by_us: bool = False  # unlike the runs that it is compared with
    helpers: float = 0  # how many other threads work in an ordinary run
    cores: float = math.inf  # that the thread may use
    compile_ns: int = 0
    device_tail_ns: int = 0  # for which its device worked on after the host had returned
    throttled_ns: int | None = None
    stolen_ns: float = 0  # by a hypervisor, at about that time
    pool_wait_ns: float = 0  # the longest that a native thread had no core, at about that time
    busy_threads: dict[str, float] = field(default_factory=dict)  # Python's, with their CPU time
    gil_holders: dict[str, float] = field(default_factory=dict)  # their time that may have held it
    others_in_runs_ns: float = 0  # their time in other runs
    is_overloaded: bool = False  # whether other runs shared cores that the process kept full
    collections: list[tuple[int, int]] = field(default_factory=list)
    job_times: list[JobTime] = field(default_factory=list)
    lead: JobTime | None = None  # the time before the first job
    jobs_need_the_gil: bool = True

    def extra(self, counter: str) -> float:
        """Return by how much a counter exceeded the usual, or 0 if that is not known."""
        own, usual = getattr(self.vitals, counter), getattr(self.usual, counter)
        return 0 if own is None or usual is None else max(0, own - usual)


class Part(NamedTuple):
    """The most time that one cause can account for, and the evidence in words."""

    cause: str
    ns: float
    clause: str
    is_ours: bool = False
    job: str | None = None
    stretches: bool = False  # whether it grows with the work, as a wait for a core does


def cpu_of_others(vitals: Vitals) -> float:
    """Return the CPU time that the process's other threads used during the run."""
    return max(0, vitals.process_cpu - vitals.cpu) if vitals.process_cpu and vitals.cpu else 0


def fills_cores(vitals: Vitals, duration_ns: float, cores: float) -> bool:
    """Say whether the process itself kept most of its cores busy during the run."""
    return (vitals.process_cpu or 0) >= _FULL_CORES * cores * duration_ns


class UsualRuns:
    """Sums up a model's latest runs. The worker makes it, so that a slow run need not."""

    def __init__(self, samples: list[Sample]) -> None:
        ordinary = [sample for sample in samples if not sample.slow]
        self._by_duration = sorted(ordinary or samples, key=_DURATION)
        self._by_size = sorted(ordinary or samples, key=_SIZE)
        latest = [(one, Vitals(*one.counters.counts())) for one in ordinary[-_RUNS_AVERAGED:]]
        self.have_denormals = 8 * sum(vitals.denormals or 0 for _, vitals in latest) > len(latest)
        # Beside another run, the other threads' time is not all the helpers'.
        alone = [pair for pair in latest if not pair[1].overlap] or latest
        # A mean, since the kernel adds up a running thread's time only at each tick.
        cpu_ns = sum(cpu_of_others(vitals) for _, vitals in alone)
        helpers = cpu_ns / (sum(one.duration_ns for one, _ in alone) or 1)
        self.helpers = helpers if helpers > _MIN_HELPERS else 0
        self._longest: dict[tuple[int, str, int], int] = {}
        for shapes in {sample.shapes for sample in ordinary if sample.shapes}:
            for key, length in shapes.lengths().items():
                self._longest[key] = max(self._longest.get(key, 0), length)

    def shapes_near(self, size: int) -> InputShapes | None:
        """Return the shapes of the ordinary run whose size is nearest to this."""
        return _nearest(self._by_size, size, _SIZE, 1)[0].shapes

    def max_dimension_ratio(self, shapes: InputShapes) -> float:
        """Return by how many times a dimension exceeds any ordinary run's."""
        own, longest = shapes.lengths(), self._longest
        return max((own[key] / longest[key] for key in own if longest.get(key)), default=1)

    def vitals(self, duration_ns: float) -> Vitals:
        """Return the median vitals of the runs nearest to this duration, scaled to it."""
        nearest = _nearest(self._by_duration, duration_ns, _DURATION, _RUNS_COMPARED)
        columns: list[list[float]] = [[] for _ in Vitals._fields]
        for sample in nearest:
            scale = duration_ns / (sample.duration_ns or 1)
            for column, count in zip(columns, sample.counters.counts(), strict=True):
                if count is not None:
                    column.append(count * scale)
        return Vitals(*(median_low(column) if column else None for column in columns))


def _nearest(
    ordered: list[Sample], wanted: float, key: Callable[[Sample], int], count: int
) -> list[Sample]:
    at = bisect_left(ordered, wanted, key=key)
    around = ordered[max(0, at - count) : at + count]
    return sorted(around, key=lambda sample: abs(key(sample) - wanted))[:count]
