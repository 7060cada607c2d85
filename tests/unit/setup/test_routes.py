"""Who exports what, and the traps of sharing a provider."""

import functools
import random
import time
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import (
    SpanLimits,
    SpanProcessor,
    sampling,
)
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_infer as oi
from support.inference import infer
from support.spans import named, tree

A, B = oi.Job("a"), oi.Job("b")


@pytest.fixture
def set_global(monkeypatch):
    """The API lets a process set its provider only once."""
    return lambda provider: monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)


def test_with_no_provider_we_export_everything_and_set_no_global(configure, http):
    telemetry = configure(service_name="search", **http.settings)
    infer(telemetry)
    assert telemetry.flush()
    assert tree(http.spans) == ["infer m", "  a"]
    assert http.spans[0].resource["service.name"] == "search"
    assert http.spans[0].resource["host.name"]
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


@pytest.mark.parametrize("by", ["argument", "variable"])
def test_an_endpoint_named_for_us_takes_the_jobs_only(configure, http, app, monkeypatch, by):
    if by == "variable":
        monkeypatch.setenv("OTEL_INFER_OTLP_ENDPOINT", http.endpoint)
    telemetry = configure(
        tracer_provider=app.provider, **(http.settings if by == "argument" else {})
    )
    infer(telemetry)
    assert telemetry.flush()
    assert [s.name for s in app.spans] == ["infer m"]
    assert [s.name for s in http.spans] == ["a"]
    assert http.spans[0].resource == app.spans[0].resource


def test_the_standard_endpoint_does_not_bypass_the_provider(configure, http, app, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", http.endpoint)
    telemetry = configure(tracer_provider=app.provider)
    infer(telemetry)
    assert telemetry.flush()
    assert tree(app.spans) == ["infer m", "  a"]
    assert http.attempts == 0


def test_a_global_provider_set_later_is_adopted(configure, http, app, monkeypatch, set_global):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", http.endpoint)
    telemetry = configure(tracer_provider=trace.get_tracer_provider())
    infer(telemetry, model="before")
    with telemetry.run("during") as run, run.job(A):
        set_global(app.provider)
    infer(telemetry, model="after")
    assert telemetry.flush()
    assert tree(http.spans) == ["infer before", "  a", "infer during", "  a"]
    assert tree(app.spans) == ["infer after", "  a"]


def test_replay_leaves_the_users_random_numbers_alone(configure, app):
    telemetry = configure(tracer_provider=app.provider)
    with telemetry.run("m") as run, run.job(A):
        state = random.getstate()
    assert telemetry.flush()
    assert len(app.spans) == 2
    assert random.getstate() == state


def test_ids_survive_a_seed_and_leave_the_users_generator_alone(configure, http, tmp_path):
    http.script.append(lambda request: request.reply(503))
    files = {"chrome_trace": tmp_path / "t.json", "exec_time": tmp_path / "e.json"}
    telemetry = configure(**http.settings, **files, detail=oi.Detail(ratio=0.999999))
    for _ in range(5):
        random.seed(0)
        state = random.getstate()
        infer(telemetry)
        assert telemetry.flush()
        assert random.getstate() == state
    assert len({span.trace_id for span in http.spans}) == 5
    assert len({span.span_id for span in http.spans}) == 10


class EveryOther(sampling.StaticSampler):
    def __init__(self):
        super().__init__(sampling.Decision.RECORD_AND_SAMPLE)
        self.calls = 0

    def should_sample(self, *arguments, **keywords):
        self.calls += 1
        sampler = sampling.ALWAYS_ON if self.calls % 2 else sampling.ALWAYS_OFF
        return sampler.should_sample(*arguments, **keywords)


def test_replay_does_not_sample_again(configure, make_application):
    app = make_application(sampler=EveryOther())
    telemetry = configure(tracer_provider=app.provider)
    infer(telemetry, 3, "kept")
    infer(telemetry, 3, "not kept")
    assert telemetry.flush()
    assert tree(app.spans) == ["infer kept", "  a", "  a", "  a"]
    assert app.provider.sampler.calls == 2


@dataclass
class VendorTracer(trace.Tracer):
    inner: trace.Tracer

    def start_span(self, name, *arguments, **keywords):
        if context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY) or name == "unwanted":
            return trace.INVALID_SPAN
        span = self.inner.start_span(name, *arguments, **keywords)
        span.set_attribute("vendor", True)
        return span

    def start_as_current_span(self, *arguments, **keywords):
        raise NotImplementedError


@dataclass
class VendorProvider(trace.TracerProvider):
    """Unhashable, and with none of the SDK's attributes."""

    make_tracer: object

    def get_tracer(self, *arguments):
        return self.make_tracer(*arguments)

    def add_span_processor(self, processor):
        raise AssertionError("this would end the application's own exporter")


