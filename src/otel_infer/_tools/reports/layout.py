"""Chooses what a report's text holds, and in which order: half a screen, a screen, or all."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final

from otel_infer._tools.analysis.results import ModelReport, Report
from otel_infer._tools.reports import conclusions, tables, verdicts
from otel_infer._tools.reports.blocks import Block, Listing, Prose, Section, Table
from otel_infer._tools.reports.generations import call_tables
from otel_infer._tools.reports.sizes import MAX_RANGES
from otel_infer._util.text import counted

_BRIEF_ROWS: Final = 5
_MAX_CAUSES: Final = 4
_MAX_BLAMED: Final = 3
_MAX_RUNS_PER_CAUSE: Final = 3
_MAX_MODELS_ON_A_SCREEN: Final = 3
_TO_SEE_ALL: Final = "For every table, add --full. For charts, add --format html -o report.html."


def _paragraph(title: str, sentences: Sequence[str]) -> Table:
    return Table(title, (), (), list(map(Prose, sentences)))


def _in_short(model: ModelReport) -> Table:
    return _paragraph("In short", conclusions.sentences(model))


def _findings(model: ModelReport) -> list[Listing]:
    alone = replace(model, slow_by_cause=[], notes=[])
    return [
        replace(listing, lists=[(kind, [Prose(" ".join(lines))]) for kind, lines in listing.lists])
        for listing in verdicts.listings(alone, 0)
    ]


def _slowest_of_each_cause(model: ModelReport) -> Listing:
    groups, lists = model.slow_by_cause, []
    for group in groups[:_MAX_CAUSES]:
        run, heading = group.runs[0], conclusions.cause_heading(group)
        if run.trace_id:
            heading += f"; {'the slowest is in ' * (len(group.runs) > 1)}trace {run.trace_id}"
        lists.append((heading, [Prose(conclusions.evidence(run))]))
    rest = ", ".join(f"{group.cause} ({len(group.runs)})" for group in groups[_MAX_CAUSES:])
    notes = [f"Other causes: {rest}"] if rest else []
    return Listing("Slow runs, by cause", lists, notes)


def _why_slow(model: ModelReport) -> Iterator[Block]:
    """Yield the verdicts or else the jobs that are blamed, and then the caveats."""
    if model.slow_by_cause:
        yield _slowest_of_each_cause(model)
    elif (slow := model.slow_runs) and not slow.is_noise:
        table = tables.slow_runs_table(slow, _MAX_BLAMED)
        yield replace(table, notes=list(map(Prose, table.notes)))
    yield _paragraph("Notes", model.totals.notes if model.totals else model.notes)


def _section(model: ModelReport, *blocks: Block) -> Section:
    filled = [b for b in blocks if not isinstance(b, Table) or b.rows or b.notes]
    return Section(model.name, tables.summary(model), filled)


def _brief(model: ModelReport, top: int) -> Section:
    jobs = conclusions.time_tables(model, min(top, _BRIEF_ROWS))
    return _section(model, *_findings(model), _in_short(model), *jobs)


def _screen(model: ModelReport, top: int) -> Section:
    # Slow runs and sizes have blocks of their own here, and need no sentence.
    sentences = [*conclusions.generation_sentences(model), *conclusions.time_sentences(model)]
    in_short = _paragraph("In short", sentences)
    latency = call_tables(model, min(top, MAX_RANGES))
    if not model.generations:  # Its steps say more than their shapes.
        latency.append(tables.latency_table(model, min(top, MAX_RANGES)))
    is_crowded = model.device or model.generations
    jobs = conclusions.time_tables(model, min(top, _BRIEF_ROWS) if is_crowded else top)
    return _section(model, *_findings(model), in_short, *_why_slow(model), *latency, *jobs)


def _full(model: ModelReport, top: int) -> Section:
    listings = verdicts.listings(replace(model, findings=[]), min(top, _MAX_RUNS_PER_CAUSE))
    rest = tables.report_tables(model, top)
    return _section(model, *_findings(model), _in_short(model), *listings, *rest)


def _overview(models: Sequence[ModelReport], top: int | None) -> Section:
    return Section(counted(len(models), "model"), "", [conclusions.overview_table(models, top)])


def report_sections(report: Report, top: int, brief: bool, full: bool) -> Iterator[Section]:
    """Lay a report out. Several models get an overview, and share the screen unless `full`."""
    models = report.models
    if len(models) > 1:
        models = conclusions.by_urgency(models)
        yield _overview(models, None if full else top)
    if full:
        yield from (_full(model, top) for model in report.models)
        return
    if len(models) > 1:
        for model in models[: min(top, _MAX_MODELS_ON_A_SCREEN)]:
            yield _section(model, *_findings(model), _in_short(model))
    else:
        yield from ((_brief if brief else _screen)(model, top) for model in models)
    if not brief:
        yield Section("", _TO_SEE_ALL, [])
