"""What `otel-infer report`, `explain` and `diff` do, for Python programs."""

import os
from pathlib import Path

from otel_infer._tools.analysis.breakdown import make_report
from otel_infer._tools.analysis.comparison import (
    Change,
    Comparison,
    ModelComparison,
    make_comparison,
)
from otel_infer._tools.analysis.explanation import RunQuery, make_explanation
from otel_infer._tools.analysis.loading import load_samples
from otel_infer._tools.analysis.results import (
    Cause,
    CauseGroup,
    DeviceExcess,
    DeviceTime,
    EventRow,
    Explanation,
    FindingRow,
    Frame,
    Generations,
    JobExcess,
    LayerRow,
    Memory,
    MemoryRow,
    ModelReport,
    PartJob,
    Report,
    RequestPart,
    RequestTime,
    Row,
    RunInfo,
    ShapeTime,
    SlowRuns,
    StepShare,
    Totals,
)
from otel_infer._tools.analysis.setups import SetupRow
from otel_infer._tools.reports.formats import render

__all__ = [
    "Cause",
    "CauseGroup",
    "Change",
    "Comparison",
    "DeviceExcess",
    "DeviceTime",
    "EventRow",
    "Explanation",
    "FindingRow",
    "Frame",
    "Generations",
    "JobExcess",
    "LayerRow",
    "Memory",
    "MemoryRow",
    "ModelComparison",
    "ModelReport",
    "PartJob",
    "Report",
    "RequestPart",
    "RequestTime",
    "Row",
    "RunInfo",
    "SetupRow",
    "ShapeTime",
    "SlowRuns",
    "StepShare",
    "Totals",
    "analyze",
    "compare",
    "explain",
    "render",
]


def analyze(
    *files: str | os.PathLike[str],
    warmup: int = 0,
    model: str | None = None,
    run: str | None = None,
) -> Report:
    """Report where the time went. Raises `ProfileError`.

    `model` names the model of files that do not, and `run` the slices or spans that are runs.
    """
    return make_report(load_samples([Path(file) for file in files], warmup, model, run=run))


def explain(
    *files: str | os.PathLike[str],
    trace_id: str | int | None = None,
    span_id: str | int | None = None,
    warmup: int = 0,
    model: str | None = None,
    run: str | None = None,
) -> Explanation:
    """Say where a request's or a run's time went, by default the slowest's. Raises `ProfileError`.

    An id is text, as the command takes it, or the number in a `SpanContext`.
    """
    query = RunQuery(
        f"{trace_id:032x}" if isinstance(trace_id, int) else trace_id,
        f"{span_id:016x}" if isinstance(span_id, int) else span_id,
    )
    samples = load_samples([Path(file) for file in files], warmup, model, run=run)
    return make_explanation(samples, query)


def compare(
    before: str | os.PathLike[str],
    after: str | os.PathLike[str],
    *,
    warmup: int = 0,
    fail_over: float | None = None,
    run: str | None = None,
) -> Comparison:
    """Find what changed. With `fail_over=0.1`, `regressed` says if a large part is 10% slower.

    Check `inconclusive` too, since with too few runs nothing is found to have regressed.
    """
    if fail_over is not None and not fail_over >= 0:  # NaN would let every regression pass.
        raise ValueError(f"fail_over must be a share of 0 or more, such as 0.1, not {fail_over}")
    old, new = (
        load_samples([Path(file)], warmup, None, default_model="model", run=run)
        for file in (before, after)
    )
    return make_comparison(old, new, fail_over)