@pytest.mark.parametrize("wrapper", ["none", "new", "shared", "two shared"])
def test_jobs_pass_through_a_vendors_wrappers_with_our_ids(configure, make_application, wrapper):
    app = make_application(sampler=EveryOther(), resource=Resource({"service.name": "app"}))

    def make_tracer(*scope):
        tracer = app.provider.get_tracer(*scope)
        for _ in range({"none": 0, "two shared": 2}.get(wrapper, 1)):
            tracer = VendorTracer(tracer)
        return tracer

    provider = VendorProvider(functools.cache(make_tracer) if "shared" in wrapper else make_tracer)
    telemetry = configure(tracer_provider=provider)
    with telemetry.run("m") as run, run.job(A) as span, run.job(B):
        promised = span.get_span_context().span_id
    assert telemetry.flush()
    infer(telemetry, model="sampled out")
    assert tree(app.spans) == ["infer m", "  a", "    b"]
    assert int(named(app.spans, "a").span_id, 16) == promised
    assert ("vendor" in named(app.spans, "b").attributes) == (wrapper != "none")


def test_a_job_that_a_vendor_leaves_out_is_counted_and_leaves_no_orphan(configure, app):
    provider = VendorProvider(lambda *scope: VendorTracer(app.provider.get_tracer(*scope)))
    telemetry = configure(tracer_provider=provider)
    with telemetry.run("m") as run, run.job(oi.Job("unwanted")), run.job(B):
        pass
    assert not telemetry.flush()
    assert tree(app.spans) == ["infer m", "  b"]
    assert telemetry.stats()["provider"] == oi.Stats(exported=1, dropped=1)


def test_a_provider_that_cannot_take_our_ids_gets_runs_only(configure, app, caplog):
    foreign = SimpleNamespace(start_span=app.tracer.start_span)
    telemetry = configure(tracer_provider=VendorProvider(lambda *scope: foreign))
    for _ in range(2):
        with telemetry.run("m") as run, run.job(A):
            app.tracer.start_span("lookup").end()
    assert telemetry.flush()
    assert tree(app.spans) == ["infer m", "  lookup"] * 2
    assert caplog.text.count("VendorProvider gets a span for each run but none for jobs") == 1


def test_no_processor_is_added_to_the_provider(configure, app):
    before = app.provider._active_span_processor._span_processors
    telemetry = configure(tracer_provider=app.provider)
    infer(telemetry)
    assert telemetry.flush()
    assert app.provider._active_span_processor._span_processors == before


@pytest.mark.parametrize("patched", ["instance", "class"])
def test_a_patched_stock_processor_sees_jobs_start_in_the_callers_context(
    configure, app, monkeypatch, patched
):
    @functools.wraps(SimpleSpanProcessor.on_start)
    def on_start(self, span, parent_context=None):
        span.set_attribute("workflow", context.get_value("workflow"))

    (processor,) = app.provider._active_span_processor._span_processors
    if patched == "class":
        monkeypatch.setattr(SimpleSpanProcessor, "on_start", on_start)
    else:
        processor.on_start = functools.partial(on_start, processor)
    telemetry = configure(tracer_provider=app.provider)
    token = context.attach(context.set_value("workflow", "search"))
    infer(telemetry)
    context.detach(token)
    assert telemetry.flush()
    assert named(app.spans, "a").attributes["workflow"] == "search"


@pytest.mark.parametrize("provider", ["late", "wrapped"])
def test_jobs_sent_directly_keep_to_the_providers_limits(
    configure, make_application, http, set_global, provider
):
    limits, resource = SpanLimits(max_span_attribute_length=4), Resource({"service.name": "app"})
    app = make_application(span_limits=limits, resource=resource)
    if provider == "wrapped":
        set_global(VendorProvider(app.provider.get_tracer))
    telemetry = configure(**http.settings)
    set_global(app.provider)
    with telemetry.run("m") as run, run.job(oi.Job("a", attributes={"text": "too long"})):
        pass
    assert telemetry.flush()
    (span,) = http.spans
    assert span.attributes["text"] == "too "
    assert span.resource == {"service.name": "app"}


def test_the_applications_processors_see_job_spans_as_they_do_any_other(configure, app):
    class CopyBaggage(SpanProcessor):
        def on_start(self, span, parent_context=None):
            span.set_attributes(baggage.get_all(parent_context))

    app.provider.add_span_processor(CopyBaggage())
    telemetry = configure(tracer_provider=app.provider)
    token = context.attach(baggage.set_baggage("tenant", "acme"))
    infer(telemetry)
    context.detach(token)
    assert telemetry.flush()
    assert named(app.spans, "a").attributes["tenant"] == "acme"


