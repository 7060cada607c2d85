"""Makes a report: where each model's time went, by job, operator type, backend and shape."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain, zip_longest
from statistics import quantiles
from typing import Final

from otel_infer._model.records import NO_PARENT
from otel_infer._tools.analysis import generations, slow_runs
from otel_infer._tools.analysis.baseline import BaselineFinder
from otel_infer._tools.analysis.device import ON_DEVICE, DeviceJobKey, JobKey
from otel_infer._tools.analysis.explanation import explain_run
from otel_infer._tools.analysis.results import (
    DeviceTime,
    EventRow,
    Frame,
    Generations,
    LayerRow,
    ModelReport,
    Report,
    Row,
    ShapeTime,
    Timeline,
    Totals,
)
from otel_infer._tools.analysis.run_log import UNACCOUNTED, RunLog
from otel_infer._tools.analysis.samples import Columns, ModelSamples, Samples
from otel_infer._tools.analysis.span_log import LoggedSpan
from otel_infer._tools.importers.totals import LayerTotals
from otel_infer._util.text import encodable

_MAX_CHARTED_PER_MODEL: Final = 2000
_MAX_CHARTED: Final = 6000
_MIN_CHARTED_PER_MODEL: Final = 50
_MAX_ORDINARY_CHARTED: Final = 600
_MAX_JOBS_PER_CHARTED_RUN: Final = 8
_MAX_SHAPES: Final = 100
_MAX_FLAME_DEPTH: Final = 40


def _totals_report(name: str, totals: LayerTotals) -> ModelReport:
    whole = sum(layer.mean_ns for layer in totals.layers)
    layers = [LayerRow(count=1, share=r.mean_ns / whole, **asdict(r)) for r in totals.layers]
    by_type: dict[str, list[float]] = {}
    for layer in totals.layers:
        if layer.operation_type:
            by_type.setdefault(layer.operation_type, []).append(layer.mean_ns)
    types = [LayerRow(op, len(ns), sum(ns), sum(ns) / whole) for op, ns in by_type.items()]
    for rows in (layers, types):
        rows.sort(key=lambda row: (-row.mean_ns, row.name))
    notes = [
        f"{totals.tool} writes only totals for each layer, so there are no runs, percentiles or "
        "timeline. The layers' sum is not the latency of an inference."
    ]
    if totals.requests > 1:
        notes.append(f"Times are the mean of the counters of {totals.requests} requests.")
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
        totals=Totals(totals.tool, totals.iterations, whole, layers, types, notes),
    )


def _timeline(baselines: BaselineFinder, outliers: Sequence[int], models: int) -> Timeline:
    """Pick the runs to chart: slow and failed ones first, then an even sample of the rest."""
    log = baselines.log
    quota = max(_MIN_CHARTED_PER_MODEL, min(_MAX_CHARTED_PER_MODEL, _MAX_CHARTED // models))
    by_cause: dict[str, list[int]] = {}
    for run in sorted({*log.slow, *log.errors}, key=lambda run: (-log.durations[run], run)):
        by_cause.setdefault(log.cause(run), []).append(run)
    failed = by_cause.pop("", [])
    # The causes take turns, so that a common one cannot hide a rare one.
    judged = (run for turn in zip_longest(*by_cause.values()) for run in turn if run is not None)
    notable = list(chain(judged, outliers, failed))
    shown, outlier_set = notable[:quota], set(outliers)

    notable_set = set(notable)
    ordinary = [run for run in range(len(log)) if run not in notable_set]
    count = len(ordinary)
    samples = min(quota - len(shown), _MAX_ORDINARY_CHARTED, count)
    for index in range(samples):
        stretch = ordinary[index * count // samples : (index + 1) * count // samples]
        shown.append(next(filter(log.jobs.__contains__, stretch), stretch[0]))

    shown.sort(key=lambda run: (log.starts[run], run))
    return Timeline(
        runs=[explain_run(baselines, run, _MAX_JOBS_PER_CHARTED_RUN) for run in shown],
        outliers=[index for index, run in enumerate(shown) if run in outlier_set],
        ordinary_left_out=count - samples,
        others_left_out=max(0, len(notable) - quota),
    )


def _percentiles(times: Sequence[int]) -> tuple[float, float, float]:
    """Return the 50th, 95th and 99th percentiles."""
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


def _group_key(name: str, on_device: bool = False) -> JobKey:
    return JobKey(name, "", "", on_device)


def _ranked(rows: Iterable[Row], busy_ns: Mapping[JobKey, int], whole: int) -> list[Row]:
    """Sort rows by share. In a device's rows, time that overlaps then counts once."""

    def with_share(row: Row) -> Row:
        if not row.on_device:
            return row
        busy = busy_ns.get(JobKey(row.name, row.operation_type, row.backend, True), 0)
        return replace(row, share=min(busy, row.self_ns) / (whole or 1))

    rows = map(with_share, rows)
    return sorted(rows, key=lambda r: (-r.share, -r.self_ns, r.name, r.operation_type, r.backend))


