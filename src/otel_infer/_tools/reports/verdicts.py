"""Puts verdicts and single runs into words and tables."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Final

from otel_infer._model import attributes as names
from otel_infer._tools.analysis.results import (
    NO_ORDINARY_RUN,
    Explanation,
    JobExcess,
    ModelReport,
    RunInfo,
)
from otel_infer._tools.reports.blocks import (
    Cell,
    IdCell,
    Listing,
    Section,
    Table,
    name_cell,
    overflow_note,
    share_cell,
    time_cell,
)
from otel_infer._util.text import counted, duration

DEVICE_TITLE: Final = "Device time, by the operator that launched it"
_MAX_NOTABLE_RUNS: Final = 3
_VITALS: Final = {
    names.CPU_NS: "on the CPU",
    names.QUEUE_WAIT_NS: "waiting for a core",
    names.THROTTLED_NS: "throttled",
    names.GC_NS: "in garbage collection",
    names.COMPILE_NS: "compiling",
    names.IDLE_NS: "idle beforehand",
    names.VOLUNTARY_SWITCHES: "voluntary switches",
    names.INVOLUNTARY_SWITCHES: "involuntary switches",
    names.MINOR_FAULTS: "minor page faults",
    names.MAJOR_FAULTS: "major page faults",
}


def utc_time(unix_ns: int) -> str:
    return f"{datetime.fromtimestamp(unix_ns // 10**9, UTC):%F %T}.{unix_ns // 10**6 % 1000:03} UTC"


def sentence(run: RunInfo) -> str:
    typical = f"It typically takes {duration(run.typical_ns)}." if run.typical_ns else ""
    said = run.explanation or f"The verdict has no sentence. {typical}".strip()
    if run.own_work and "otel-infer" not in said:
        said += " (otel-infer's own work slowed it.)"
    return said


def _outcome(run: RunInfo) -> str:
    return duration(run.duration_ns) + (f", failed with {run.error}" if run.error else "")


def listings(model: ModelReport, top: int) -> list[Listing]:
    """Return what opens a model's report: its findings, and then its slow runs."""
    return list(filter(None, [_findings(model), _slow_by_cause(model, top)]))


def _findings(model: ModelReport) -> Listing | None:
    lists = []
    for row in model.findings:
        heading = f"{row.kind}: {counted(row.runs)}" + (", and it has ended" * row.has_ended)
        lines = [row.explanation or "No run in these files has its explanation.", row.remedy]
        lists.append((heading, list(filter(None, lines))))
    return Listing("Findings", lists) if lists else None


def _slow_by_cause(model: ModelReport, top: int) -> Listing | None:
    lists = []
    for group in model.slow_by_cause:
        heading = f"{group.cause}: {counted(len(group.runs))}"
        if group.excess_ns is not None:
            heading += f", {duration(group.excess_ns)} lost"
        lines = []
        for run in group.runs[:top]:
            trace = f", trace {run.trace_id}" if run.trace_id else ""
            lines.append(f"{_outcome(run)}{trace}: {sentence(run)}")
        lists.append((heading, lines + overflow_note(len(lines), len(group.runs))))
    return Listing("Slow runs, by cause", lists, model.notes) if lists or model.notes else None


def headline(run: RunInfo, noun: str = "run") -> str:
    parts = [f"a {noun} of {_outcome(run)}"]
    if run.trace_id:  # Without ids, a file's clock may have no known origin either.
        parts += [
            f"at {utc_time(run.start_unix_ns)}",
            f"trace {run.trace_id}",
            f"span {run.span_id}",
        ]
    return ", ".join(parts)


def verdict_lines(run: RunInfo) -> Iterator[str]:
    if run.cause:
        yield f"Cause: {run.cause} ({run.job})" if run.job else f"Cause: {run.cause}"
        yield f"Evidence: {sentence(run)}"
    else:
        yield "No verdict: the run was not judged, or was not found slow."
    if run.typical_ns is not None and run.excess_ns is not None:
        yield f"Excess: {duration(run.excess_ns)} over a typical {duration(run.typical_ns)}"
    yield f"Input shapes: {run.input_shapes or 'unknown'}"
    if run.vitals:
        yield "Vitals: " + ", ".join(
            f"{duration(value) if key.endswith('_ns') else value} {_VITALS[key]}"
            for key, value in run.vitals.items()
        )


