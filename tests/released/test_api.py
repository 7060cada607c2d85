"""The API in use, by a runtime of the user's own."""

import asyncio
import json
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import otel_infer as oi
from otel_infer import testing
from support.inference import infer
from support.spans import named, tree

CONV = oi.Job("conv", "npu", [oi.Operation("Conv2D", 40, True), oi.Operation("ReLU", 2)], {"k": 1})


@pytest.fixture(params=["no provider", "replay", "direct"])
def route(request, configure, http, app):
    """Telemetry, its key in `stats()`, and a function that gives what was exported."""
    replay = request.param == "replay"
    provider = {} if request.param == "no provider" else {"tracer_provider": app.provider}
    telemetry = configure(**provider, **({} if replay else http.settings))

    def spans():
        assert telemetry.flush()
        assert ("conv" in [span.name for span in app.spans]) == replay
        return http.spans + app.spans

    return telemetry, "provider" if replay else "otlp", spans


def test_loads_runs_and_jobs_become_spans(route):
    telemetry, key, exported = route
    assert (CONV.operation_type, CONV.size, CONV.quantized) == ("Conv2D+ReLU", 42, True)
    hot, bad, unended = oi.Job("hot"), oi.Job("bad"), oi.Job("unended")
    with telemetry.load("m", runtime="mine", attributes={"user": "u"}):
        pass
    with telemetry.run("m", runtime="mine", attributes={"user": "u"}, memory=True) as run:
        assert (isinstance(run, oi.Run), run.model, run.detailed) == (True, "m", True)
        run.span.set_attribute("late", 2)
        with run.job(CONV) as span:
            span.set_attribute("own", 3)
            span.add_event("note")
            span.add_link(run.span.get_span_context())
            run.begin(hot)
            run.end(hot)
        run.begin(bad)
        run.fail(bad, KeyError("k"))
        start = time.monotonic_ns()
        time.sleep(0.001)
        outer = run.record(oi.Job("outer"), start, start + 900)
        run.record(oi.Job("inner"), start + 1, start + 5, parent=outer, error=OSError())
        run.record(oi.Job("long"), start + 1000, start + 10**15)
        run.end(hot)
        run.begin(unended)
    spans = exported()
    assert "|".join(tree(spans)) == (
        "load m|infer m|  conv|    hot|  bad !KeyError|  outer|    inner !OSError|  long|  unended"
    )
    of_runs = {"infer.model.name": "m", "infer.runtime.name": "mine", "user": "u"}
    for name, attributes in {
        "load m": of_runs,
        "infer m": {**of_runs, "infer.detailed": True, "late": 2},
        "conv": {
            "infer.model.name": "m",
            "infer.backend": "npu",
            "infer.operation.type": "Conv2D+ReLU",
            "infer.operation.size": 42,
            "infer.operation.types": ["Conv2D", "ReLU"],
            "infer.operation.sizes": [40, 2],
            "infer.operation.quantized": True,
            "infer.time.kind": "host",
            "thread.id": threading.get_native_id(),
            "k": 1,
            "own": 3,
        },
        "hot": {"infer.backend": "cpu", "infer.operation.type": "hot"},
        "long": {"infer.time.clipped": True},
        "unended": {"infer.time.unfinished": True},
    }.items():
        assert named(spans, name).attributes.items() >= attributes.items()
    for name in ("load m", "infer m"):
        for when in ("before", "after"):
            assert named(spans, name).attributes[f"infer.memory.resident.{when}"] > 0
    conv, outer = named(spans, "conv"), named(spans, "outer")
    assert (conv.raw.events[0].name, conv.raw.links[0].span_id.hex()) == ("note", conv.parent_id)
    assert outer.end - outer.start == 900
    stats = telemetry.stats()
    assert (stats[key].pending, stats[key].dropped, stats["recorder"].dropped) == (0, 0, 1)
    assert isinstance(stats[key], oi.Stats)
    assert stats[key].exported >= 7


