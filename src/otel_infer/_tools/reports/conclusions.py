"""Says in a few sentences and rows what each model's report comes to."""

import re
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Final, NamedTuple

from otel_infer._tools.analysis.results import CauseGroup, LayerRow, ModelReport, Row, RunInfo
from otel_infer._tools.analysis.run_log import FIRST_RUN, UNACCOUNTED
from otel_infer._tools.reports import tables
from otel_infer._tools.reports.blocks import (
    Cell,
    Table,
    count_cell,
    name_cell,
    overflow_note,
    share_cell,
    time_cell,
)
from otel_infer._tools.reports.sizes import group_by_size
from otel_infer._tools.reports.verdicts import DEVICE_TITLE, sentence
from otel_infer._util.text import counted, duration

_LAYER_NUMBER: Final = re.compile(r"(?<=[./])\d+(?=[./])")
_MAX_NAMED: Final = 3  # in a sentence
_MIN_NAMED_SHARE: Final = 0.03
_MAX_LIKE_RATIO: Final = 2
_MIN_RUNS_IN_RANGE: Final = 3  # Of fewer, one slow run would make the mean.


class Consumer(NamedTuple):
    """Whatever takes time: an operator type, a job, or the like jobs of several layers."""

    name: str
    operation_type: str
    self_ns: float  # in a run
    share: float
    median_ns: float  # of one execution
    jobs: int = 1

    @property
    def label(self) -> str:
        return name_cell(self.name if self.jobs == 1 else f"{self.name} ×{self.jobs}")

    @property
    def in_words(self) -> str:
        return "work outside jobs" if self.name == UNACCOUNTED else self.label


def _consumers(model: ModelReport, rows: Sequence[Row]) -> list[Consumer]:
    runs = model.unaccounted.count if model.unaccounted else 1
    return [Consumer(r.name, r.operation_type, r.self_ns / runs, r.share, r.p50_ns) for r in rows]


def _layers(rows: Sequence[LayerRow]) -> list[Consumer]:
    return [Consumer(r.name, r.operation_type, r.mean_ns, r.share, r.mean_ns) for r in rows]


def _ranked(consumers: Sequence[Consumer]) -> list[Consumer]:
    return sorted((c for c in consumers if c.share), key=lambda consumer: -consumer.share)


def operator_types(model: ModelReport) -> list[Consumer]:
    """Return the host's time by operator type, with the time in no job."""
    if model.totals:
        return _ranked(_layers(model.totals.operation_types))
    rows = [*tables.on_host(model.operation_types), *filter(None, [model.unaccounted])]
    return _ranked(_consumers(model, rows))


def launchers(model: ModelReport) -> list[Consumer]:
    return _ranked(_consumers(model, model.device.by_operator if model.device else []))


def job_groups(model: ModelReport) -> list[Consumer]:
    """Return the host's jobs. Those that differ only in their layer's number share a row."""
    jobs = _layers(model.totals.layers) if model.totals else []
    alike: dict[tuple[str, str], list[Consumer]] = {}
    for job in jobs or _consumers(model, tables.on_host(model.jobs)):
        # Some profiles give a job's name for its type.
        key = _LAYER_NUMBER.sub("*", job.name), _LAYER_NUMBER.sub("*", job.operation_type)
        alike.setdefault(key, []).append(job)
    groups = []
    for (pattern, operation_type), members in alike.items():
        # A layer that is usually far slower than its like must not hide among them.
        median_ns = median_low(job.median_ns for job in members)
        limit = _MAX_LIKE_RATIO * median_ns
        groups += [job for job in members if job.median_ns > limit]
        if len(usual := [job for job in members if job.median_ns <= limit]) > 1:
            self_ns, share = sum(job.self_ns for job in usual), sum(job.share for job in usual)
            usual = [Consumer(pattern, operation_type, self_ns, share, median_ns, len(usual))]
        groups += usual
    return _ranked(groups)


def _consumers_table(title: str, label: str, consumers: Sequence[Consumer], top: int) -> Table:
    shown = consumers[:top]
    typed = any(c.operation_type not in ("", c.name) for c in shown)
    rows: list[list[Cell]] = [
        [
            c.label,
            *([name_cell(c.operation_type)] if typed else []),
            time_cell(c.self_ns),
            share_cell(c.share),
        ]
        for c in shown
    ]
    columns = (label, *(["operator"] if typed else []), "a run", "share")
    notes = overflow_note(sum(c.jobs for c in shown), sum(c.jobs for c in consumers))
    return Table(title, columns, rows, notes)


def time_tables(model: ModelReport, top: int) -> list[Table]:
    """Tabulate what takes the most time on the device, if there is one, and on the host."""
    label = "layer" if model.totals else "job"
    title = tables.host_title(f"Slowest {label}s", model)
    return [
        _consumers_table(DEVICE_TITLE, "launched by", launchers(model), top),
        _consumers_table(title, label, job_groups(model), top),
    ]


def _but_first(groups: Sequence[CauseGroup]) -> list[CauseGroup]:
    return [group for group in groups if group.cause != FIRST_RUN]


def _count(groups: Sequence[CauseGroup]) -> int:
    return sum(len(group.runs) for group in groups)


def slow_groups(model: ModelReport) -> list[CauseGroup]:
    """Return the slow runs by cause, but for first runs, which every model has."""
    return _but_first(model.slow_by_cause)


def cause_heading(group: CauseGroup) -> str:
    lost = "" if group.excess_ns is None else f", {duration(group.excess_ns)} lost"
    return f"{group.cause}: {counted(len(group.runs))}{lost}"