def _baseline_note(result: Explanation) -> Iterator[str]:
    if result.baseline == "runs":
        shape = "at this input shape " if result.run.input_shapes else ""
        runs = f"{counted(result.baseline_runs, 'ordinary run')} {shape}nearest the median"
        yield f"The baseline is {duration(result.baseline_ns or 0)}, from the files' {runs}."
    elif result.baseline == "verdict" and result.jobs:
        yield (
            f"The baseline is the verdict's, since {NO_ORDINARY_RUN}. Only the jobs furthest above "
            f"it have a typical time ({names.JOB_TYPICAL_NS})."
        )


def jobs_table(result: Explanation, top: int) -> Table:
    shown = result.jobs[:top]
    pauses = any(job.pause_ns for job in shown)

    def row(job: JobExcess) -> list[Cell]:
        pause = f"{duration(job.pause_ns)} {job.pause_cause}" if job.pause_ns else ""
        return [
            name_cell(job.name, job.on_device),
            time_cell(job.self_ns),
            *([pause] if pauses else []),
            "unknown" if job.typical_ns is None else time_cell(job.typical_ns),
            "" if job.extra_ns is None else time_cell(job.extra_ns, True),
            share_cell(job.share_of_gap) if job.share_of_gap >= 0.0005 else "",
        ]

    notes = overflow_note(len(shown), len(result.jobs) + result.jobs_left_out)
    if result.shares_by_cause:
        shares = (f"{share:.1%} goes to {cause}" for cause, share in result.shares_by_cause.items())
        notes.append(f"Of the gap, {' and '.join(shares)}, and not to a job.")
    notes += [*_baseline_note(result), *result.notes]
    columns = ("job", "self", *(["paused"] if pauses else []), "typical", "extra", "of the gap")
    return Table("Jobs against the baseline", columns, list(map(row, shown)), notes)


def _device_table(result: Explanation, top: int) -> Table:
    rows: list[list[Cell]] = [
        [
            name_cell(row.name),
            time_cell(row.device_ns),
            "unknown" if row.typical_ns is None else time_cell(row.typical_ns),
            "" if row.extra_ns is None else time_cell(row.extra_ns, True),
        ]
        for row in result.device_by_operator[:top]
    ]
    columns = ("launched by", "device time", "typical", "extra")
    notes = overflow_note(len(rows), len(result.device_by_operator))
    return Table(DEVICE_TITLE, columns, rows, notes)


def runs_table(title: str, runs: Sequence[RunInfo], top: int, only_notable: bool) -> list[Table]:
    """List runs to pick from, or with `only_notable` the first few that were slow or failed."""
    if only_notable:
        runs, top = [run for run in runs if run.cause or run.error], min(top, _MAX_NOTABLE_RUNS)
    rows: list[list[Cell]] = [
        [IdCell(run.span_id), run.model, time_cell(run.duration_ns), run.cause, run.error]
        for run in runs[:top]
    ]
    notes = [*overflow_note(len(rows), len(runs)), "Pick one with --span-id."]
    return [Table(title, ("span", "model", "took", "cause", "error"), rows, notes)] if rows else []


def run_section(result: Explanation, top: int) -> Section:
    lines = [*verdict_lines(result.run), f"Picked: {result.picked}"]
    if result.run_rule:
        lines.append(f"Rule for runs: {result.run_rule}")
    blocks = [Table("Verdict", (), (), lines), jobs_table(result, top)]
    if result.device_by_operator:
        blocks.append(_device_table(result, top))
    # A generation has hundreds of steps, whose sum its parts have given.
    has_steps = result.request is not None and result.request.first_token_ns is not None
    blocks += runs_table("Other runs in this trace", result.other_runs, top, has_steps)
    return Section(result.run.model, headline(result.run), blocks)