def _device_time(model: ModelSamples, whole: int) -> DeviceTime:
    def launcher(key: DeviceJobKey) -> JobKey:
        return JobKey(key.launcher.name, key.launcher.operation_type, key.job.backend, True)

    work = model.device
    rows = (_row(key, times, None, whole) for key, times in work.durations(launcher).items())
    (busy_ns,) = work.busy_ns(lambda _: _group_key("")).values()
    return DeviceTime(busy_ns, busy_ns / (whole or 1), _ranked(rows, work.busy_ns(launcher), whole))


def _durations_by_shape(log: RunLog) -> dict[str, list[int]]:
    durations: dict[str, list[int]] = {}
    for run, group in enumerate(log.peer_groups):
        if run not in log.errors:
            step = f"{group.step}: " if group.step and group.input_shapes else ""
            durations.setdefault(step + group.input_shapes, []).append(log.durations[run])
    return durations if any(durations) else {}


def _by_input_shape(durations: Mapping[str, list[int]], whole: int) -> list[Row]:
    """Make a row for each shape, commonest first. They can be endless, so the rarest share one."""
    shapes = sorted(durations.items(), key=lambda item: (-len(item[1]), -sum(item[1])))
    if len(rest := shapes[_MAX_SHAPES:]) > 1:
        pooled = [time for _, times in rest for time in times]
        shapes[_MAX_SHAPES:] = [(f"({len(rest)} other shapes)", pooled)]
    return [_row(_group_key(shape or "(unknown)"), times, None, whole) for shape, times in shapes]


def _child(frame: Frame, name: str, on_device: bool) -> Frame:
    """Get or add a child frame. A host job and a device job of one name get a frame each."""
    key = name
    while (child := frame.children.get(key)) and child.on_device != on_device:
        key += ON_DEVICE if on_device else " (host)"
    return child or frame.children.setdefault(key, Frame(name, on_device=on_device))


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
            for step in steps[: max(0, _MAX_FLAME_DEPTH - depth)]:
                frame = _child(frame, step, on_device)
                frame.total_ns += total
            placed[position] = frame, depth + len(steps)
    return root


def _generations(
    log: RunLog, by_job: Mapping[JobKey, Columns], calls: Sequence[LoggedSpan]
) -> Generations | None:
    def rows(times: Mapping[str, list[int]], whole: int) -> list[Row]:
        return [_row(_group_key(name), values, None, whole) for name, values in times.items()]

    spans, steps = [span for span in calls if span.kind == "generate"], generations.step_times(log)
    if not (spans or steps):
        return None
    latencies, whole = generations.generation_times(spans), [s for s in spans if not s.error]
    return Generations(
        latencies=rows(latencies, sum(latencies.get("generation", ()))),
        steps=rows(steps, sum(map(sum, steps.values()))),
        operation_types=generations.types_by_step(log, by_job),
        input_tokens=sum(span.input_tokens or 0 for span in whole),
        output_tokens=sum(span.output_tokens or 0 for span in whole),
        failures=len(spans) - len(whole),
        steps_left_out=sum(span.children_dropped for span in whole) if steps else 0,
    )