def evidence(run: RunInfo) -> str:
    return sentence(run) + (f" It failed with {run.error}." if run.error else "")


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def _largest(consumers: Sequence[Consumer]) -> str:
    named = [consumers[0], *(c for c in consumers[1:_MAX_NAMED] if c.share >= _MIN_NAMED_SHARE)]
    return _listed([f"{c.in_words} ({c.share:.0%})" for c in named])


def heaviest(model: ModelReport) -> Consumer | None:
    """Return what takes the most time on the device, if there is one, or else on the host."""
    return next(iter(launchers(model) or operator_types(model) or job_groups(model)), None)


def _generation_row(model: ModelReport, name: str) -> Row | None:
    return model.generations.latency(name) if model.generations else None


def time_sentences(model: ModelReport) -> Iterator[str]:
    if model.device and (on_device := launchers(model)):
        yield (
            f"The device is busy for {model.device.share:.0%} of the time, with the work of "
            f"{_largest(on_device)}."
        )
    if consumers := operator_types(model) or job_groups(model):
        whose = "host's " if model.device else "layers' " if model.totals else ""
        detailed = model.unaccounted.count if model.unaccounted else 0
        is_sample = model.runs and detailed < model.runs.count
        opening = f"In the {counted(detailed)} with jobs, the" if is_sample else "The"
        yield f"{opening} {whose}time goes to {_largest(consumers)}."
    if sum(job.share for job in tables.on_host(model.jobs)) > tables.MAX_SUM_OF_SHARES:
        yield tables.SHARES_OVERLAP


def generation_sentences(model: ModelReport) -> Iterator[str]:
    if first := _generation_row(model, "first token"):
        later = _generation_row(model, "later token")
        rest = f", and each later one {duration(later.p50_ns)}" if later else ""
        yield f"At the median, the first token takes {duration(first.p50_ns)}{rest}."


def _lost_to(groups: Sequence[CauseGroup]) -> str:
    causes = [
        group.cause if group.excess_ns is None else f"{group.cause} ({duration(group.excess_ns)})"
        for group in groups[:_MAX_NAMED]
    ]
    verb, most = "was" if _count(groups) == 1 else "were", "most " * (len(groups) > len(causes))
    return f"{verb} judged slow, and lost {most}time to {_listed(causes)}."


def _slow_sentences(model: ModelReport) -> Iterator[str]:
    if calls := _but_first(model.slow_calls):
        yield f"{counted(_count(calls), 'whole call')} {_lost_to(calls)}"
    if groups := slow_groups(model):
        runs = (model.runs.count if model.runs else 0) + sum(model.failures.values())
        yield f"{_count(groups)} of {counted(runs)} {_lost_to(groups)}"


def _size_sentences(model: ModelReport) -> Iterator[str]:
    sizes = group_by_size(model.every_shape)
    if sizes and len(ranges := [r for r in sizes.ranges if r.runs >= _MIN_RUNS_IN_RANGE]) > 1:
        first, *_, last = ranges
        yield (
            f"A run of {sizes.axis.label} averages {duration(first.mean_ns)} where "
            f"{sizes.axis.formula} is {first.label}, and {duration(last.mean_ns)} where it is "
            f"{last.label}."
        )


def sentences(model: ModelReport) -> list[str]:
    """Say how soon tokens come, where the time goes, what slowed runs, and how size matters."""
    parts = generation_sentences, time_sentences, _slow_sentences, _size_sentences
    return [text for part in parts for text in part(model)]


def by_urgency(models: Sequence[ModelReport]) -> list[ModelReport]:
    """Put first the models with a finding that holds, then those with slow or failed runs."""

    def calmness(model: ModelReport) -> tuple[bool, bool]:
        holds = any(not finding.has_ended for finding in model.findings)
        return not holds, not (model.failures or slow_groups(model) or _but_first(model.slow_calls))

    return sorted(models, key=calmness)


def overview_table(models: Sequence[ModelReport], top: int | None) -> Table:
    """Tabulate the models, one a row. A column that none of them fills is left out."""
    shown = models[:top]

    def counts(numbers: Iterator[int]) -> list[Cell]:
        return [count_cell(number) if number else "" for number in numbers]

    def generations(name: str) -> list[Row | None]:
        return [_generation_row(model, name) for model in shown]

    columns: dict[str, Sequence[Cell]] = {
        "runs": counts(model.runs.count if model.runs else 0 for model in shown),
        "total": [time_cell(model.runs.total_ns) if model.runs else "" for model in shown],
        "p50": [time_cell(model.runs.p50_ns) if model.runs else "" for model in shown],
        "p99": [time_cell(model.runs.p99_ns) if model.runs else "" for model in shown],
        "generations": counts(row.count if row else 0 for row in generations("generation")),
        "first token p50": [time_cell(r.p50_ns) if r else "" for r in generations("first token")],
        "slow": counts(_count(slow_groups(model)) for model in shown),
        "slow calls": counts(_count(_but_first(model.slow_calls)) for model in shown),
        "failed": counts(sum(model.failures.values()) for model in shown),
        "most time in": [_largest([one]) if one else "" for one in map(heaviest, shown)],
        "findings": [
            ", ".join(row.kind + " (ended)" * row.has_ended for row in model.findings)
            for model in shown
        ],
    }
    filled = {column: cells for column, cells in columns.items() if any(cells)}
    rows = list(zip((model.name for model in shown), *filled.values(), strict=True))
    return Table("Overview", ["model", *filled], rows, overflow_note(len(shown), len(models)))
