"""What `otel-infer report` and `otel-infer diff` do, for Python programs."""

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
from otel_infer._offline.analysis.report import (
    Cause,
    EventRow,
    Frame,
    ModelReport,
    Report,
    Row,
    SlowRuns,
)
from otel_infer._offline.reports.formats import render

__all__ = [
    "Cause",
    "Change",
    "Comparison",
    "EventRow",
    "Frame",
    "ModelComparison",
    "ModelReport",
    "Report",
    "Row",
    "SlowRuns",
    "analyze",
    "compare",
    "render",
]


def analyze(*files: str | os.PathLike[str], warmup: int = 0, model: str | None = None) -> Report:
    """Where the time went. `model` names that of files which do not. Raises `ProfileError`."""
    return make_report(load_samples([Path(file) for file in files], warmup, model))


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
