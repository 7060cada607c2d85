"""Serves one request under a vendor's provider: service.py VENDOR ENDPOINT [OPTIONS as JSON].

It runs in the vendor's own venv. Without the option `configure`, it does not import otel-infer.
"""

import json
import logging
import os
import sys
from contextlib import nullcontext

VENDOR, ENDPOINT, OPTIONS = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])


def stay_on_loopback(event, arguments):
    """Should a vendor's new release call home, it is stopped before it does."""
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        print(f"{VENDOR} looked up {arguments[0]}", file=sys.stderr, flush=True)
        os._exit(3)


# Each sets the global provider up, and returns what a user of it would put around a request.


def phoenix():
    os.environ.update(PHOENIX_COLLECTOR_ENDPOINT=ENDPOINT, OPENINFERENCE_HIDE_INPUTS="true")
    from openinference.instrumentation import using_session
    from phoenix.otel import register

    register(
        endpoint=f"{ENDPOINT}/v1/traces",
        protocol="http/protobuf",
        batch=OPTIONS.get("batch", False),
        verbose=False,
    )
    return using_session("acme")


def logfire():
    os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"{ENDPOINT}/v1/traces"
    import logfire
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    global reader
    reader = InMemoryMetricReader()
    logfire.configure(
        send_to_logfire=False,
        console=False,
        fleet=False,
        metrics=logfire.MetricsOptions(additional_readers=[reader]),
        advanced=logfire.AdvancedOptions(base_url=ENDPOINT, resource_detectors=[]),
    )
    return logfire.set_baggage(tenant="acme")


def traceloop():
    os.environ.update(
        TRACELOOP_TELEMETRY="false",
        TRACELOOP_METRICS_ENABLED="false",
        TRACELOOP_LOGGING_ENABLED="false",
    )
    from traceloop.sdk import Traceloop
    from traceloop.sdk.instruments import Instruments

    Traceloop.init(
        "service",
        api_endpoint=ENDPOINT,
        telemetry_enabled=False,
        traceloop_sync_enabled=False,
        instruments={Instruments.REQUESTS},
    )
    Traceloop.set_association_properties({"tenant": "acme"})
    return nullcontext()


def ddtrace():
    os.environ.update(
        DD_TRACE_AGENT_URL=ENDPOINT,
        DD_DOGSTATSD_URL=OPTIONS["statsd"],
        DD_TRACE_OTEL_ENABLED="true",
        DD_TRACE_API_VERSION="v0.4",
        DD_SERVICE="service",
        DD_INSTRUMENTATION_TELEMETRY_ENABLED="false",
        DD_REMOTE_CONFIGURATION_ENABLED="false",
        DD_CRASHTRACKING_ENABLED="false",
        DD_TRACE_STATS_COMPUTATION_ENABLED="false",
    )
    import ddtrace.trace  # noqa: F401
    from ddtrace.opentelemetry import TracerProvider
    from opentelemetry import trace

    trace.set_tracer_provider(TracerProvider())
    return nullcontext()


def serve(telemetry):
    from opentelemetry import trace

    tracer = trace.get_tracer("application")

    def step(name):
        with tracer.start_as_current_span(name, attributes={"step": name}):
            pass

    with tracer.start_as_current_span("request"):
        step("before")
        if telemetry is None:
            step("lookup")
        else:
            with telemetry.run("m") as run:
                with run.job(oi.Job("a")) as span:
                    span.set_attribute("input.value", "private")
                    step("lookup")
                for _ in range(OPTIONS.get("jobs", 1)):
                    with run.job(oi.Job("b")):
                        pass
        step("after")
    step("next request")


sys.addaudithook(stay_on_loopback)
logging.basicConfig(format="%(name)s: %(message)s")
set_up, telemetry = globals()[VENDOR], None
if OPTIONS.get("order") != "ours first":
    around = set_up()
if "configure" in OPTIONS:
    import otel_infer as oi

    telemetry = oi.configure(**OPTIONS["configure"])
if OPTIONS.get("order") in ("ours first", "theirs again"):
    around = set_up()
with around:
    serve(telemetry)
if telemetry is not None:
    result = {"flushed": telemetry.flush(60), "metrics": []}
    if VENDOR == "logfire":
        for scope in reader.get_metrics_data().resource_metrics[0].scope_metrics:
            result["metrics"] += [metric.name for metric in scope.metrics]
    print(json.dumps(result))
