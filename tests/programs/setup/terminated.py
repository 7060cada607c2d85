"""A service that meets SIGTERM. After its endpoint and route, each argument names a step."""

import sys

if "under_gevent" in sys.argv:
    sys.argv.remove("under_gevent")
    __import__("gevent.monkey").monkey.patch_all()

import faulthandler
import multiprocessing
import os
import signal
import time
from pathlib import Path

from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import otel_infer as oi


def configure(endpoint, route):
    if route == "direct":
        return oi.configure(otlp_endpoint=endpoint)
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    provider, exporter = TracerProvider(), OTLPSpanExporter(f"{endpoint}/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
    if route == "replay":
        provider.add_span_processor(SpanProcessor())
    return oi.configure(tracer_provider=provider)


def serve(runs=100):
    for _ in range(runs):
        with telemetry.run("m"):
            pass


def end_a_span_of_its_own():
    telemetry._provider.get_tracer("app").start_span("own").end()


def serve_in_a_pool():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(serve, [10] * 10)


def wait():
    print(flush=True)
    for _ in range(6000):  # A signal that comes just before a sleep is handled only after it.
        time.sleep(0.1)


def check_that_python_sees_the_default():
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def let_the_worker_tick():
    time.sleep(0.3)


def keep_the_gil():
    print(flush=True)
    sum(range(10**15))


def signal_itself():
    os.kill(os.getpid(), signal.SIGTERM)
    print("alive", flush=True)


def install_a_handler():
    assert signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)) is signal.SIG_DFL


def install_a_chaining_handler():
    faulthandler.register(signal.SIGTERM, chain=True)


def print_metrics():
    from opentelemetry import metrics
    from opentelemetry.sdk.metrics import MeterProvider, export

    reader = export.PeriodicExportingMetricReader(export.ConsoleMetricExporter(), 600_000)
    metrics.set_meter_provider(MeterProvider([reader]))


def is_caught():
    lines = Path("/proc/self/status").read_text().splitlines()
    (mask,) = [int(line.split()[1], 16) for line in lines if line.startswith("SigCgt")]
    return bool(mask & (1 << (signal.SIGTERM - 1)))


def check_when_it_is_caught():
    assert not is_caught(), "before a run"
    serve()
    assert is_caught()
    if os.fork() == 0:
        os._exit(is_caught())
    assert os.wait()[1] == 0, "in an idle child"
    assert telemetry.shutdown()
    assert not is_caught(), "after shutdown"


telemetry = configure(*sys.argv[1:3])
for step in sys.argv[3:]:
    globals()[step]()
