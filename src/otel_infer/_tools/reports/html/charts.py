"""Lays out the HTML report's charts of latency. Positions are percentages."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from otel_infer._tools.analysis.results import Explanation, ModelReport, RunInfo, Timeline
from otel_infer._tools.reports import verdicts
from otel_infer._tools.reports.blocks import text_of
from otel_infer._tools.reports.sizes import Sizes, group_by_size
from otel_infer._util.text import counted, duration, printable

_BINS: Final = 40
_MAX_TEXT_LENGTH: Final = 600
_TICK_STEPS: Final = ((1,), (1, 2, 5), range(1, 10))
_MIN_TICKS: Final = 4
_MAX_TICKS: Final = 6
_MAX_SIZE_RANGES: Final = 12


class Bin(NamedTuple):
    low_ns: float
    high_ns: float
    runs: int
    height: float


class LogScale:
    """A logarithmic axis, so that one very slow run does not squash the rest."""

    def __init__(self, values: Sequence[float]) -> None:
        self._low = math.log(max(1, min(values)) * 0.97)
        self._span = math.log(max(1, max(values)) * 1.03) - self._low

    def position(self, value: float) -> float:
        return 100 * (math.log(max(1, value)) - self._low) / self._span

    def at(self, position: float) -> float:
        return math.exp(self._low + self._span * position / 100)

    def ticks(self) -> list[tuple[float, float]]:
        """Return a few round values to label, each with its position."""
        low, high = self.at(0), self.at(100)
        decades = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
        for steps in _TICK_STEPS:
            values = [s * 10.0**d for d in decades for s in steps if low <= s * 10.0**d <= high]
            if len(values) >= _MIN_TICKS:
                break
        else:
            values = [self.at(position) for position in (10, 50, 90)]
        stride = math.ceil(len(values) / _MAX_TICKS)
        return [(value, round(self.position(value), 2)) for value in values[::stride]]

    def bins(self, durations: Sequence[int]) -> list[Bin]:
        counts, step = [0] * _BINS, 100 / _BINS
        for nanoseconds in durations:
            counts[int(self.position(nanoseconds) / step)] += 1
        return [
            Bin(self.at(n * step), self.at((n + 1) * step), runs, 100 * runs / max(counts))
            for n, runs in enumerate(counts)
        ]


class Mark(NamedTuple):
    """A run's symbol in the chart. It has a letter, so that no cause is told by colour alone."""

    label: str
    letter: str
    hue: int | None


_ORDINARY: Final = Mark("ordinary", "", None)
_FAILED: Final = Mark("failed", "×", None)
_OUTLIER: Final = Mark("slow, without a verdict", "!", None)
_OTHER_CAUSE: Final = Mark("another cause", "*", None)
_CAUSES: Final = {
    mark.label: mark
    for mark in (
        Mark("job", "J", 5),
        Mark("outside_jobs", "O", 28),
        Mark("compile", "C", 50),
        Mark("new_shape", "N", 75),
        Mark("input_size", "S", 120),
        Mark("after_idle", "I", 155),
        Mark("first_run", "F", 180),
        Mark("overload", "V", 192),
        Mark("denormals", "E", 95),
        Mark("device", "D", 250),
        Mark("cpu_wait", "W", 205),
        Mark("cpu_throttled", "T", 230),
        Mark("gc", "G", 270),
        Mark("gil", "L", 300),
        Mark("page_faults", "P", 330),
        Mark("unknown", "?", None),
    )
}


def cause_mark(cause: str) -> Mark:
    return _CAUSES.get(cause, _OTHER_CAUSE)


def _mark(run: RunInfo, is_outlier: bool) -> Mark:
    if run.cause:
        return cause_mark(run.cause)
    if run.error:
        return _FAILED
    return _OUTLIER if is_outlier else _ORDINARY


