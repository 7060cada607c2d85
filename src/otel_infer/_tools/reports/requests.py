"""Lays out what `explain` found: a request's parts, and then the jobs of the slow one."""

from collections.abc import Iterator
from typing import Final

from otel_infer._tools.analysis.results import Explanation, RequestTime, RunInfo
from otel_infer._tools.analysis.run_log import DECODE
from otel_infer._tools.reports import verdicts
from otel_infer._tools.reports.blocks import (
    Cell,
    Prose,
    Section,
    Table,
    name_cell,
    overflow_note,
    share_cell,
    time_cell,
)
from otel_infer._util.text import counted, duration

_MAX_BESIDE_THE_POINT: Final = 3  # rows of a table that does not hold the answer
_MIN_SHARE_OF_DECODE: Final = 0.25


def _conclusion(request: RequestTime) -> Iterator[str]:
    for part in request.parts:
        if part.name != request.slow_part:
            continue
        took = f"{part.name}, {duration(part.duration_ns)} or {part.share:.0%} of the request"
        if request.slow_part_rule == "extra":
            yield f"Slow part: {took}, against a typical {duration(part.typical_ns or 0)}."
        else:
            yield f"{'Slow' if request.slow_part_rule == 'verdict' else 'Largest'} part: {took}."
    if request.first_token_ns is not None:
        yield f"First token: after {duration(request.first_token_ns)}."
    for index, call in enumerate(request.calls[:_MAX_BESIDE_THE_POINT]):
        # Only the one that lost the most time gets its sentence, which can take several lines.
        evidence = "" if index else f" {verdicts.sentence(call)}"
        yield Prose(f"Verdict on {call.model}: {call.cause}.{evidence}")
    yield from overflow_note(_MAX_BESIDE_THE_POINT, len(request.calls))


def _parts_table(request: RequestTime, top: int) -> Table:
    # There is a part for each model, so there can be very many.
    largest = sorted(request.parts, key=lambda part: -part.duration_ns)[: max(top, 10)]
    shown = [part for part in request.parts if part in largest or part.name == request.slow_part]
    rows: list[list[Cell]] = [
        [
            part.name,
            time_cell(part.duration_ns),
            share_cell(part.share),
            *([] if part.typical_ns is None else [time_cell(part.typical_ns)]),
            part.detail,
        ]
        for part in shown
    ]
    notes = overflow_note(len(shown), len(request.parts))
    columns = ["part", "took", "share", "detail"]
    if request.typical_ns is not None:
        columns.insert(3, "typical")
        notes.append(
            f"Typical times are the medians of {request.typical_requests} ordinary requests like "
            f"it, which took {duration(request.typical_ns)}."
        )
    return Table("Where the time went", columns, rows, [*notes, *map(Prose, request.notes)])


def _jobs_table(request: RequestTime, top: int) -> Table:
    count, shown = request.runs_with_jobs, request.jobs[:top]
    rows: list[list[Cell]] = [
        [
            name_cell(job.name, job.on_device),
            time_cell(job.self_ns),
            time_cell(job.self_ns / count),
            share_cell(job.share),
        ]
        for job in shown
    ]
    notes = overflow_note(len(shown), len(request.jobs))
    if not count:
        notes.append(f"The files hold no jobs of the part {request.jobs_part!r}.")
    else:  # A title is not escaped, so the part's name, which may hold a model's, goes here.
        runs = ("" if count == request.runs else f"{count} of ") + counted(request.runs)
        notes.append(f"These are the jobs of {runs} in the part {request.jobs_part!r}.")
    return Table("Jobs", ("job", "self", "in a run", "share"), rows, notes)


def _run_is_the_answer(request: RequestTime, run: RunInfo) -> bool:
    """Tell whether one run, rather than a whole part of the request, is what to look into."""
    if request.run_was_asked_for or run.error:
        return True
    if request.jobs_part != request.slow_part:
        return bool(run.excess_ns) and request.slow_part_rule == "largest"
    part_ns = next((p.duration_ns for p in request.parts if p.name == request.jobs_part), 0)
    if request.jobs_part == DECODE and run.cause:  # One slow step among many says little.
        return (run.excess_ns or run.duration_ns) > _MIN_SHARE_OF_DECODE * part_ns
    return bool(run.cause) or 2 * run.duration_ns > part_ns


def explanation_sections(result: Explanation, top: int) -> list[Section]:
    if (request := result.request) is None:
        return [verdicts.run_section(result, top)]
    blocks = [Table("Conclusion", (), (), [*_conclusion(request), f"Picked: {request.picked}"])]
    blocks.append(_parts_table(request, top))
    run_sections = []
    if request.has_run and _run_is_the_answer(request, result.run):
        run_sections.append(verdicts.run_section(result, top))
    elif request.has_run:
        is_slow = request.jobs_part == request.slow_part
        blocks.append(_jobs_table(request, top if is_slow else min(top, _MAX_BESIDE_THE_POINT)))
        blocks += verdicts.runs_table(
            "Slow and failed runs", [result.run, *result.other_runs], top, True
        )
    summary = verdicts.headline(request.span, "request")
    return [Section(request.span.model, summary, blocks), *run_sections]
