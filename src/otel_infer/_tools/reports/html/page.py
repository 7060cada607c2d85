"""Lays out the charts of the HTML report, and fills in its template.

Positions are percentages. Jinja escapes every name.
"""

import base64
import hashlib
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any, Final, NamedTuple

import jinja2

from otel_infer._tools.analysis.results import (
    Explanation,
    Frame,
    Report,
    RunInfo,
    Timeline,
)
from otel_infer._tools.reports import tables, verdicts
from otel_infer._tools.reports.blocks import Section, text_of
from otel_infer._util.text import counted, duration, printable
from otel_infer._version import __version__

_BINS: Final = 40
_MIN_BOX_SHARE: Final = 0.0005
_MAX_TEXT_LENGTH: Final = 600


class Bin(NamedTuple):
    low_ns: float
    high_ns: float
    runs: int
    height: float


class Box(NamedTuple):
    name: str
    total_ns: int
    depth: int
    left: float
    width: float


class LogScale:
    """A logarithmic axis, so that one very slow run does not squash the rest."""

    def __init__(self, durations: Sequence[int]) -> None:
        self._low = math.log(max(1, min(durations)) * 0.97)
        self._span = math.log(max(1, max(durations)) * 1.03) - self._low

    def position(self, nanoseconds: float) -> float:
        return 100 * (math.log(max(1, nanoseconds)) - self._low) / self._span

    def at(self, position: float) -> float:
        return math.exp(self._low + self._span * position / 100)

    def bins(self, durations: Sequence[int]) -> list[Bin]:
        counts, step = [0] * _BINS, 100 / _BINS
        for nanoseconds in durations:
            counts[int(self.position(nanoseconds) / step)] += 1
        return [
            Bin(self.at(n * step), self.at((n + 1) * step), runs, 100 * runs / max(counts))
            for n, runs in enumerate(counts)
        ]


def host_flame(frame: Frame) -> Frame:
    children = {key: host_flame(f) for key, f in frame.children.items() if not f.on_device}
    return Frame(frame.name, frame.total_ns, children)


def device_flame(frame: Frame) -> Frame:
    """Keep a flame graph's device work. A host frame is as wide as what was launched in it."""
    if frame.on_device:
        return frame
    children = {key: device_flame(child) for key, child in frame.children.items()}
    launching = {key: child for key, child in children.items() if child.total_ns}
    return Frame(frame.name, sum(child.total_ns for child in launching.values()), launching)


def flame_boxes(frame: Frame, depth: int = 0, left: float = 0, width: float = 100) -> Iterator[Box]:
    yield Box(frame.name, frame.total_ns, depth, left, width)
    # Children that ran side by side can add up to more than their parent.
    whole = max(frame.total_ns, sum(child.total_ns for child in frame.children.values()), 1)
    for child in sorted(frame.children.values(), key=lambda child: -child.total_ns):
        child_width = width * child.total_ns / whole
        if child_width >= 100 * _MIN_BOX_SHARE:
            yield from flame_boxes(child, depth + 1, left, child_width)
        left += child_width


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


def _mark(run: RunInfo, is_outlier: bool) -> Mark:
    if run.cause:
        return _CAUSES.get(run.cause, _OTHER_CAUSE)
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


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def html_page(report: Report, profile: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        duration=duration, printable=printable, hue=lambda name: zlib.crc32(name.encode()) % 50
    )
    for helper in (LogScale, RunChart, host_flame, device_flame, flame_boxes):
        environment.globals[helper.__name__] = helper
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = _asset("report.js")
    return environment.from_string(_asset("report.html")).render(
        report=report,
        profile=profile,
        tables=tables,
        verdicts=verdicts,
        version=__version__,
        style=_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
