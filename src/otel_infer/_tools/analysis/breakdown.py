"""Where a model's time went."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from statistics import quantiles
from typing import Final

from otel_infer._model.records import NO_PARENT
from otel_infer._tools.analysis import slow_runs
from otel_infer._tools.analysis.baseline import Baselines
from otel_infer._tools.analysis.device import ON_DEVICE, JobKey, Launched
from otel_infer._tools.analysis.explanation import explain_run
from otel_infer._tools.analysis.report import (
    DeviceTime,
    EventRow,
    Frame,
    LayerRow,
    ModelReport,
    Report,
    Row,
    Timeline,
    Totals,
)
from otel_infer._tools.analysis.runs import UNACCOUNTED, RunLog
from otel_infer._tools.analysis.samples import Columns, ModelSamples, Samples
from otel_infer._tools.importers.totals import LayerTotals
from otel_infer._util.text import encodable

_MOST_OF_A_MODEL: Final = 2000
_MOST_OF_A_REPORT: Final = 6000
_FEWEST_OF_A_MODEL: Final = 50
_MOST_ORDINARY: Final = 600
_JOBS_A_RUN: Final = 8
_MOST_SHAPES: Final = 100
_DEEPEST_FRAME: Final = 40


def totals_report(name: str, found: LayerTotals) -> ModelReport:
    whole = sum(layer.mean_ns for layer in found.layers)
    layers = [
        LayerRow(
            layer.name,
            1,
            layer.mean_ns,
            layer.mean_ns / whole,
            layer.operation_type,
            layer.implementation,
            layer.total_ns,
            layer.median_ns,
        )
        for layer in found.layers
    ]
    by_type: dict[str, list[float]] = {}
    for layer in found.layers:
        if layer.operation_type:
            by_type.setdefault(layer.operation_type, []).append(layer.mean_ns)
    types = [LayerRow(kind, len(ns), sum(ns), sum(ns) / whole) for kind, ns in by_type.items()]
    for rows in (layers, types):
        rows.sort(key=lambda row: (-row.mean_ns, row.name))
    notes = [
        f"{found.tool} writes only totals for each layer, so there are no runs, percentiles or "
        "timeline. The layers' sum is not the latency of an inference."
    ]
    if found.requests > 1:
        notes.append(f"Times are the mean of the counters of {found.requests} requests.")
    return ModelReport(
        name=name,
        runs=None,
        loads=None,
        unaccounted=None,
        failures={},
        backends=[],
        operation_types=[],
        jobs=[],
        events=[],
        slow_runs=None,
        run_durations_ns=[],
        flame=Frame(name),
        totals=Totals(found.tool, found.iterations, whole, layers, types, notes),
    )


def make_timeline(baselines: Baselines, outliers: Sequence[int], models: int) -> Timeline:
    log = baselines.log
    room = max(_FEWEST_OF_A_MODEL, min(_MOST_OF_A_MODEL, _MOST_OF_A_REPORT // models))
    by_cause: dict[str, list[int]] = {}
    for run in sorted({*log.slow, *log.errors}, key=lambda run: (-log.durations[run], run)):
        by_cause.setdefault(log.cause(run), []).append(run)
    failed = by_cause.pop("", [])
    # The causes take turns, so that a common one cannot hide a rare one.
    judged = (run for turn in zip_longest(*by_cause.values()) for run in turn if run is not None)
    notable = list(chain(judged, outliers, failed))
    shown, standing_out = notable[:room], set(outliers)

    taken = set(notable)
    ordinary = [run for run in range(len(log)) if run not in taken]
    places = min(room - len(shown), _MOST_ORDINARY, len(ordinary))
    for place in range(places):
        stretch = ordinary[place * len(ordinary) // places : (place + 1) * len(ordinary) // places]
        shown.append(next(filter(log.jobs.__contains__, stretch), stretch[0]))

    shown.sort(key=lambda run: (log.starts[run], run))
    return Timeline(
        runs=[explain_run(baselines, run, _JOBS_A_RUN) for run in shown],
        outliers=[place for place, run in enumerate(shown) if run in standing_out],
        ordinary_left_out=len(ordinary) - places,
        others_left_out=max(0, len(notable) - room),
    )


def _percentiles(times: Sequence[int]) -> tuple[float, float, float]:
    """The 50th, 95th and 99th."""
    if len(times) < 2:
        return (float(sum(times)),) * 3
    cuts = quantiles(times, n=100, method="inclusive")
    return cuts[49], cuts[94], cuts[98]


def _row(
    key: JobKey, durations: Iterable[int], self_ns: int | None, whole: int, failures: int = 0
) -> Row:
    times = list(durations)
    count, total = len(times), sum(times)
    self_ns = total if self_ns is None else self_ns
    p50, p95, p99 = _percentiles(times)
    mean, share = total / (count or 1), self_ns / (whole or 1)
    return Row(key.name, count, total, self_ns, mean, p50, p95, p99, share, failures, *key[1:])


def _named(name: str, on_device: bool = False) -> JobKey:
    return JobKey(name, "", "", on_device)


def _ranked(rows: Iterable[Row], busy_ns: Mapping[JobKey, int], whole: int) -> list[Row]:
    """Gives a device's rows the shares in which what overlaps counts once."""

    def shared(row: Row) -> Row:
        if not row.on_device:
            return row
        busy = busy_ns.get(JobKey(row.name, row.operation_type, row.backend, True), 0)
        return replace(row, share=min(busy, row.self_ns) / (whole or 1))

    return sorted(
        map(shared, rows), key=lambda r: (-r.share, -r.self_ns, r.name, r.operation_type, r.backend)
    )