@pytest.mark.parametrize(
    "limits",
    [SpanLimits(), SpanLimits(max_span_attributes=6), SpanLimits(max_span_attribute_length=2)],
)
def test_spans_handed_over_ended_are_those_that_the_sdk_would_make(
    configure, make_application, limits
):
    rich = oi.Job("rich", "npu", [oi.Operation("Conv", 8), oi.Operation("Relu")], {"list": [1, 2]})
    state = trace.TraceState([("vendor", "x")])
    caller = trace.NonRecordingSpan(trace.SpanContext(7, 9, True, trace.TraceFlags(3), state))

    def replayed(*processors):
        ids = SimpleNamespace(generate_span_id=lambda: 5)
        app = make_application(resource=Resource({"a": 1}), span_limits=limits, id_generator=ids)
        for processor in processors:
            app.provider.add_span_processor(processor)
        telemetry = configure(tracer_provider=app.provider)
        with trace.use_span(caller), telemetry.run("m") as run:
            now = time.monotonic_ns()
            failed = run.record(A, now, now, error=KeyError())
            run.record(B, now, now, parent=run.record(rich, now, now, parent=failed))
        assert telemetry.flush()
        for span in (spans := app.spans):
            span.raw.start_time_unix_nano = span.raw.end_time_unix_nano = 0
        scopes = {span.instrumentation_scope for span in app.exporter.get_finished_spans()}
        return [(span.raw, span.resource) for span in spans if span.name != "infer m"], scopes

    spans, scopes = replayed()
    assert len(spans) == 3
    assert len(scopes) == 1
    assert (spans, scopes) == replayed(SpanProcessor())


def test_with_a_no_op_provider_a_run_has_no_ids_to_pass_on(configure):
    with configure(tracer_provider=trace.NoOpTracerProvider()).run("m") as run:
        assert not run.span.get_span_context().is_valid
    assert not run.span.get_span_context().is_valid


def test_our_own_run_span_keeps_its_ids_after_the_run(http, configure):
    with configure(**http.settings).run("m") as run:
        during = run.span.get_span_context()
    assert run.span.get_span_context() == during
    assert during.is_valid


def test_a_subclass_of_a_stock_processor_added_later_sees_job_spans_start(configure, app):
    started = []

    class Watching(SimpleSpanProcessor):
        def on_start(self, span, parent_context=None):
            started.append(span.name)

    telemetry = configure(tracer_provider=app.provider)
    infer(telemetry, 1)
    assert telemetry.flush()
    app.provider.add_span_processor(Watching(InMemorySpanExporter()))
    infer(telemetry, 1, "second")
    assert telemetry.flush()
    assert started == ["infer second", "a"]


def test_files_are_fed_whatever_the_sampler_says(configure, make_application, http, tmp_path):
    app = make_application(sampler=sampling.ALWAYS_OFF)
    files = {"chrome_trace": tmp_path / "t.json", "exec_time": tmp_path / "e.json"}
    telemetry = configure(tracer_provider=app.provider, **http.settings, **files)
    infer(telemetry)
    assert telemetry.flush()
    exported = {name: stats.exported for name, stats in telemetry.stats().items()}
    assert exported == {"otlp": 0, "exec_time": 1, "chrome_trace": 2, "recorder": 0}


@pytest.mark.usefixtures("clock")  # Or a run that the machine stalls would be kept as well.
def test_replay_defaults_to_a_budget_for_each_model_and_direct_to_every_run(http, configure, app):
    replay = configure(tracer_provider=app.provider)
    started = time.monotonic()
    detailed = sum(infer(replay).detailed for _ in range(100))
    assert 10 <= detailed <= 10 + (time.monotonic() - started)
    assert infer(replay, model="another").detailed
    direct = configure(tracer_provider=app.provider, **http.settings)
    assert all(infer(direct).detailed for _ in range(100))


def test_a_ratio_picks_about_that_share_and_every_run_keeps_its_span(configure, http):
    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0.25))
    detailed = sum(infer(telemetry).detailed for _ in range(2000))
    assert telemetry.flush()
    assert 350 < detailed < 650
    assert len(http.spans) == 2000 + detailed


@pytest.mark.parametrize(
    ("limits", "shapes"),
    [
        ({}, "tokens[1,16]"),
        ({"max_span_attribute_length": 4}, "toke"),
        ({"max_attributes": 0}, None),
    ],
)
def test_what_we_add_to_a_runs_span_obeys_the_providers_limits(
    configure, make_application, limits, shapes
):
    app = make_application(span_limits=SpanLimits(**limits))
    telemetry = configure(tracer_provider=app.provider)
    for _ in range(140):
        with telemetry.run("m", input_shapes={"tokens": (1, 16)}):
            pass
    assert {span.attributes.get("infer.input.shapes") for span in app.spans} == {shapes}


def test_a_runs_span_that_the_program_has_ended_is_left_as_it_was(configure, app):
    with configure(tracer_provider=app.provider).run("m", input_shapes=[(1,)]) as run:
        run.span.end()
    assert "infer.input.shapes" not in app.spans[0].attributes
