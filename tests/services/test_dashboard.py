"""Every PromQL query that we ship, against real runs that came through the real Collector.

The runs' own spans say what each answer should be, so a busy machine changes both alike.
"""

import math
import re
import time
from bisect import bisect_left
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import mean

import pytest
import yaml
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

import otel_infer as oi
from otel_infer._exporters import metrics
from services.harness import CONFIGS, Collector, eventually
from services.prometheus import Prometheus
from services.queries import PANELS, VARIABLES, filled, in_docs
from support.generations import tiny_gpt2
from support.needs import need_module
from support.receivers import GrpcReceiver

MODEL = "org/ranker-1.5"
JOB_NS = {"MatMul": 3000, "Softmax": 1000}
CAUSE = "infer.slow.cause"


class Stack:
    """The gateway, since it has the other Collectors' metrics and its own. It keeps every trace."""

    def __init__(self, folder, exits):
        self._exits, self._running = exits, []
        self._backend = exits.enter_context(GrpcReceiver())
        variables = {"DECISION_WAIT": "1s", "METRICS_INTERVAL": "100ms"}
        variables["BACKEND_ENDPOINT"] = self._backend.endpoint.removeprefix("http://")
        keep = {"processors::tail_sampling::policies": [{"name": "all", "type": "always_sample"}]}
        self._collector = Collector(folder, "gateway.yaml", overlay=keep, **variables)
        exits.enter_context(self._collector).start()
        self.prometheus = exits.enter_context(Prometheus(folder, self._collector)).start()

    def process(self, service, **settings):
        resource = Resource({"service.name": service, "service.instance.id": str(time.time_ns())})
        address = self._collector.settings()
        exporter = OTLPMetricExporter(f"{address['otlp_endpoint']}/v1/metrics")
        meters = MeterProvider([PeriodicExportingMetricReader(exporter, math.inf)], resource)
        self._exits.callback(meters.shutdown)
        telemetry = oi.configure(service_name=service, meter_provider=meters, **address, **settings)
        self._running.append((self._exits.enter_context(telemetry), meters))
        return telemetry

    def settle(self):
        """A time at which Prometheus had everything so far."""
        for telemetry, meters in self._running:
            assert telemetry.flush(60)
            assert meters.force_flush()
        eventually(self._has_derived_all, "the gateway's own metrics")
        return self.prometheus.next_scrape()

    def _has_derived_all(self):
        line = r"^infer_operator_duration_seconds_count{.*} (\S+)$"
        derived = sum(map(float, re.findall(line, self._collector.metrics(), re.M)))
        return derived == sum("infer.operation.type" in span.attributes for span in self.spans())

    def spans(self):
        sent = sum(telemetry.stats()["otlp"].exported for telemetry, _ in self._running)
        return eventually(lambda: len(spans := self._backend.spans) == sent and spans, "the spans")

    def window(self, begin):
        return Window(self.prometheus, begin, self.settle(), self.spans())


class Window:
    """It begins and ends at a scrape, so that Prometheus has nothing to extrapolate."""

    def __init__(self, prometheus, begin, end, spans):
        self.prometheus, self.begin, self.end, self.all_spans = prometheus, begin, end, spans
        self.seconds = end - begin
        self.length = f"{round(self.seconds * 1000) + 1}ms"

    def spans(self, name, service="search"):
        named = [s for s in self.all_spans if s.name == name and s.start > self.begin * 1e9]
        return [span for span in named if span.resource["service.name"] == service]

    def panel(self, title, **chosen):
        """What it shows, by legend."""
        shown = []
        for target in PANELS[title]["targets"]:
            query = filled(target["expr"], self.length, **chosen)
            for labels, value in self.prometheus.query(query, self.end):
                shown.append((legend(target["legendFormat"], labels), value))
        assert len(dict(shown)) == len(shown)
        return dict(shown)

    def exemplars(self, title, **chosen):
        """Pairs of a series' labels and the span that one of its exemplars leads to."""
        (target,) = [target for target in PANELS[title]["targets"] if target.get("exemplar")]
        query = filled(target["expr"], self.length, **chosen)
        spans = {(span.trace_id, span.span_id): span for span in self.all_spans}
        return [
            (series["seriesLabels"], spans[one["labels"]["trace_id"], one["labels"]["span_id"]])
            for series in self.prometheus.get("query_exemplars", query=query, start=self.begin)
            for one in series["exemplars"]
        ]


def legend(form, labels):
    return " ".join(re.sub(r"{{(\w+)}}", lambda name: labels.get(name[1], ""), form).split())


def serve(telemetry, runs, model=MODEL, seconds=0.0001, compiles=False, fails=False):
    for _ in range(runs):
        with suppress(ValueError), telemetry.run(model) as run:
            start = time.monotonic_ns()
            time.sleep(seconds)
            if compiles:
                run.note_compilation(time.monotonic_ns() - start)
            for kind, nanoseconds in JOB_NS.items():
                run.record(oi.Job(kind), start, start := start + nanoseconds)
            if fails:
                raise ValueError


def without_zeros(shown):
    return {name: value for name, value in shown.items() if value}