def test_an_exception_fails_what_is_open_and_reaches_the_caller(route):
    telemetry, _, exported = route
    error = ValueError("bad shape")
    with pytest.raises(ValueError, match="bad shape") as raised, telemetry.run("m") as run:
        run.begin(CONV)
        raise error
    assert raised.value is error
    assert tree(exported()) == ["infer m !ValueError", "  conv !ValueError"]


def test_observers_hear_runs_until_they_are_removed(captured):
    class Observer(oi.ExecutionObserver):
        def on_run_begin(self, run):
            heard.append(run.model)

        def on_job_begin(self, run, job):
            heard.append(job)

        def on_job_end(self, run, job, outcome):
            heard.append((outcome.start_ns, outcome.end_ns, outcome.duration_ns, outcome.error))

        def on_run_end(self, run, outcome):
            run.span.set_attribute("seen", isinstance(outcome, oi.Outcome))
            raise RuntimeError("only logged")

    heard, observer, error, telemetry = [], Observer(), KeyError(), captured.telemetry
    telemetry.add_observer(observer)
    with telemetry.load("unheard"), telemetry.run("m") as run, run.job(CONV):
        run.record(CONV, now := time.monotonic_ns(), now + 7, error=error)
    telemetry.remove_observer(observer)
    infer(telemetry, model="later")
    assert captured.span("infer m").attributes["seen"] is True
    assert (heard[:2], len(heard)) == (["m", CONV], 4)
    assert (now, now + 7, 7, error) in heard


def test_events_reach_spans_and_statistics(captured):
    event = oi.register_event("released")
    assert (isinstance(event, oi.Event), event.name, event.key < 0) == (True, "released", True)
    keys = (event.key, 1, 2, -(10**6))
    assert [*map(oi.event_name, keys)] == ["released", "nn_forward", "nn_load", "undef(-1000000)"]

    @event
    async def later():
        event.add(4)

    with oi.EventStatistics(warmups=1) as statistics, captured.telemetry.run("m") as run:
        with event:
            event.add(1)
        with run.job(CONV):
            event(lambda: event.add(2))()
            asyncio.run(later())
            event.start()
            event.end(8)
    assert captured.tree("infer.event.released.count", "infer.event.released.value") == (
        "infer m infer.event.released.count=1 infer.event.released.value=1\n"
        "  conv infer.event.released.count=3 infer.event.released.value=14"
    )
    found = statistics.result(event)
    assert (isinstance(found, oi.EventSummary), found.count, found.value) == (True, 3, 14)
    assert found.total_ns == captured.span("conv").attributes["infer.event.released.duration_ns"]
    assert found.mean_ns == pytest.approx(found.total_ns / 3)
    assert found.min_ns <= found.p50_ns <= found.p95_ns <= found.p99_ns <= found.max_ns
    assert "released" in statistics.report()
    statistics.reset(event)
    with pytest.raises(LookupError):
        statistics.result(event)


def test_listeners_hear_what_they_subscribe_to(captured):
    class Listener(oi.EventListener):
        def on_event(self, event, duration_ns, value):
            heard.append((event.name, duration_ns is not None, value))

    heard, listener = [], Listener()
    chosen, other = oi.register_event("chosen"), oi.register_event("other")
    listener.subscribe(chosen, other)
    listener.unsubscribe(other)
    with listener:
        chosen.add(1)
        other.add(2)
    chosen.add(3)
    with listener, captured.telemetry.load("m"):
        infer(captured.telemetry)
    assert heard == [("chosen", False, 1), ("nn_forward", True, None), ("nn_load", True, None)]


def test_backends_say_what_a_duration_is(captured):
    waits, timer = [], SimpleNamespace(start=lambda: None, stop=lambda: 7)
    captured.telemetry.add_backend(oi.Backend("a"))
    captured.telemetry.add_backend(oi.Backend("b", synchronize=lambda: waits.append(1)))
    captured.telemetry.add_backend(oi.Backend("c", timer=lambda: timer))
    with captured.telemetry.run("m") as run:
        for name in "abc":
            with run.job(oi.Job(name, name)):
                pass
    kinds = [captured.span(name).attributes["infer.time.kind"] for name in "abc"]
    assert (kinds, len(waits)) == (["launch", "synchronized", "device"], 2)
    assert captured.span("c").attributes["infer.time.device_ns"] == 7


