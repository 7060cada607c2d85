"""Without the GIL. gRPC has no such build, so `make test-free-threaded` runs this file alone."""

import json
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from otel_infer._verdict.baseline import Baseline
from support.processes import python

pytestmark = pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python"
)

PROGRAM = """
    import contextvars, sys, threading
    from concurrent.futures import ThreadPoolExecutor
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    import otel_infer as oi

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    bodies, memory, provider = [], InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(memory))
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    route = {
        "direct": {"otlp_endpoint": f"http://127.0.0.1:{server.server_port}"},
        "replay": {"tracer_provider": provider},
    }[sys.argv[2]]
    telemetry = oi.configure(**route, detail=oi.Detail(), chrome_trace=sys.argv[1])
    outer, inner, event = oi.Job("outer-job"), oi.Job("inner-job"), oi.register_event("e")

    def work(run):
        with run.job(outer), event:
            for _ in range(9):
                run.begin(inner)
                run.end(inner)

    def serve(_):
        with telemetry.run("m") as run:
            tasks = [workers.submit(contextvars.copy_context().run, work, run) for _ in range(4)]
            for task in tasks:
                task.result()

    with ThreadPoolExecutor(8) as workers, ThreadPoolExecutor(8) as callers:
        list(callers.map(serve, range(400)))
    assert telemetry.shutdown(100)
    sent = sum(body.count(b"\\x2a\\x09inner-job") for body in bodies)
    sent += sum(span.name == "inner-job" for span in memory.get_finished_spans())
    print(sys._is_gil_enabled(), sent, telemetry.stats()["recorder"].dropped)
"""


@pytest.mark.parametrize("route", ["direct", "replay"])
@pytest.mark.parametrize("forced", [{}, {"PYTHON_GIL": "0"}], ids=["by default", "forced"])
def test_the_gil_stays_off_and_threads_lose_nothing(tmp_path, route, forced):
    result = python(PROGRAM, tmp_path / "t.json", route, env={**forced, "no_proxy": "127.0.0.1"})
    assert (result.stdout, result.stderr) == (f"False {400 * 4 * 9} 0\n", "")
    slices = [
        event for event in json.loads((tmp_path / "t.json").read_text()) if event["ph"] == "X"
    ]
    names = {event["args"].get("span_id"): event["name"] for event in slices}
    parents = {names[e["args"]["parent_span_id"]] for e in slices if e["name"] == "inner-job"}
    assert (len(slices), parents) == (400 * (1 + 4 * 11), {"outer-job"})


def test_a_baseline_is_read_while_other_threads_add_to_it():
    baseline = Baseline()

    def judge(_):
        answers = set()
        for _ in range(100_000):
            answers.add(baseline.is_larger_than_usual(1))
            baseline.learn(1, gap_ns=0, slow=False, is_rare=False, is_new=False)
        return answers

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(judge, range(4))) == [{False}] * 4