def seconds_of(span):
    return (span.end - span.start) / 1e9


def assert_summarises(shown, prefix, values, edges):
    assert shown.keys() == {f"{prefix} {figure}" for figure in ("p50", "p99", "mean")}
    assert shown[f"{prefix} mean"] == pytest.approx(mean(values), rel=0.005)
    for percent in (50, 99):
        rank = len(values) * percent / 100  # If it is whole, rounding can tip it either way.
        low, high = (sorted(values)[math.ceil(rank + slack) - 1] for slack in (-0.02, 0.02))
        bucket = bisect_left(edges, shown[f"{prefix} p{percent}"])
        assert bisect_left(edges, low) <= bucket <= bisect_left(edges, high)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with ExitStack() as exits:
        yield Stack(tmp_path_factory.mktemp("stack"), exits)


@pytest.fixture(scope="module")
def window(stack):
    """Before it, all is well but for one failure. In it, each alert gets its reason."""
    search = [stack.process("search"), stack.process("search")]
    ads = stack.process("ads", max_spans_per_run=1)
    for telemetry in search:
        serve(telemetry, 20)
    serve(search[0], 1, fails=True)
    serve(ads, 1, "other")
    stack.settle()
    serve(ads, 100, "other")
    begin = stack.settle()
    for telemetry, runs in zip(search, (70, 41), strict=True):
        serve(telemetry, runs)
    serve(search[0], 4, fails=True)
    serve(ads, 100, "other", seconds=0.02)
    stack.settle()
    # These series begin within the window, and never grow.
    serve(search[1], 2, fails=True)
    serve(search[0], 6, seconds=0.03, compiles=True)
    window = stack.window(begin)
    evaluated = f'timestamp(ALERTS{{alertname="InferenceSpansDropped"}}) > {window.end}'
    eventually(lambda: stack.prometheus.query(evaluated), "the last rule to see it all")
    return window


@pytest.fixture(scope="module")
def runs(window):
    found = window.spans(f"infer {MODEL}")
    assert len(found) == 123
    return found


def test_no_panel_of_metrics_is_left_out_of_this_file():
    titles = [t for t, panel in PANELS.items() if panel["datasource"]["type"] == "prometheus"]
    asked = re.findall(r'window\.panel\("(.*?)"', Path(__file__).read_text())
    assert set(asked) == set(titles)


def test_latency(window, runs):
    good = [seconds_of(run) for run in runs if not run.failed]
    assert_summarises(window.panel("Latency", model=MODEL), MODEL, good, metrics._BUCKETS)
    other = [seconds_of(run) for run in window.spans("infer other", "ads")]
    assert_summarises(window.panel("Latency", service="ads"), "other", other, metrics._BUCKETS)


def test_runs_per_second(window):
    # rate() cannot see the two failures with which a series began.
    expected = {MODEL: 121 / window.seconds, "other": 100 / window.seconds}
    assert window.panel("Runs per second") == pytest.approx(expected, rel=0.005)


def test_failed_runs(window):
    assert window.panel("Failed runs") == pytest.approx({f"{MODEL} ValueError": 6}, rel=0.005)


def test_slow_runs_by_cause(window, runs):
    causes = Counter(run.attributes[CAUSE] for run in runs if CAUSE in run.attributes)
    assert causes["compile"] == 6
    shown = window.panel("Slow runs by cause", service="search")
    assert shown == pytest.approx(dict(causes), rel=0.005)
    assert list(shown.values()) == sorted(shown.values(), reverse=True)
    assert without_zeros(window.panel("Slow runs over time", service="search")) == shown
    assert window.panel("Slow runs over time", cause="compile") == {"compile": 6}


def test_exemplars_lead_to_the_runs_that_they_stand_for(window):
    slow = window.exemplars("Slow runs over time")
    assert "compile" in {labels["infer_slow_cause"] for labels, _ in slow}
    assert all(span.attributes[CAUSE] == labels["infer_slow_cause"] for labels, span in slow)
    assert {span.failed for _, span in window.exemplars("Failed runs")} == {True}
    timed = window.exemplars("Latency", model=MODEL)
    assert "compile" in {span.attributes.get(CAUSE) for _, span in timed}
    assert all(seconds_of(span) <= float(labels["le"]) for labels, span in timed)


def test_time_by_operator_type(window):
    shares = {f"{model} MatMul": 0.75 for model in (MODEL, "other")}
    shares |= {f"{model} Softmax": 0.25 for model in (MODEL, "other")}
    assert window.panel("Time by operator type") == pytest.approx(shares, rel=0.005)
    means = {f"{MODEL} {kind}": nanoseconds / 1e9 for kind, nanoseconds in JOB_NS.items()}
    assert window.panel("Mean time of an operator", model=MODEL) == pytest.approx(means, rel=0.005)


def test_dropped_and_exported_spans(window):
    dropped = without_zeros(window.panel("Dropped spans"))
    assert dropped == pytest.approx({"ads otlp": 100}, rel=0.005)
    exported = {"search otlp": 3 * 123, "search metrics": 2 * 123}
    shown = without_zeros(window.panel("Exported spans", service="search"))
    assert shown == pytest.approx(exported, rel=0.005)


