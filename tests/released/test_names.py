"""The public names, and how each may be called."""

import dataclasses
import inspect
from operator import attrgetter

import pytest

import otel_infer as oi
from otel_infer import adapters, analysis, testing

NAMES = {
    oi: """Backend CallableJob ChromeTraceExporter ConfigurationError DataflowExecutor Detail Event
        EventListener EventStatistics EventSummary ExecTimeError ExecTimeTable ExecutionObserver Job
        LinearExecutor Operation OtelInferError Outcome ParallelExecutor ProfileError Run Stats
        Telemetry Timer __version__ configure event_name register_event Ticket get_include""",
    testing: "Capture capture span_tree AdapterConformance",
    adapters: "Adapter Host NativeCall Options TracedModel c_table",
    analysis: """Cause Change Comparison EventRow Frame ModelComparison ModelReport Report Row
        SlowRuns analyze compare render CauseGroup DeviceExcess DeviceTime Explanation JobExcess
        LayerRow Memory MemoryRow RunInfo Totals explain""",
}

SIGNATURES = """
configure(*, service_name=None, otlp_endpoint=None, otlp_protocol=None, otlp_headers=None)
configure(*, chrome_trace=None, chrome_trace_max_bytes=None, chrome_trace_max_files=None)
configure(*, exec_time=None, summary=None, tracer_provider=None, meter_provider=None, detail=None)
configure(*, max_spans_per_run=None, max_spans_per_trace=None, error_messages=None)
Detail(ratio=None, per_second=None, keep_if_slow=None, keep_if_failed=False)
Operation(type, size=0, quantized=False)
Job(name, backend="cpu", operations=(), attributes=None)
Job.transfer(source, destination, size, quantized=False)
Telemetry.run(model, *, runtime=None, attributes=None, memory=False)
Telemetry.load(model, *, runtime=None, attributes=None)
Telemetry.instrument(target, *, name=None, depth=None, synchronize=False)
Telemetry.uninstrument(target)
Telemetry.compile_backend(backend="inductor")
Telemetry.add_backend(backend)
Telemetry.add_observer(observer)
Telemetry.remove_observer(observer)
Telemetry.flush(timeout=10)
Telemetry.shutdown(timeout=10)
Run.job(job)
Run.fail(job, error)
Run.record(job, start_ns, end_ns, *, parent=None, error=None)
ExecutionObserver.on_run_begin(run)
ExecutionObserver.on_job_begin(run, job)
ExecutionObserver.on_job_end(run, job, outcome)
ExecutionObserver.on_run_end(run, outcome)
register_event(name)
event_name(key)
Event.end(value=None)
Event.add(value)
EventListener.on_event(event, duration_ns, value)
EventListener.reset()
EventStatistics(warmups=0)
EventStatistics.result(event)
Backend(name, timer=None, synchronize=None)
CallableJob(name, function, after=(), backend="cpu", operations=(), attributes=None)
LinearExecutor(telemetry, model, jobs)
DataflowExecutor(telemetry, model, jobs)
ParallelExecutor(telemetry, model, jobs)
ChromeTraceExporter(path, *, max_bytes=256 * 2**20, max_files=8)
ExecTimeTable(path)
ExecTimeTable.update(backend, operation, quantized, size, time_us)
ExecTimeTable.lookup(backend, operation, quantized, size)
ExecTimeTable.update_transfer(source, destination, quantized, size, time_us)
ExecTimeTable.lookup_transfer(source, destination, quantized, size)
ExecTimeTable.mark_unsupported(backend, operation, quantized)
ExecTimeTable.fastest_backend(operation, quantized, size, backends=None)
ExecTimeTable.flush(timeout=10.0)
capture(detail=oi.Detail())
Capture.span(name)
span_tree(spans)
analyze(*, warmup=0, model=None)
compare(before, after, *, warmup=0, fail_over=None)
render(found, format="table", *, top=10, width=140)
configure(*, short_names=None)
Telemetry.run(model, *, input_shapes=None)
Telemetry.instrument(target, *, operators=None)
Telemetry.batch(tickets)
Run.note_compilation(duration_ns)
TracedModel(host, name, runtime)
TracedModel.run(input_shapes=None)
TracedModel.native_call(input_shapes=None, *, jobs, why_no_jobs=None)
NativeCall.end(error=None, at_ns=0)
NativeCall.discard_jobs(why)
analyze(*, run=None)
compare(before, after, *, run=None)
explain(*, trace_id=None, span_id=None, warmup=0, model=None, run=None)
"""

