"""The results of `report` and `explain`, and the notes that they share. Times are nanoseconds."""

from dataclasses import dataclass, field
from typing import Final, Literal

CANNOT_TELL: Final = (
    "a pause, a garbage collection or a wait for a core cannot be told from a slow job"
)
NO_SHAPES: Final = "Input shapes are unknown, so a larger input would look like slow jobs."
MAY_BE_SLOW: Final = "If Detail kept only slow runs, then this baseline is slow too."
DEVICE_FIRST: Final = (
    "Jobs on the host may only have waited for the device, so device jobs get their part of the "
    "gap first."
)
NO_ORDINARY_RUN: Final = "the files hold no other ordinary run with jobs at the same input shape"
# Ordinary runs in the files, the typical times in the run's own verdict, or nothing.
BaselineSource = Literal["runs", "verdict", "none"]


@dataclass(frozen=True, slots=True)
class Row:
    """The statistics of a job, or of a group of jobs or runs.

    `share` is self time over the time of the runs that have jobs. On a device, the row's jobs may
    overlap, and that time counts once in its share.
    """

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
    on_device: bool = False


@dataclass(frozen=True, slots=True)
class DeviceTime:
    """How long any device job was running, and rows named after the jobs that launched them."""

    busy_ns: int
    share: float
    by_operator: list[Row]


@dataclass(frozen=True, slots=True)
class MemoryRow:
    """The most that one execution of a job allocated on a device."""

    name: str
    operation_type: str
    device: str
    allocated_bytes: int


@dataclass(frozen=True, slots=True)
class Memory:
    """The most that each device's allocator had in use, and what each job allocated."""

    peak_bytes: dict[str, int]
    jobs: list[MemoryRow]


@dataclass(frozen=True, slots=True)
class LayerRow:
    """`count` layers, with their time in one inference and its share of all the layers'."""

    name: str
    count: int
    mean_ns: float
    share: float
    operation_type: str = ""
    implementation: str = ""
    total_ns: float | None = None
    median_ns: float | None = None


@dataclass(frozen=True, slots=True)
class Totals:
    """All that a file without runs tells. `mean_ns` is the sum of its layers' means."""

    tool: str
    iterations: int | None
    mean_ns: float
    layers: list[LayerRow]
    operation_types: list[LayerRow]
    notes: list[str]


@dataclass(frozen=True, slots=True)
class Cause:
    """One job's part in the gap, or with `cause` set, the part that verdicts give to that cause.

    The gap is the slow runs' time above their baseline. A job's times are its mean self time in a
    run, less what verdicts explain otherwise.
    """

    name: str
    slow_ns: float
    median_ns: float
    share_of_gap: float
    cause: str = ""
    on_device: bool = False


@dataclass(frozen=True, slots=True)
class SlowRuns:
    """The slow runs that have jobs, each against its baseline. With `is_noise`, no share is set."""

    count: int
    slow_ns: float
    median_ns: float
    causes: list[Cause]
    trace_ids: list[str]
    is_noise: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class RunInfo:
    """One run, with its verdict if it has a `cause`. Text that is unknown is empty."""

    model: str
    trace_id: str
    span_id: str
    start_unix_ns: int
    duration_ns: int
    input_shapes: str = ""
    error: str = ""
    cause: str = ""
    explanation: str = ""
    typical_ns: int | None = None
    excess_ns: int | None = None
    job: str = ""
    own_work: bool = False
    vitals: dict[str, int] = field(default_factory=dict)  # by the attribute's name


@dataclass(frozen=True, slots=True)
class CauseGroup:
    """The runs with one cause, the slowest first. `excess_ns` is None unless each has one."""

    cause: str
    excess_ns: int | None
    runs: list[RunInfo]


@dataclass(frozen=True, slots=True)
class FindingRow:
    """A finding that some runs carried, in its latest words. Those are empty if no run had them."""

    kind: str
    runs: int
    has_ended: bool  # whether the last run did not carry it
    explanation: str = ""
    remedy: str = ""


@dataclass(frozen=True, slots=True)
class JobExcess:
    """All executions of one job in a run. `extra_ns` is self time less pauses and typical time."""

    name: str
    self_ns: int
    typical_ns: float | None
    extra_ns: float | None
    pause_ns: int
    pause_cause: str
    share_of_gap: float
    on_device: bool = False


@dataclass(frozen=True, slots=True)
class DeviceExcess:
    """The time of all the device jobs that one host job launched in a run."""

    name: str
    device_ns: int
    typical_ns: float | None
    extra_ns: float | None


