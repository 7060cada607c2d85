"""The standard variables for the resource, the sampler and the limits, for spans of our own."""

import os

import pytest
from opentelemetry import context, propagate
from opentelemetry.sdk.trace import SpanLimits
from opentelemetry.trace import SpanContext, TraceState

import otel_infer as oi
from otel_infer._setup.providers import LIMITS, standard_limits
from support.inference import infer
from support.spans import named, tree


@pytest.fixture
def export(configure, monkeypatch):
    def with_variables(variables, **arguments):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with monkeypatch.context() as patch:
            # Other threads would see a change, however brief.
            for function in ("putenv", "unsetenv"):
                patch.setattr(os, function, lambda name, *_: pytest.fail(f"{name} was changed"))
            telemetry = configure(**arguments)
            infer(telemetry)
            return telemetry.shutdown()

    return with_variables


def test_a_link_keeps_its_trace_state_and_counts_what_the_limit_cut(configure, http, monkeypatch):
    monkeypatch.setenv("OTEL_LINK_ATTRIBUTE_COUNT_LIMIT", "1")
    other = SpanContext(7, 9, True, trace_state=TraceState([("vendor", "x")]))
    telemetry = configure(**http.settings)
    with telemetry.run("m") as run, run.job(oi.Job("j")) as job:
        for span in (run.span, job):
            span.add_link(other, {"a": 1, "b": 2})
    assert telemetry.flush()
    links = [link for span in http.spans for link in span.raw.links]
    assert [(k.trace_state, k.dropped_attributes_count) for k in links] == [("vendor=x", 1)] * 2


def test_resource_variables(export, http):
    variables = {"OTEL_RESOURCE_ATTRIBUTES": "host.name=mine,team=a%20b", "OTEL_SERVICE_NAME": "s"}
    assert export(variables, **http.settings)
    assert (
        http.spans[1].resource.items()
        >= {"host.name": "mine", "team": "a b", "service.name": "s"}.items()
    )


@pytest.mark.parametrize(
    ("variables", "spans"),
    [
        ({"OTEL_TRACES_SAMPLER": "always_off"}, 0),
        ({"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}, 0),
        ({"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "1"}, 2),
        ({"OTEL_TRACES_EXPORTER": "none"}, 0),
    ],
)
def test_sampler_variables(export, http, variables, spans):
    assert export({"OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint, **variables})
    assert len(http.spans) == spans


@pytest.mark.parametrize("flags", ["00", "01"])
def test_a_remote_parents_decision_and_state_are_followed(export, http, flags):
    headers = {"traceparent": f"00-{7:032x}-{9:016x}-{flags}", "tracestate": "vendor=x"}
    token = context.attach(propagate.extract(headers))
    assert export({}, **http.settings)
    context.detach(token)
    expected = [(f"{7:032x}", "vendor=x", 0x301), (f"{7:032x}", "vendor=x", 0x101)] * int(flags)
    assert [(s.trace_id, s.raw.trace_state, s.raw.flags) for s in http.spans] == expected


def test_limit_variables_hold_for_runs_and_jobs(configure, http, monkeypatch):
    limits = {"ATTRIBUTE_VALUE_LENGTH": 5, "SPAN_ATTRIBUTE_COUNT": 8, "SPAN_EVENT_COUNT": 1}
    limits |= {"SPAN_LINK_COUNT": 0, "EVENT_ATTRIBUTE_COUNT": 1}
    for name, limit in limits.items():
        monkeypatch.setenv(f"OTEL_{name}_LIMIT", str(limit))
    many = {f"key{n}": ["long value"] for n in range(20)}
    telemetry = configure(**http.settings)
    with (
        telemetry.run("long model", attributes=many) as run,
        run.job(oi.Job("j", attributes=many)) as job,
    ):
        for span in (run.span, job) * 2:
            span.add_event("event", many)
            span.add_link(job.get_span_context())
    assert telemetry.flush()
    for span in (named(http.spans, "infer long model"), named(http.spans, "j")):
        assert len(span.attributes) == 8
        assert span.attributes["infer.model.name"] == "long "
        assert span.attributes["key0"] == ["long "]
        assert span.raw.dropped_attributes_count >= 14
        assert [len(event.attributes) for event in span.raw.events] == [1]
        assert span.raw.dropped_events_count == 1
        assert span.raw.dropped_links_count == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_ATTRIBUTE_COUNT_LIMIT", "many"),
        ("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "4k"),
        ("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "many"),
        ("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "-1"),
        ("OTEL_SPAN_EVENT_COUNT_LIMIT", "1.5"),
        pytest.param("OTEL_SPAN_EVENT_COUNT_LIMIT", "9" * 5000, id="too long for int"),
        ("OTEL_SPAN_LINK_COUNT_LIMIT", "none"),
        ("OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT", "-1"),
        ("OTEL_LINK_ATTRIBUTE_COUNT_LIMIT", "-1"),
        ("OTEL_TRACES_SAMPLER", "xray"),
        ("OTEL_TRACES_SAMPLER_ARG", "2"),
        ("OTEL_TRACES_SAMPLER_ARG", "nan"),
        ("OTEL_SDK_DISABLED", "yes"),
    ],
)
def test_a_bad_one_gets_one_warning_and_the_default(export, http, caplog, name, value):
    assert export({"OTEL_TRACES_SAMPLER": "traceidratio", name: value}, **http.settings)
    assert tree(http.spans) == ["infer m", "  a"]
    (warning,) = [record.getMessage() for record in caplog.records if record.name == "otel_infer"]
    assert warning.startswith(f"{name}: ")


@pytest.mark.parametrize("others", ["unset", "empty", "set", "bad"])
@pytest.mark.parametrize("name", LIMITS)
def test_a_bad_limit_gives_what_the_sdk_gives_without_it(monkeypatch, name, others):
    bad = list(LIMITS) if others == "bad" else [name]
    if others in ("empty", "set"):
        for number, other in enumerate(LIMITS):
            if other != name:
                monkeypatch.setenv(other, str(number) if others == "set" else "")
    expected = vars(SpanLimits())
    for variable in bad:
        monkeypatch.setenv(variable, "many")
    assert vars(standard_limits()) == expected


@pytest.mark.parametrize(
    ("sampler", "spans"), [("traceidratio", 2), ("parentbased_traceidratio", 0), ("xray", 0)]
)
def test_a_bad_ratio_does_not_change_whether_the_parent_is_followed(export, http, sampler, spans):
    token = context.attach(propagate.extract({"traceparent": f"00-{7:032x}-{9:016x}-00"}))
    assert export({"OTEL_TRACES_SAMPLER": sampler, "OTEL_TRACES_SAMPLER_ARG": "2"}, **http.settings)
    context.detach(token)
    assert len(http.spans) == spans
