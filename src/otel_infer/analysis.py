"""What `otel-infer report`, `explain` and `diff` do, for Python programs."""

import os
from pathlib import Path

from otel_infer._offline.analysis.breakdown import make_report
from otel_infer._offline.analysis.comparison import (
    Change,
    Comparison,
    ModelComparison,
    make_comparison,
)
from otel_infer._offline.analysis.loading import load_samples
from otel_infer._offline.analysis.picking import Wanted, make_explanation
from otel_infer._offline.analysis.report import (
    Cause,
    CauseGroup,
    EventRow,
    Explanation,
    Frame,
    JobExcess,
    ModelReport,
    Report,
    Row,
    RunInfo,
    SlowRuns,
)
from otel_infer._offline.reports.formats import render

__all__ = [
    "Cause",
    "CauseGroup",
    "Change",
    "Comparison",
    "EventRow",
    "Explanation",
    "Frame",
    "JobExcess",
    "ModelComparison",
    "ModelReport",
    "Report",
    "Row",
    "RunInfo",
    "SlowRuns",
    "analyze",
    "compare",
    "explain",
    "render",
]


def analyze(*files: str | os.PathLike[str], warmup: int = 0, model: str | None = None) -> Report:
    """Where the time went. `model` names that of files which do not. Raises `ProfileError`."""
    return make_report(load_samples([Path(file) for file in files], warmup, model))


def explain(
    *files: str | os.PathLike[str],
    trace_id: str | int | None = None,
    span_id: str | int | None = None,
    warmup: int = 0,
    model: str | None = None,
) -> Explanation:
    """One run's verdict and jobs: by default, the slowest run's. Raises `ProfileError`.

    An id is text, as the command takes it, or the number in a `SpanContext`.
    """
    wanted = Wanted(
        f"{trace_id:032x}" if isinstance(trace_id, int) else trace_id,
        f"{span_id:016x}" if isinstance(span_id, int) else span_id,
    )
    return make_explanation(load_samples([Path(file) for file in files], warmup, model), wanted)


def compare(
    before: str | os.PathLike[str],
    after: str | os.PathLike[str],
    *,
    warmup: int = 0,
    fail_over: float | None = None,
) -> Comparison:
    """What changed. With `fail_over=0.1`, `regressed` says if anything large is 10% slower."""
    old, new = (
        load_samples([Path(file)], warmup, None, unnamed="model") for file in (before, after)
    )
    return make_comparison(old, new, fail_over)