@dataclass(frozen=True, slots=True)
class RequestPart:
    """The time of a request that went in one way, such as `in the queue` or `prefill`."""

    name: str
    duration_ns: int
    share: float
    typical_ns: int | None
    detail: str


@dataclass(frozen=True, slots=True)
class PartJob:
    """A job's self time in all the runs of a part, and its share of those that have jobs."""

    name: str
    self_ns: int
    share: float
    on_device: bool = False


@dataclass(frozen=True, slots=True)
class RequestTime:
    """Where one request's time went. Its `parts` add up to its duration.

    In `span` and `calls`, `model` holds the span's name. `slow_part_rule` says why that part was
    picked: it has the most `extra` time, a `verdict` points to it, or it is only the `largest`.
    """

    span: RunInfo
    parts: list[RequestPart]
    slow_part: str
    slow_part_rule: str
    typical_ns: int | None
    typical_requests: int  # how many the typical times are the medians of
    first_token_ns: int | None  # from the request's start
    calls: list[RunInfo]  # those within it that have a verdict
    jobs_part: str  # which `runs`, `runs_with_jobs` and `jobs` are of
    runs: int
    runs_with_jobs: int
    jobs: list[PartJob]
    notes: list[str]
    picked: str = ""  # the rule that chose this request
    has_run: bool = True  # If not, the explanation's `run` is the request's outermost call.
    run_was_asked_for: bool = False


@dataclass(frozen=True, slots=True)
class Explanation:
    """One run against its baseline, and the request that it was in, if the files have that.

    The gap is shared between `jobs` and `shares_by_cause`.
    """

    run: RunInfo
    baseline: BaselineSource
    baseline_runs: int
    baseline_ns: float | None
    jobs: list[JobExcess]
    jobs_left_out: int
    shares_by_cause: dict[str, float]
    notes: list[str]
    picked: str = ""  # the rule that chose this run
    other_runs: list[RunInfo] = field(default_factory=list)  # in its trace
    warnings: list[str] = field(default_factory=list)
    device_by_operator: list[DeviceExcess] = field(default_factory=list)
    run_rule: str = ""  # by which an importer found the run
    request: RequestTime | None = None


@dataclass(frozen=True, slots=True)
class Timeline:
    """The runs to chart, in order. `outliers` are the indexes of slow ones without a verdict."""

    runs: list[Explanation]
    outliers: list[int]
    ordinary_left_out: int
    others_left_out: int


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
    on_device: bool = False


@dataclass(frozen=True, slots=True)
class StepShare:
    """An operator type's self time in one kind of step, and its share of those that have jobs."""

    step: str
    operation_type: str
    self_ns: int
    share: float
    on_device: bool = False


@dataclass(frozen=True, slots=True)
class Generations:
    """A model's generations, with a row of `steps` for each kind, such as `prefill`.

    `latencies` has the rows `generation`, `queue`, `first token` and `later token`, where known.
    """

    latencies: list[Row]
    steps: list[Row]
    operation_types: list[StepShare]
    input_tokens: int
    output_tokens: int
    failures: int
    steps_left_out: int  # that were taken, and are not in the files

    def latency(self, name: str) -> Row | None:
        return next((row for row in self.latencies if row.name == name), None)


@dataclass(frozen=True, slots=True)
class ShapeTime:
    """The successful runs at one input shape, which is named as in `input_shapes`."""

    name: str
    count: int
    total_ns: int


@dataclass(frozen=True, slots=True)
class ModelReport:
    """Where one model's time went.

    Rows are in order of their share. `runs` is None if no run succeeded, or with `totals`.
    """

    name: str
    # Keywords, so that they come first in JSON without moving the positional fields.
    findings: list[FindingRow] = field(default_factory=list, kw_only=True)
    slow_by_cause: list[CauseGroup] = field(default_factory=list, kw_only=True)
    notes: list[str] = field(default_factory=list, kw_only=True)
    input_shapes: list[Row] = field(default_factory=list, kw_only=True)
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
    timeline: Timeline | None = field(default=None, repr=False)  # for HTML only
    run_rules: dict[str, int] = field(default_factory=dict)  # how many runs each found
    device: DeviceTime | None = None
    totals: Totals | None = None
    memory: Memory | None = None
    generations: Generations | None = None
    slow_calls: list[CauseGroup] = field(default_factory=list)  # whose `model` is the span's name
    # For ranges of size, and not in JSON. `input_shapes` pools the rarest.
    every_shape: list[ShapeTime] = field(default_factory=list, repr=False)


@dataclass(frozen=True, slots=True)
class Report:
    models: list[ModelReport]
    warnings: list[str]
