"""What an analysis finds. Times are nanoseconds."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Row:
    """`share` is self time over the time of the runs that have jobs."""

    name: str
    count: int
    total_ns: int
    self_ns: int
    mean_ns: float
    p50_ns: float
    p95_ns: float
    p99_ns: float
    share: float
    failures: int = 0
    operation_type: str = ""
    backend: str = ""


@dataclass(frozen=True, slots=True)
class Cause:
    """One job's part in the gap. Its times are mean self time in a run."""

    name: str
    slow_ns: float
    median_ns: float
    share_of_gap: float


@dataclass(frozen=True, slots=True)
class SlowRuns:
    """The slowest 5% of the runs that have jobs, against the middle 20%."""

    count: int
    slow_ns: float
    median_ns: float
    causes: list[Cause]
    trace_ids: list[str]


@dataclass(frozen=True, slots=True)
class EventRow:
    name: str
    count: int
    total_ns: int
    value: float | None


@dataclass(slots=True)
class Frame:
    """A frame of the flame graph."""

    name: str
    total_ns: int = 0
    children: dict[str, "Frame"] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ModelReport:
    """Rows are in order of their share. `runs` is None if no run succeeded."""

    name: str
    runs: Row | None
    loads: Row | None
    unaccounted: Row | None
    failures: dict[str, int]
    backends: list[Row]
    operation_types: list[Row]
    jobs: list[Row]
    events: list[EventRow]
    slow_runs: SlowRuns | None
    run_durations_ns: list[int]
    flame: Frame


@dataclass(frozen=True, slots=True)
class Report:
    models: list[ModelReport]
    warnings: list[str]