def _device_time(model: ModelSamples, whole: int) -> DeviceTime:
    def launcher(one: Launched) -> JobKey:
        return JobKey(one.launcher.name, one.launcher.operation_type, one.job.backend, True)

    work = model.device
    rows = (_row(key, times, None, whole) for key, times in work.durations(launcher).items())
    (busy_ns,) = work.busy_ns(lambda one: _named("")).values()
    return DeviceTime(busy_ns, busy_ns / (whole or 1), _ranked(rows, work.busy_ns(launcher), whole))


def _by_input_shape(log: RunLog, whole: int) -> list[Row]:
    """The commonest first. The rarest share one row, since a service can see endless shapes."""
    durations: dict[str, list[int]] = {}
    for run, kind in enumerate(log.kinds):
        if run not in log.errors:
            durations.setdefault(kind.input_shapes, []).append(log.durations[run])
    if not any(durations):
        return []
    shapes = sorted(durations.items(), key=lambda item: (-len(item[1]), -sum(item[1])))
    if len(rest := shapes[_MOST_SHAPES:]) > 1:
        pooled = [time for _, times in rest for time in times]
        shapes[_MOST_SHAPES:] = [(f"({len(rest)} other shapes)", pooled)]
    return [_row(_named(shape or "(unknown)"), times, None, whole) for shape, times in shapes]


def _child(frame: Frame, name: str, on_device: bool) -> Frame:
    key = name
    while (found := frame.children.get(key)) and found.on_device != on_device:
        key += ON_DEVICE if on_device else " (host)"
    return found or frame.children.setdefault(key, Frame(name, on_device=on_device))


def _flame(name: str, model: ModelSamples, whole: int) -> Frame:
    root, keys = Frame(name, whole), model.keys
    for (numbers, parents), rows in model.layouts.items():
        placed: dict[int, tuple[Frame, int]] = {NO_PARENT: (root, 0)}
        for position, (number, parent) in enumerate(zip(numbers, parents, strict=True)):
            frame, depth = placed[parent]
            total = sum(rows.durations[position :: len(numbers)])
            job, _, _, on_device = keys[number]
            # ONNX Runtime's nodes do not nest, but their names are paths.
            steps = job.strip("/").split("/") if job.startswith("/") and not on_device else [job]
            for step in steps[: max(0, _DEEPEST_FRAME - depth)]:
                frame = _child(frame, step, on_device)
                frame.total_ns += total
            placed[position] = frame, depth + len(steps)
    return root


def _model_report(name: str, model: ModelSamples, models: int, charted: bool) -> ModelReport:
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
        return _ranked(made, model.device.busy_ns(lambda one: group_of(one.job)), whole)

    def row(label: str, times: Sequence[int], of: int, failures: int = 0) -> Row | None:
        return _row(_named(label), times, None, of, failures) if times else None

    baselines = Baselines(model.log)
    outliers = baselines.outliers()
    slow = slow_runs.why_slow(baselines, outliers)
    return ModelReport(
        name=name,
        slow_by_cause=slow_runs.by_cause(model.log),
        notes=list(slow_runs.notes_on(model.log, slow)),
        input_shapes=_by_input_shape(model.log, sum(model.durations)),
        runs=row(name, model.durations, sum(model.durations), model.failures.total()),
        loads=row(name, model.loads, sum(model.loads)),
        unaccounted=row(UNACCOUNTED, list(model.unaccounted.values()), whole),
        failures=dict(model.failures.most_common()),
        backends=rows(lambda key: _named(key.backend, key.on_device)),
        operation_types=rows(lambda key: _named(key.operation_type, key.on_device)),
        jobs=rows(lambda key: key),
        events=[
            EventRow(
                event, int(own.get("count", 0)), int(own.get("duration_ns", 0)), own.get("value")
            )
            for event, own in sorted(model.events.items())
        ],
        slow_runs=slow,
        run_durations_ns=model.durations.tolist(),
        flame=_flame(name, model, whole),
        timeline=make_timeline(baselines, outliers, models) if charted else None,
        run_rules=dict(Counter(filter(None, model.log.rules)).most_common()),
        device=_device_time(model, whole) if model.device else None,
        memory=model.memory.report(),
    )


def make_report(samples: Samples, charted: bool = True) -> Report:
    """Only HTML shows the chart, which takes time to prepare."""
    models = sorted(samples.models.items(), key=lambda item: (-sum(item[1].durations), item[0]))
    reports = [_model_report(name, model, len(models), charted) for name, model in models]
    # Totals cannot be pooled, and benchmark_app gives all its reports the same name.
    named = Counter([*samples.models, *(totals.model for totals in samples.totals.values())])
    for path, totals in samples.totals.items():
        name = totals.model if named[totals.model] == 1 else f"{totals.model} ({path})"
        reports.append(totals_report(encodable(name), totals))
    return Report(reports, samples.warnings)
