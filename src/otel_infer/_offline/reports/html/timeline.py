"""The chart of runs over time: each run's mark, and what picking it shows."""

from collections import Counter
from typing import Any, Final, NamedTuple

from otel_infer._offline.analysis.caveats import counted
from otel_infer._offline.analysis.report import Explanation, RunInfo, Timeline
from otel_infer._offline.reports import verdicts
from otel_infer._offline.reports.blocks import text_of
from otel_infer._offline.reports.html.charts import Scale
from otel_infer._util.text import printable
from otel_infer._util.units import duration

_LONGEST_TEXT: Final = 600


class Mark(NamedTuple):
    """Each has a letter, so that no cause is told by its colour alone."""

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
        Mark("cpu_wait", "W", 205),
        Mark("cpu_throttled", "T", 230),
        Mark("gc", "G", 270),
        Mark("gil", "L", 300),
        Mark("page_faults", "P", 330),
        Mark("unknown", "?", None),
    )
}


def _mark(run: RunInfo, is_outlier: bool) -> Mark:
    if run.cause:
        return _CAUSES.get(run.cause, _OTHER_CAUSE)
    return _FAILED if run.error else _OUTLIER if is_outlier else _ORDINARY


class Chart:
    def __init__(self, timeline: Timeline, median_ns: float | None) -> None:
        self._timeline = timeline
        runs, outliers = [found.run for found in timeline.runs], set(timeline.outliers)
        self._marks = [_mark(run, place in outliers) for place, run in enumerate(runs)]
        self.legend = Counter(self._marks).most_common()
        durations = [run.duration_ns for run in runs]
        self.scale = Scale(durations if median_ns is None else [*durations, round(median_ns)])
        self._first_ns = runs[0].start_unix_ns
        self._span_ns = runs[-1].start_unix_ns - self._first_ns
        began = verdicts.moment(self._first_ns) if runs[0].trace_id else "the first run"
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
        """For report.js. Runs have most of their texts in common, so they hold only numbers."""
        marks = [mark for mark, _ in self.legend]
        runs = [
            {"mark": marks.index(mark), **self._run(found)}
            for found, mark in zip(self._timeline.runs, self._marks, strict=True)
        ]
        return {"runs": runs, "marks": [m._asdict() for m in marks], "texts": list(self._texts)}

    def _text(self, text: str) -> int:
        short = text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
        return self._texts.setdefault(printable(short), len(self._texts))

    def _run(self, found: Explanation) -> dict[str, Any]:
        run, table = found.run, verdicts.jobs_table(found, len(found.jobs))
        since_ns = run.start_unix_ns - self._first_ns
        longest = max((max(job.self_ns, job.typical_ns or 0) for job in found.jobs), default=0)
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
                for job in found.jobs
            ],
            "notes": [self._text(note) for note in table.notes],
        }
