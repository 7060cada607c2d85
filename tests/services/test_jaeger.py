"""MiniLM's trace goes through the Collector into Jaeger, and comes back whole."""

import json
import re
import time
from dataclasses import replace

import pytest
import requests
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import otel_infer as oi
from otel_infer import analysis
from otel_infer._tools.importers.files import ProfileFile
from services.harness import PROTOCOLS, eventually, minilm_inputs
from support.processes import cli
from support.spans import attributes_of, tree

BAD_INPUTS = [
    pytest.param({"length": 600}, id="too-long"),
    pytest.param({"token": 10**6}, id="unknown-token"),
]


@pytest.fixture
def collector(make_collector, jaeger, backend):
    """It copies its input to `backend`, which is what Jaeger's answer is compared with."""
    copy = {
        "exporters::otlp_grpc/copy": {"endpoint": backend.address, "tls": {"insecure": True}},
        "service::pipelines::traces::exporters": ["otlp_grpc", "otlp_grpc/copy"],
    }
    return make_collector(
        "collector-jaeger.yaml", overlay=copy, JAEGER_ENDPOINT=jaeger.endpoint
    ).start()


def values(pairs):
    return {pair["key"]: pair["value"] for pair in pairs}


def assert_shown_as_sent(jaeger, sent):
    trace = jaeger.trace(sent[0].trace_id, len(sent))
    assert not trace["warnings"]
    assert sorted(s["spanID"] for s in trace["spans"]) == sorted(s.span_id for s in sent)
    by_id = {span["spanID"]: span for span in trace["spans"]}
    for span in sent:
        shown = by_id[span.span_id]
        assert not shown["warnings"]
        assert shown["operationName"] == span.name
        parents = [(one["refType"], one["spanID"]) for one in shown["references"]]
        assert parents == ([("CHILD_OF", span.parent_id)] if span.parent_id else [])
        assert shown["startTime"] == span.start // 1000
        assert shown["duration"] == (span.end - span.start) // 1000
        tags = values(shown["tags"])
        for key, value in span.attributes.items():
            assert (json.loads(tags[key]) if isinstance(value, list) else tags[key]) == value
        assert tags.get("error", False) == span.failed
        assert tags.get("otel.status_description", "") == span.message
        assert [values(log["fields"]) for log in shown["logs"]] == [
            {"event": event.name, **attributes_of(event)} for event in span.raw.events
        ]
        assert (
            trace["processes"][shown["processID"]]["serviceName"] == span.resource["service.name"]
        )


def all_sent(telemetry, backend, by_others=0):
    assert telemetry.flush(60)
    count = telemetry.stats()["otlp"].exported + by_others
    eventually(lambda: len(backend.spans) == count, f"{count} spans")
    return backend.spans


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_run(protocol, collector, jaeger, backend, configure, minilm):
    telemetry = configure(service_name="embedder", **collector.settings(protocol))
    telemetry.instrument(minilm, name="minilm").run(None, minilm_inputs())
    sent = all_sent(telemetry, backend)
    root, *nodes = tree(sent)
    assert root == "infer minilm"
    assert len(nodes) > 100
    assert "MatMul" in {span.attributes.get("infer.operation.type") for span in sent}
    assert_shown_as_sent(jaeger, sent)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("inputs", BAD_INPUTS)
def test_a_failing_node(inputs, protocol, collector, jaeger, backend, configure, minilm):
    telemetry = configure(**collector.settings(protocol), error_messages=True)
    with pytest.raises(Exception, match="Non-zero status code") as raised:
        telemetry.instrument(minilm, name="minilm").run(None, minilm_inputs(**inputs))
    sent = all_sent(telemetry, backend)
    assert_shown_as_sent(jaeger, sent)
    (node,) = re.findall(r"Name:'(.*?)'", str(raised.value))
    failed = [span for span in sent if span.failed]
    assert {span.name for span in failed} == {"infer minilm", node}
    for span in failed:
        assert span.attributes["error.type"].endswith(raised.type.__name__)
        assert node in span.message


def test_a_run_beneath_a_request_that_the_sdk_exports(
    collector, jaeger, backend, configure, minilm, app
):
    url = f"{collector.settings()['otlp_endpoint']}/v1/traces"
    app.provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(url)))
    telemetry = configure(tracer_provider=app.provider, **collector.settings("grpc"))
    with app.tracer.start_as_current_span("POST /embed"):
        telemetry.instrument(minilm, name="minilm").run(None, minilm_inputs())
    sent = all_sent(telemetry, backend, by_others=2)
    request, run, *nodes = tree(sent)
    assert request == "POST /embed"
    assert run == "  infer minilm"
    assert len(nodes) > 100
    assert_shown_as_sent(jaeger, sent)