class RunChart:
    """The chart of runs over time."""

    def __init__(self, timeline: Timeline, median_ns: float | None) -> None:
        self._timeline = timeline
        runs, outliers = [explained.run for explained in timeline.runs], set(timeline.outliers)
        self._marks = [_mark(run, index in outliers) for index, run in enumerate(runs)]
        self.legend = Counter(self._marks).most_common()
        durations = [run.duration_ns for run in runs]
        self.scale = LogScale(durations if median_ns is None else [*durations, round(median_ns)])
        self._first_ns = runs[0].start_unix_ns
        self._span_ns = runs[-1].start_unix_ns - self._first_ns
        began = verdicts.utc_time(self._first_ns) if runs[0].trace_id else "the first run"
        self.times = [began, *(f"+{duration(self._span_ns * part)}" for part in (0.5, 1))]
        self._texts: dict[str, int] = {}

    def left_out(self) -> str:
        ordinary, others = self._timeline.ordinary_left_out, self._timeline.others_left_out
        if others:
            return (
                f"The chart leaves out {counted(ordinary, 'ordinary run')}, and {others} slow or "
                "failed ones. It keeps the slowest of each cause."
            )
        if ordinary:
            return f"The chart leaves out {counted(ordinary, 'ordinary run')}, and no slow one."
        return ""

    def data(self) -> dict[str, Any]:
        """Return the data for report.js. Runs share most texts, so they hold only their indexes."""
        marks = [mark for mark, _ in self.legend]
        runs = [
            {"mark": marks.index(mark), **self._run(explained)}
            for explained, mark in zip(self._timeline.runs, self._marks, strict=True)
        ]
        return {"runs": runs, "marks": [m._asdict() for m in marks], "texts": list(self._texts)}

    def _text(self, text: str) -> int:
        short = text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "..."
        return self._texts.setdefault(printable(short), len(self._texts))

    def _run(self, explained: Explanation) -> dict[str, Any]:
        run, table = explained.run, verdicts.jobs_table(explained, len(explained.jobs))
        since_ns = run.start_unix_ns - self._first_ns
        longest = max((max(job.self_ns, job.typical_ns or 0) for job in explained.jobs), default=0)
        return {
            "x": round(100 * since_ns / self._span_ns, 2) if self._span_ns else 50,
            "y": round(self.scale.position(run.duration_ns), 2),
            "ns": run.duration_ns,
            "title": self._text("A" + verdicts.headline(run)[1:]),
            "lines": [self._text(line) for line in verdicts.verdict_lines(run)],
            "columns": [self._text(column) for column in table.columns],
            "rows": [[self._text(text_of(cell)) for cell in row] for row in table.rows],
            "bars": [
                [round(100 * time / (longest or 1)) for time in (job.self_ns, job.typical_ns or 0)]
                for job in explained.jobs
            ],
            "notes": [self._text(note) for note in table.notes],
        }


class SizeChart:
    """The chart of latency against size: a dot for each charted run, and a line of means."""

    def __init__(self, sizes: Sizes, runs: Sequence[RunInfo]) -> None:
        self.axis = sizes.axis
        size_of = {shapes: sizes.axis.size(shapes) for shapes in {run.input_shapes for run in runs}}
        size_of |= sizes.by_shapes  # A run does not say which kind of step it was.
        dots = [
            (size, run.duration_ns, bool(run.cause))
            for run in runs
            if (size := size_of[run.input_shapes]) is not None and not run.error
        ]
        means = [(group.mean_size, group.mean_ns) for group in sizes.ranges]
        self.x = LogScale([point[0] for point in (*dots, *means)])
        self.y = LogScale([point[1] for point in (*dots, *means)])
        self.dots = [(*self._place(size, time), is_slow) for size, time, is_slow in dots]
        self.means = [
            (*self._place(group.mean_size, group.mean_ns), group) for group in sizes.ranges
        ]

    def _place(self, size: float, nanoseconds: float) -> tuple[float, float]:
        return round(self.x.position(size), 2), round(100 - self.y.position(nanoseconds), 2)


def size_chart(model: ModelReport) -> SizeChart | None:
    if (sizes := group_by_size(model.every_shape, _MAX_SIZE_RANGES)) is None:
        return None
    return SizeChart(sizes, [found.run for found in model.timeline.runs] if model.timeline else [])