def _notes_on_kept_runs(model: ModelSamples) -> list[str]:
    if not (kept := len(model.kept_runs)):
        return []
    return [
        f"{kept} of these {len(model.durations)} runs were exported only because they were slow,"
        " so the runs' percentiles are higher than the service's."
    ]


def _model_report(
    name: str, model: ModelSamples, calls: Sequence[LoggedSpan], models: int, charted: bool
) -> ModelReport:
    by_job = {key: Columns() for key in model.job_failures} | model.by_job()
    whole = sum(model.durations[run] for run in model.unaccounted)

    def rows(group_of: Callable[[JobKey], JobKey]) -> list[Row]:
        groups: dict[JobKey, list[JobKey]] = {}
        for key in by_job:
            groups.setdefault(group_of(key), []).append(key)
        unranked = [
            _row(
                group,
                chain.from_iterable(by_job[key].durations for key in keys),
                sum(sum(by_job[key].self_times) for key in keys),
                whole,
                sum(model.job_failures[key] for key in keys),
            )
            for group, keys in groups.items()
        ]
        return _ranked(unranked, model.device.busy_ns(lambda work: group_of(work.job)), whole)

    def row(label: str, times: Sequence[int], total: int, failures: int = 0) -> Row | None:
        return _row(_group_key(label), times, None, total, failures) if times else None

    baselines = BaselineFinder(model.log)
    outliers = baselines.outliers()
    slow = slow_runs.why_slow(baselines, outliers)
    shapes = _durations_by_shape(model.log)
    return ModelReport(
        name=name,
        findings=model.log.findings(),
        slow_by_cause=slow_runs.by_cause(model.log.slow.values()),
        notes=[*slow_runs.notes_on(model.log, slow), *_notes_on_kept_runs(model)],
        input_shapes=_by_input_shape(shapes, sum(model.durations)),
        every_shape=[ShapeTime(shape, len(times), sum(times)) for shape, times in shapes.items()],
        runs=row(name, model.durations, sum(model.durations), model.failures.total()),
        loads=row(name, model.loads, sum(model.loads)),
        unaccounted=row(UNACCOUNTED, list(model.unaccounted.values()), whole),
        failures=dict(model.failures.most_common()),
        backends=rows(lambda key: _group_key(key.backend, key.on_device)),
        operation_types=rows(lambda key: _group_key(key.operation_type, key.on_device)),
        jobs=rows(lambda key: key),
        events=[
            EventRow(event, int(t.get("count", 0)), int(t.get("duration_ns", 0)), t.get("value"))
            for event, t in sorted(model.events.items())
        ],
        slow_runs=slow,
        run_durations_ns=model.durations.tolist(),
        flame=_flame(name, model, whole),
        timeline=_timeline(baselines, outliers, models) if charted else None,
        run_rules=dict(Counter(filter(None, model.log.rules)).most_common()),
        device=_device_time(model, whole) if model.device else None,
        memory=model.memory.report(),
        generations=_generations(model.log, by_job, calls),
        slow_calls=slow_runs.by_cause(generations.own_verdicts(calls)),
    )


def _total_ns(model: ModelReport) -> int:
    """Return the time of a model's runs, or of its generations if the files lack most steps."""
    rows = model.runs, model.generations and model.generations.latency("generation")
    return max((row.total_ns for row in rows if row), default=0)


def make_report(samples: Samples, charted: bool = True) -> Report:
    """Make the report. `charted` adds the timeline, which takes time and only HTML shows."""
    calls = generations.calls_by_model(samples)
    # A serving engine's model has generations and no runs.
    every = {name: ModelSamples(name) for name in calls} | samples.models
    reports = [
        _model_report(name, model, calls.get(name, ()), len(every), charted)
        for name, model in every.items()
    ]
    reports.sort(key=lambda model: (-_total_ns(model), model.name))
    # Totals cannot be pooled, and benchmark_app gives all its reports the same name.
    uses = Counter([*every, *(totals.model for totals in samples.totals.values())])
    for path, totals in samples.totals.items():
        suffix = f" ({encodable(str(path))})" if uses[totals.model] > 1 else ""
        reports.append(_totals_report(totals.model + suffix, totals))
    return Report(reports, samples.warnings)
