"""Sums up a model's generations: their prefill and decode, and the time to the first token."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from otel_infer._tools.analysis.device import JobKey
from otel_infer._tools.analysis.results import RunInfo, StepShare
from otel_infer._tools.analysis.run_log import FIRST_RUN, RunLog
from otel_infer._tools.analysis.samples import Columns, Samples
from otel_infer._tools.analysis.span_log import LoggedSpan
from otel_infer._tools.importers.stages import CALLS


def calls_by_model(samples: Samples) -> dict[str, list[LoggedSpan]]:
    """Group the generations, and the calls that have verdicts, by the model to report them under.

    That is the model that a call is named after, or else the model of its last run.
    """
    of_runs = {
        key: name
        for name, model in (samples.models.items() if samples.spans else ())
        for key in zip(model.log.trace_ids, model.log.parent_ids, strict=True)
    }
    calls = [
        span
        for key, span in samples.spans.items()
        if key not in samples.warm_ups
        and (span.kind == "generate" or (span.verdict and _is_call(span)))
    ]
    models = {span.model: of_runs[span.key] for span in calls if span.key in of_runs}
    by_model: dict[str, list[LoggedSpan]] = {}
    for span in calls:
        model = span.model if span.model in samples.models else models.get(span.model, span.model)
        by_model.setdefault(model, []).append(span)
    return by_model


def _is_call(span: LoggedSpan) -> bool:
    return span.kind == "batched" or span.name.partition(" ")[0] in CALLS


def own_verdicts(calls: Sequence[LoggedSpan]) -> list[RunInfo]:
    """Return the calls' verdicts, without those that a call around them repeats."""
    causes = {span.key: span.verdict.cause for span in calls if span.verdict}
    return [
        span.verdict
        for span in calls
        if span.verdict and causes.get((span.key[0], span.parent_id)) != span.verdict.cause
        if span.verdict.cause != FIRST_RUN
    ]


def generation_times(spans: Sequence[LoggedSpan]) -> dict[str, list[int]]:
    """Return each measure's values, of the generations that succeeded."""
    times: dict[str, list[int]] = {
        name: [] for name in ("generation", "queue", "first token", "later token")
    }
    for span in spans:
        if span.kind != "generate" or span.error:
            continue
        times["generation"].append(duration_ns := span.end_ns - span.start_ns)
        if span.queue_ns is not None:
            times["queue"].append(span.queue_ns)
        if span.first_token_ns is not None and span.first_token_ns <= duration_ns:
            times["first token"].append(span.first_token_ns)
            if span.later_tokens:
                times["later token"].append(
                    (duration_ns - span.first_token_ns) // span.later_tokens
                )
    return {name: values for name, values in times.items() if values}


def _successful_steps(log: RunLog) -> Iterator[tuple[str, int]]:
    for run, group in enumerate(log.peer_groups):
        if run not in log.errors:
            yield group.step, run


def step_times(log: RunLog) -> dict[str, list[int]]:
    """Return the durations of each kind of step, in the order in which the kinds first came."""
    times: dict[str, list[int]] = {}
    for step, run in _successful_steps(log):
        if step:
            times.setdefault(step, []).append(log.durations[run])
    return times


def types_by_step(log: RunLog, by_job: Mapping[JobKey, Columns]) -> list[StepShare]:
    """Return each operator type's self time in each kind of step, the largest share first."""
    steps, wholes = [], Counter[str]()
    for step, run in _successful_steps(log):
        steps.append(step)
        wholes[step] += log.durations[run] * (run in log.jobs)
    if not any(steps):
        return []
    times = Counter[tuple[str, str, bool]]()
    for key, columns in by_job.items():
        for run, self_ns in zip(columns.runs, columns.self_times, strict=True):
            times[steps[run], key.operation_type, key.on_device] += self_ns
    rows = [
        StepShare(step, op_type, self_ns, self_ns / (wholes[step] or 1), on_device)
        for (step, op_type, on_device), self_ns in times.items()
        if step
    ]
    return sorted(rows, key=lambda row: (-row.share, row.step, row.operation_type))