FIELDS = {
    "Report": "models warnings",
    "ModelReport": """name runs loads unaccounted failures backends operation_types jobs events
        slow_runs run_durations_ns flame slow_by_cause notes input_shapes timeline run_rules device
        totals memory""",
    "Row": """name count total_ns self_ns mean_ns p50_ns p95_ns p99_ns share failures
        operation_type backend on_device""",
    "EventRow": "name count total_ns value",
    "SlowRuns": "count slow_ns median_ns causes trace_ids is_noise notes",
    "Cause": "name slow_ns median_ns share_of_gap cause on_device",
    "Frame": "name total_ns children on_device",
    "Comparison": "models warnings regressed",
    "ModelComparison": """name runs_before runs_after run jobs operation_types kinds_of_work
        totals_before totals_after""",
    "Change": "name verdict before_ns after_ns effect_ns p_value over_limit",
    "Explanation": """run baseline baseline_runs baseline_ns jobs jobs_left_out shares_by_cause
        notes picked other_runs warnings device_by_operator run_rule""",
    "RunInfo": """model trace_id span_id start_unix_ns duration_ns input_shapes error cause
        explanation typical_ns excess_ns job own_work vitals""",
    "JobExcess": "name self_ns typical_ns extra_ns pause_ns pause_cause share_of_gap on_device",
    "CauseGroup": "cause excess_ns runs",
    "DeviceExcess": "name device_ns typical_ns extra_ns",
    "DeviceTime": "busy_ns share by_operator",
    "Memory": "peak_bytes jobs",
    "MemoryRow": "name operation_type device allocated_bytes",
    "Totals": "tool iterations mean_ns layers operation_types notes",
    "LayerRow": "name count mean_ns share operation_type implementation total_ns median_ns",
}


@pytest.mark.parametrize("module", NAMES, ids=attrgetter("__name__"))
def test_each_name_is_exported(module):
    for name in NAMES[module].split():
        assert (name in module.__all__, hasattr(module, name)) == (True, True), name


@pytest.mark.parametrize("line", SIGNATURES.strip().splitlines())
def test_arguments_keep_their_names_order_and_defaults(line):
    path, _, arguments = line.removesuffix(")").partition("(")
    (module,) = [module for module in NAMES if path.split(".")[0] in NAMES[module].split()]
    now = dict(inspect.signature(attrgetter(path)(module)).parameters)
    now.pop("self", None)
    for position, old in enumerate(
        inspect.signature(eval(f"lambda {arguments}: 0")).parameters.values()
    ):
        new = now[old.name]
        assert old.default is old.empty or new.default == old.default
        assert new.kind in (old.kind, old.POSITIONAL_OR_KEYWORD)
        assert old.kind is old.KEYWORD_ONLY or list(now)[position] == old.name
    required = [
        name
        for name, new in now.items()
        if new.default is new.empty and new.kind not in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
    ]
    assert set(required) <= set(arguments.split(", "))


@pytest.mark.parametrize("name", FIELDS)
def test_results_keep_their_fields(name):
    fields = {field.name for field in dataclasses.fields(getattr(analysis, name))}
    assert fields >= set(FIELDS[name].split())


def test_errors_keep_their_bases():
    for error in (oi.ConfigurationError, oi.ExecTimeError, oi.ProfileError):
        assert issubclass(error, oi.OtelInferError)
    assert issubclass(oi.ConfigurationError, ValueError)
