"""Makes runs on many threads. Its arguments are a trace file and a route.

It prints whether the GIL is on, how many inner jobs were exported, and how many calls were ignored.
"""

import contextvars
import sys
import threading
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
sent = sum(body.count(b"\x2a\x09inner-job") for body in bodies)
sent += sum(span.name == "inner-job" for span in memory.get_finished_spans())
print(sys._is_gil_enabled(), sent, telemetry.stats()["recorder"].dropped)
