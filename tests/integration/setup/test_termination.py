"""On SIGTERM the queued spans arrive, and the process dies of its signal whatever it is doing."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager

import pytest

from support.needs import need
from support.processes import python

pytestmark = pytest.mark.usefixtures("native")

SERVE = """
import logging, multiprocessing, os, signal, sys, time
import otel_infer as oi
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

endpoint, route = sys.argv[1:3]
provider = None
if route != "direct":
    provider = TracerProvider()
    exporter = OTLPSpanExporter(f"{endpoint}/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
    if route == "replay":
        provider.add_span_processor(SpanProcessor())
telemetry = oi.configure(tracer_provider=provider, otlp_endpoint=None if provider else endpoint)

def serve(runs=100):
    for _ in range(runs):
        with telemetry.run("m"):
            pass
"""
each_route = pytest.mark.parametrize("route", ["direct", "stock", "replay"])


@pytest.fixture(autouse=True)
def _on_linux():
    need(sys.platform == "linux", "Linux")


@contextmanager
def terminated(code, http, route="direct"):
    """Sends the signal once the program has printed a line."""
    command = sys.executable, "-u", "-c", SERVE + textwrap.dedent(code), http.endpoint, route
    with subprocess.Popen(command, stdout=-1, stderr=-1, text=True) as process:
        try:
            assert process.stdout.readline()
            process.terminate()
            process.wait(60)
            yield process
        finally:
            process.kill()


@pytest.mark.alone
@each_route
def test_the_spans_arrive(http, route):
    with terminated(
        "serve(); print(signal.getsignal(15).name); time.sleep(600)", http, route
    ) as one:
        assert (one.returncode, one.stderr.read(), len(http.spans)) == (-15, "", 100)


@pytest.mark.alone
def test_a_program_that_signals_itself_goes_no_further(http):
    code = SERVE + "serve(); os.kill(os.getpid(), 15); print('alive', flush=True)"
    result = python(code, http.endpoint, "direct", check=False)
    assert (result.returncode, result.stdout, len(http.spans)) == (-15, "", 100)


def test_a_native_call_that_keeps_the_gil_does_not_keep_the_process_alive(http):
    with terminated("serve(); print(); sum(range(10**15))", http) as process:
        assert process.returncode == -15


@pytest.mark.alone
@each_route
def test_a_stalled_receiver_does_not_either_and_the_loss_is_logged(http, route):
    http.open.clear()
    with terminated("serve(); print(); time.sleep(600)", http, route) as process:
        assert (process.returncode, "had not" in process.stderr.read()) == (-15, True)


@pytest.mark.parametrize("order", ["serve(); install()", "install(); serve()"])
def test_the_programs_own_handler_is_left_alone_and_sees_the_default(http, order):
    code = f"""
        def install():
            assert signal.signal(15, lambda *_: sys.exit(7)) is signal.SIG_DFL
        {order}; time.sleep(0.3); print(); time.sleep(600)
    """
    with terminated(code, http) as process:
        assert (process.returncode, len(http.spans)) == (7, 100)


@pytest.mark.alone
@each_route
def test_the_workers_of_a_pool_deliver_as_it_is_left(http, route):
    code = """
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(serve, [10] * 10)
"""
    python(SERVE + code, http.endpoint, route)
    assert len(http.spans) == 100


def test_nothing_is_caught_before_a_run_in_an_idle_child_or_after_shutdown(http):
    code = """
def is_caught():
    (line,) = [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
    return int(line.split()[1], 16) >> signal.SIGTERM - 1 & 1

print(is_caught(), serve() or is_caught(), flush=True)
if os.fork() == 0:
    os._exit(is_caught())
print(os.wait()[1], telemetry.shutdown(), is_caught())
"""
    assert python(SERVE + code, http.endpoint, "direct").stdout == "0 1\n0 True 0\n"


@pytest.mark.alone
def test_the_metrics_arrive_too(http):
    code = """
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider, export

        reader = export.PeriodicExportingMetricReader(export.ConsoleMetricExporter(), 600_000)
        metrics.set_meter_provider(MeterProvider([reader]))
        serve(); print(); time.sleep(600)
    """
    with terminated(code, http) as process:
        assert '"count": 100' in process.stdout.read()


def test_a_handler_that_passes_the_signal_on_does_not_keep_the_process_alive(http):
    code = "serve(); import faulthandler as f; f.register(15, chain=True); print(); time.sleep(600)"
    with terminated(code, http) as process:
        assert process.returncode == -15