def test_variables(window):
    def options(name, **chosen):
        query = filled(VARIABLES[name]["query"], **chosen)
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        return set(window.prometheus.get(f"label/{label}/values", **{"match[]": selector}))

    assert options("service") - {"chat", "loader"} == {"ads", "search"}
    assert options("model", service="search") == {MODEL}
    ours = [span for span in window.all_spans if span.name == f"infer {MODEL}"]
    assert options("cause", model=MODEL) == {span.attributes.get(CAUSE) for span in ours} - {None}


def test_alerts_rise_on_real_runs(window):
    keys = ("alertname", "job", "infer_slow_cause", "infer_destination")
    alerts = {
        " ".join(filter(None, map(alert["labels"].get, keys))): alert
        for alert in window.prometheus.get("alerts")["alerts"]
    }
    values = {name: float(alert["value"]) for name, alert in alerts.items()}
    # The shift in latency is slow too, and a busy machine can add causes of its own.
    others = {name for name in values if "Slow" in name and "compile" not in name}
    others |= {name for name in values if "Finding" in name}
    assert {name: values[name] for name in values.keys() - others} == pytest.approx(
        {
            "InferenceRunsSlow search compile": 6 / 164,
            "InferenceRunsFailing search": 7 / 164,
            "InferenceSpansDropped ads otlp": 1 / 3,
        }
    )
    link = alerts["InferenceRunsSlow search compile"]["annotations"]["runbook_url"]
    assert link == "docs/troubleshooting.md#compile"


def test_the_latency_alert_sees_a_real_shift(window):
    (group,) = yaml.safe_load((CONFIGS / "alerts.yaml").read_text())["groups"]
    (rule,) = [rule for rule in group["rules"] if rule.get("alert") == "InferenceLatencyRisen"]
    # Half an hour is too long to wait. One second on, the rules had seen only the fast runs.
    query = rule["expr"].replace("offset 30m", f"@ {window.begin + 1}")
    other = sorted((s for s in window.all_spans if s.name == "infer other"), key=lambda s: s.start)
    seen = [seconds_of(span) for span in other[1:]]  # The series began with the first.
    expected = {"ads": mean(seen) / mean(seen[:100])}
    # rate() extrapolates before the first sample, by a little more for one series than another.
    assert window.prometheus.values(query, "job") == pytest.approx(expected, rel=0.2)


def test_the_queries_in_the_docs(window):
    (operators,) = in_docs("promql")  # A new one needs its assertions here.
    query = operators.replace("5m", window.length)
    # Of ads, the cap lets through only the longer job.
    jobs = {"MatMul": 223, "Softmax": 123}
    expected = {kind: jobs[kind] * JOB_NS[kind] / 1e9 / window.seconds for kind in jobs}
    found = window.prometheus.values(query, "infer_operation_type", window.end)
    assert found == pytest.approx(expected, rel=0.005)


@pytest.mark.usefixtures("window")
def test_a_finding_is_shown_and_raises_its_alert_until_it_ends(stack):
    telemetry = stack.process("loader")
    alert = (
        'ALERTS{alertname="InferenceFindingHolds", job="loader", infer_finding_kind="reloading"}'
    )
    for _ in range(20):
        with telemetry.load("m"):
            pass
        serve(telemetry, 1, "m")
    window = stack.window(stack.settle())
    assert window.panel("Findings", service="loader") == {"m reloading": 1}
    eventually(lambda: stack.prometheus.query(alert), "the alert")
    serve(telemetry, 40, "m")
    window = stack.window(stack.settle())
    assert window.panel("Findings", service="loader") == {"m reloading": 0}
    eventually(lambda: not stack.prometheus.query(alert), "the alert to end")


@pytest.mark.usefixtures("window")  # Its runs must be over before these begin.
def test_time_to_first_token_and_for_each_token(stack):
    torch = need_module("torch", "PyTorch")
    need_module("transformers", "transformers")
    model = stack.process("chat").instrument(tiny_gpt2(), name="gpt2")

    def generate(times):
        for _ in range(times):
            tokens = {"min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0}
            model.generate(torch.tensor([[1, 2, 3]]), **tokens)

    generate(1)
    begin = stack.settle()
    generate(5)
    window = stack.window(begin)
    spans = window.spans("generate gpt2", "chat")
    assert len(spans) == 5
    first = [span.attributes["infer.generation.first_token_ns"] / 1e9 for span in spans]
    later = [(seconds_of(span) - wait) / 3 for span, wait in zip(spans, first, strict=True)]
    shown = window.panel("Time to first token")
    assert_summarises(shown, "gpt2", first, metrics._FIRST_TOKEN_BUCKETS)
    assert_summarises(window.panel("Time per output token"), "gpt2", later, metrics._TOKEN_BUCKETS)
    steps = {"gpt2 prefill": 5 / window.seconds, "gpt2 decode": 15 / window.seconds}
    assert window.panel("Runs per second", service="chat") == pytest.approx(steps, rel=0.005)
