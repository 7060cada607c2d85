"""A lone surrogate, wherever it enters, is spelled out and costs no span."""

import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.trace import SpanContext, StatusCode

import otel_infer as oi

RAW, SPELLED_OUT = "x\ud800", "x\\ud800"
ON_A_SPAN = {
    "name": lambda span: span.update_name(RAW),
    "attribute's key": lambda span: span.set_attribute(RAW, 1),
    "attribute's value": lambda span: span.set_attribute("key", RAW),
    "attribute's item": lambda span: span.set_attribute("key", [RAW]),
    "status": lambda span: span.set_status(StatusCode.ERROR, RAW),
    "event's name": lambda span: span.add_event(RAW),
    "event's attribute": lambda span: span.add_event("event", {"key": RAW}),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def is_in_the_trace(path):
    return json.dumps(SPELLED_OUT)[1:-1] in json.dumps(json.loads(path.read_bytes()))


def assert_it_arrives(telemetry, http, path):
    assert telemetry.flush()
    assert SPELLED_OUT.encode() in b"".join(http.bodies)
    assert is_in_the_trace(path)


@pytest.mark.parametrize("place", ["service", "model", "runtime", "job", "backend", "attribute"])
def test_in_what_describes_a_run(http, configure, path, place):
    def text(where):
        return RAW if where == place else where

    telemetry = configure(**http.settings, chrome_trace=path, service_name=text("service"))
    job = oi.Job(text("job"), text("backend"), attributes={"key": text("attribute")})
    with telemetry.run(text("model"), runtime=text("runtime")) as run, run.job(job):
        pass
    assert_it_arrives(telemetry, http, path)


@pytest.mark.parametrize("owner", ["run", "job"])
@pytest.mark.parametrize("place", ON_A_SPAN)
def test_on_a_span_of_ours(http, configure, path, owner, place):
    telemetry = configure(**http.settings, chrome_trace=path)
    with telemetry.run("m") as run, run.job(oi.Job("a")) as job_span:
        ON_A_SPAN[place](run.span if owner == "run" else job_span)
    assert_it_arrives(telemetry, http, path)


def test_in_a_links_attribute(http, configure):
    telemetry = configure(**http.settings)
    with telemetry.run("m") as run:
        run.span.add_link(SpanContext(7, 9, is_remote=True), {"key": RAW})
    assert telemetry.flush()
    assert SPELLED_OUT.encode() in http.bodies[0]


@pytest.mark.parametrize("place", ON_A_SPAN)
def test_on_a_span_of_the_sdks(path, place):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(oi.ChromeTraceExporter(path)))
    with provider.get_tracer("app").start_as_current_span("request") as span:
        ON_A_SPAN[place](span)
    provider.shutdown()
    assert is_in_the_trace(path)