@pytest.mark.parametrize("name", ["LinearExecutor", "DataflowExecutor", "ParallelExecutor"])
def test_executors_follow_dependencies(captured, name):
    make = partial(getattr(oi, name), captured.telemetry, "m")
    jobs = [
        oi.CallableJob("alone", lambda a, b: a * b),
        oi.CallableJob("ratio", lambda a, b: a / b, (), "npu", [oi.Operation("Div")], {"k": 1}),
        oi.CallableJob("text", str, after="ratio"),
        oi.CallableJob("both", lambda *results: results, after=["text", "alone"]),
    ]
    with make(jobs) as executor:
        assert executor.run(6, 3) == {"alone": 18, "ratio": 2, "text": "2.0", "both": ("2.0", 18)}
        assert "ratio infer.operation.type=Div k=1" in captured.tree("infer.operation.type", "k")
        assert captured.span("text").links[0].context == captured.span("ratio").context
        first = {"LinearExecutor": "alone", "DataflowExecutor": "ratio"}.get(name)
        assert first in (None, captured.spans[1].name)
        captured.clear()
        with pytest.raises(ZeroDivisionError):
            executor.run(6, 0)
    executor.close()
    assert {span.name for span in captured.spans} == {"infer m", "alone", "ratio"}
    assert captured.span("infer m").attributes["infer.jobs.skipped"] == ("text", "both")
    for bad in (jobs[2:], jobs[:1] * 2, [oi.CallableJob("cycle", str, "cycle")]):
        with pytest.raises(oi.ConfigurationError):
            make(bad)


def test_capture_shows_the_callers_spans_errors_and_orphans():
    with testing.capture(detail=oi.Detail(ratio=0)) as captured:
        with pytest.raises(KeyError), captured.tracer.start_as_current_span("request"):
            with captured.telemetry.run("m") as run, run.job(CONV):
                raise KeyError
        assert (isinstance(captured, testing.Capture), run.detailed) == (True, False)
        request, span = captured.spans
    assert (request.name, span.instrumentation_scope.name) == ("request", "otel_infer")
    assert testing.span_tree([span], "infer.model.name") == (
        "infer m infer.model.name=m !KeyError (orphan)"
    )


def test_metrics_keep_their_names_and_attributes(configure, http):
    reader = InMemoryMetricReader()
    meters = MeterProvider([reader], shutdown_on_exit=False)
    telemetry = configure(meter_provider=meters, max_spans_per_run=1, **http.settings)
    infer(telemetry, jobs=2)
    with pytest.raises(KeyError), telemetry.run("bad", runtime="mine"):
        raise KeyError
    assert telemetry.flush()
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points for metric in scope.metrics}

    def point(name, attributes):
        (one,) = [p for p in points[name] if dict(p.attributes).items() >= attributes.items()]
        return one

    failed = {"infer.model.name": "bad", "infer.runtime.name": "mine", "error.type": "KeyError"}
    job = {"infer.model.name": "m", "infer.backend": "cpu", "infer.operation.type": "a"}
    assert point("infer.run.duration", failed).count == 1
    assert point("infer.run.failures", failed).value == 1
    assert point("infer.operation.count", job).value == 2
    assert point("infer.operation.time", job).value > 0
    assert point("infer.spans.exported", {"infer.destination": "otlp"}).value == 3
    assert point("infer.spans.dropped", {"infer.destination": "otlp"}).value == 1


def test_the_chrome_exporter_serves_any_provider(app, tmp_path):
    exporter = oi.ChromeTraceExporter(tmp_path / "t.json", max_bytes=10**6, max_files=2)
    app.provider.add_span_processor(SimpleSpanProcessor(exporter))
    app.tracer.start_span("request", attributes={"k": 1}).end()
    app.provider.shutdown()
    (event,) = [e for e in json.loads((tmp_path / "t.json").read_text()) if e["ph"] == "X"]
    assert (event["name"], event["cat"], event["args"]["k"]) == ("request", "span", 1)
