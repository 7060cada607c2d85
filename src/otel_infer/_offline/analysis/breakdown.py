"""Where a model's time went, and why its slow runs were slow."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress
from statistics import fmean
from typing import Final

from otel_infer._model.records import NO_PARENT
from otel_infer._offline.analysis.report import (
    Cause,
    EventRow,
    Frame,
    ModelReport,
    Report,
    Row,
    SlowRuns,
)
from otel_infer._offline.analysis.samples import Columns, JobKey, ModelSamples, Samples

UNACCOUNTED: Final = "(in no job)"
_FEWEST_RUNS: Final = 3
_DEEPEST_FRAME: Final = 40


def percentile(ordered: Sequence[float], share: float) -> float:
    """Interpolates between the two nearest samples."""
    position = (len(ordered) - 1) * share
    below = int(position)
    above = min(below + 1, len(ordered) - 1)
    return ordered[below] + (ordered[above] - ordered[below]) * (position - below)


def _row(
    key: JobKey, durations: Iterable[int], self_ns: int | None, whole: int, failures: int = 0
) -> Row:
    ordered = sorted(durations)
    count, total = len(ordered), sum(ordered)
    self_ns = total if self_ns is None else self_ns
    p50, p95, p99 = (percentile(ordered or [0], share) for share in (0.5, 0.95, 0.99))
    mean, share = total / (count or 1), self_ns / (whole or 1)
    return Row(key.name, count, total, self_ns, mean, p50, p95, p99, share, failures, *key[1:])


def _named(name: str) -> JobKey:
    return JobKey(name, "", "")


def _slow_runs(model: ModelSamples, by_job: dict[JobKey, Columns]) -> SlowRuns | None:
    ordered = sorted(model.unaccounted, key=model.durations.__getitem__)
    if len(ordered) < _FEWEST_RUNS:
        return None
    slow = set(ordered[-math.ceil(len(ordered) / 20) :])
    edge = min(len(ordered) * 2 // 5, (len(ordered) - 1) // 2)
    middle = set(ordered[edge : len(ordered) - edge])
    slow_ns, median_ns = (fmean(model.durations[run] for run in runs) for runs in (slow, middle))

    def cause(name: str, times: Iterable[int], runs: Iterable[int]) -> Cause:
        in_slow, in_middle = (
            sum(compress(times, map(chosen.__contains__, runs))) / len(chosen)
            for chosen in (slow, middle)
        )
        return Cause(name, in_slow, in_middle, (in_slow - in_middle) / ((slow_ns - median_ns) or 1))

    causes = [cause(key.name, own.self_times, own.runs) for key, own in by_job.items()]
    causes.append(cause(UNACCOUNTED, model.unaccounted.values(), model.unaccounted.keys()))
    causes.sort(key=lambda one: (-one.share_of_gap, one.name))
    slowest = (model.trace_ids[run] for run in reversed(ordered[-min(len(slow), 5) :]))
    return SlowRuns(len(slow), slow_ns, median_ns, causes, [f"{id:032x}" for id in slowest if id])


def _flame(name: str, model: ModelSamples, whole: int) -> Frame:
    root, keys = Frame(name, whole), model.keys
    for (numbers, parents), rows in model.shapes.items():
        placed: dict[int, tuple[Frame, int]] = {NO_PARENT: (root, 0)}
        for position, (number, parent) in enumerate(zip(numbers, parents, strict=True)):
            frame, depth = placed[parent]
            total, job = sum(rows.durations[position :: len(numbers)]), keys[number].name
            # ONNX Runtime's nodes do not nest, but their names are paths.
            steps = job.strip("/").split("/") if job.startswith("/") else [job]
            for step in steps[: max(0, _DEEPEST_FRAME - depth)]:
                frame = frame.children.get(step) or frame.children.setdefault(step, Frame(step))
                frame.total_ns += total
            placed[position] = frame, depth + len(steps)
    return root


def _model_report(name: str, model: ModelSamples) -> ModelReport:
    by_job = {key: Columns() for key in model.job_failures} | model.by_job()
    whole = sum(model.durations[run] for run in model.unaccounted)

    def rows(group_of: Callable[[JobKey], JobKey]) -> list[Row]:
        groups: dict[JobKey, list[JobKey]] = {}
        for key in by_job:
            groups.setdefault(group_of(key), []).append(key)
        made = [
            _row(
                group,
                chain.from_iterable(by_job[key].durations for key in keys),
                sum(sum(by_job[key].self_times) for key in keys),
                whole,
                sum(model.job_failures[key] for key in keys),
            )
            for group, keys in groups.items()
        ]
        return sorted(
            made, key=lambda row: (-row.self_ns, row.name, row.operation_type, row.backend)
        )

    def row(label: str, times: Sequence[int], of: int, failures: int = 0) -> Row | None:
        return _row(_named(label), times, None, of, failures) if times else None

    return ModelReport(
        name=name,
        runs=row(name, model.durations, sum(model.durations), model.failures.total()),
        loads=row(name, model.loads, sum(model.loads)),
        unaccounted=row(UNACCOUNTED, list(model.unaccounted.values()), whole),
        failures=dict(model.failures.most_common()),
        backends=rows(lambda key: _named(key.backend)),
        operation_types=rows(lambda key: _named(key.operation_type)),
        jobs=rows(lambda key: key),
        events=[
            EventRow(
                event, int(own.get("count", 0)), int(own.get("duration_ns", 0)), own.get("value")
            )
            for event, own in sorted(model.events.items())
        ],
        slow_runs=_slow_runs(model, by_job),
        run_durations_ns=model.durations.tolist(),
        flame=_flame(name, model, whole),
    )


def make_report(samples: Samples) -> Report:
    models = sorted(samples.models.items(), key=lambda item: (-sum(item[1].durations), item[0]))
    return Report([_model_report(name, model) for name, model in models], samples.warnings)