def download(jaeger, path, service, spans):
    """What the button beside a search's results saves."""
    url = f"http://127.0.0.1:{jaeger.ports['JAEGER_UI_PORT']}/api/traces"

    def whole():
        path.write_bytes(requests.get(url, {"service": service, "limit": 999}, timeout=30).content)
        return path.read_bytes().count(b'"operationName"') == spans

    eventually(whole, f"{spans} spans in Jaeger")
    return path


def assert_same_spans(local, downloaded):
    """Jaeger rounds starts and durations down to microseconds."""
    both = (list(ProfileFile(path).records()) for path in (local, downloaded))
    for wanted, got in zip(*both, strict=True):
        assert got.span_context.span_id == wanted.span_context.span_id
        assert got.run.attributes == wanted.run.attributes
        assert got.run.failed == wanted.run.failed
        assert [(j.name, j.backend, j.operations, j.attributes) for j in got.jobs] == [
            (j.name, j.backend, j.operations, j.attributes) for j in wanted.jobs
        ]
        entries = [*got.unpacked(), (got.start_ns, got.end_ns)]
        for (start, end, parent, _), truth in zip(entries[:-1], wanted.unpacked(), strict=True):
            assert parent == truth[2]
            assert entries[parent][0] <= start <= end <= entries[parent][1]
            assert 0 <= truth[0] - start < 2000
            assert 0 <= truth[1] - end < 2000


def assert_same_answers(local, downloaded):
    (wanted,), (got,) = (analysis.analyze(path).models for path in (local, downloaded))
    assert got.run_durations_ns == [time // 1000 * 1000 for time in wanted.run_durations_ns]
    assert got.failures == wanted.failures
    assert {job.name: (job.count, job.failures) for job in got.jobs} == {
        job.name: (job.count, job.failures) for job in wanted.jobs
    }
    assert {job.name: job.mean_ns for job in got.jobs} == pytest.approx(
        {job.name: job.mean_ns for job in wanted.jobs}, abs=2000
    )

    def verdicts(model):
        runs = [run for group in model.slow_by_cause for run in group.runs]
        return {run.span_id: replace(run, start_unix_ns=0, duration_ns=0) for run in runs}

    assert verdicts(got) == verdicts(wanted)
    return got


def test_a_download_gives_the_answers_of_the_local_trace(jaeger, configure, minilm, tmp_path):
    local = tmp_path / "trace.json"
    telemetry = configure(
        service_name="downloaded",
        chrome_trace=local,
        otlp_endpoint=f"http://{jaeger.endpoint}",
        otlp_protocol="grpc",
        detail=oi.Detail(),
    )
    session = telemetry.instrument(minilm, name="minilm")
    for _ in range(5):
        session.run(None, minilm_inputs())
    with pytest.raises(Exception, match="Non-zero status code"):
        session.run(None, minilm_inputs(length=600))
    assert telemetry.flush(60)
    count = telemetry.stats()["otlp"].exported
    downloaded = download(jaeger, tmp_path / "jaeger.json", "downloaded", count)
    assert_same_spans(local, downloaded)
    model = assert_same_answers(local, downloaded)
    assert model.runs.count == 5
    assert sum(model.failures.values()) == 1
    assert len(model.jobs) > 100


def test_verdicts_and_nesting_survive_a_download(jaeger, configure, tmp_path):
    local = tmp_path / "trace.json"
    telemetry = configure(
        service_name="judged",
        chrome_trace=local,
        otlp_endpoint=f"http://{jaeger.endpoint}",
        otlp_protocol="grpc",
        detail=oi.Detail(),
    )
    outer, inner = oi.Job("outer"), oi.Job("inner")
    fused = oi.Job("fused", operations=[oi.Operation("Conv", 4), oi.Operation("Relu", 8)])
    for number in range(150):
        # Jobs that end together are those that rounding can put outside their parents.
        with telemetry.run("m") as run, run.job(outer), run.job(inner), run.job(fused):
            time.sleep(0.5 if number == 140 else 0.001)
    assert telemetry.flush(60)
    downloaded = download(jaeger, tmp_path / "jaeger.json", "judged", 150 * 4)
    assert_same_spans(local, downloaded)
    assert_same_answers(local, downloaded)
    wanted, got = (analysis.explain(path) for path in (local, downloaded))
    assert got.run.cause
    assert got.run.cause == wanted.run.cause
    assert got.run.explanation == wanted.run.explanation
    assert got.run.trace_id == wanted.run.trace_id
    assert got.jobs[0].name == "fused"
    assert {job.name: job.self_ns for job in got.jobs} == pytest.approx(
        {job.name: job.self_ns for job in wanted.jobs}, abs=4000
    )
    assert wanted.run.trace_id in cli("explain", downloaded).stdout
