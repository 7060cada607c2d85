"""A real FastAPI service in a process of its own, with default settings, and its clients.

An `App` says what the service does. Its methods that begin with `on_` are its endpoints.
"""

import http.client
import json
import multiprocessing
import os
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import urlencode

import psutil
import uvicorn
from fastapi import FastAPI
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import otel_infer as oi

METRICS_SECONDS = 15


class App:
    """Made in the service's process. `forks` has it serve from a child, as with `--preload`."""

    forks = False

    def __init__(self, telemetry: oi.Telemetry) -> None:
        self.telemetry = telemetry

    async def on_ping(self) -> None:
        pass

    def on_findings(self) -> list[dict[str, str]]:
        self.telemetry.flush()
        return list(map(asdict, self.telemetry.findings()))


def _serve(
    make: Callable[[Any], App], is_traced: bool, listener: socket.socket, endpoint: str
) -> None:
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{endpoint}/v1/traces")))
    exporter = OTLPMetricExporter(f"{endpoint}/v1/metrics")
    meters = MeterProvider([PeriodicExportingMetricReader(exporter, METRICS_SECONDS * 1000)])
    app, api = make(oi.configure(meter_provider=meters) if is_traced else None), FastAPI()
    if app.forks and os.fork():
        os.wait()
    for name in dir(app):
        if name.startswith("on_"):
            api.get(f"/{name.removeprefix('on_')}")(getattr(app, name))
    FastAPIInstrumentor.instrument_app(api, tracer_provider=provider)
    uvicorn.Server(uvicorn.Config(api, log_level="warning", timeout_keep_alive=3600)).run(
        [listener]
    )


class Span(NamedTuple):
    name: str
    start_ns: int
    duration_ns: int
    attributes: dict[str, Any]


class _Collecting(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies[self.path].append(body)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


class Service:
    """Calls the service, from any thread, and holds what it has exported."""

    def __init__(self, port: int, bodies: dict[str, list[bytes]]) -> None:
        self._port, self.bodies = port, bodies
        self._idle: list[http.client.HTTPConnection] = []
        self._chance = random.Random(0)

    def get(self, endpoint: str, trace_id: int = 0, **arguments: object) -> Any:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=600)
        headers = {"traceparent": f"00-{trace_id:032x}-{1:016x}-01"} if trace_id else {}
        connection.request("GET", f"/{endpoint}?{urlencode(arguments)}", headers=headers)
        response = connection.getresponse()
        body = response.read()
        self._idle.append(connection)
        if response.status != 200:
            raise SystemExit(f"/{endpoint} answered {response.status}: the measurement is void")
        return json.loads(body)

    def seconds(self, endpoint: str = "infer") -> float:
        started = time.perf_counter()
        self.get(endpoint)
        return time.perf_counter() - started

    def closed_loop(self, clients: int, requests: int) -> list[float]:
        """Have each client send its next request once the last is answered. Return their times."""
        left, times = iter(range(requests)), list[float]()
        threads = [
            threading.Thread(target=lambda: [times.append(self.seconds()) for _ in left])
            for _ in range(clients)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return times

    @contextmanager
    def poisson(self, per_second: float, endpoint: str = "infer") -> Iterator[list[float]]:
        """Send requests at random moments until the block ends. It gives a list of their times."""
        stop, times, threads = threading.Event(), list[float](), list[threading.Thread]()

        def arrive() -> None:
            due = time.monotonic()
            while not stop.wait(
                (due := due + self._chance.expovariate(per_second)) - time.monotonic()
            ):
                threads.append(
                    threading.Thread(target=lambda: times.append(self.seconds(endpoint)))
                )
                threads[-1].start()

        (arrivals := threading.Thread(target=arrive)).start()
        try:
            yield times
        finally:
            stop.set()
            arrivals.join()
            for thread in threads:
                thread.join()

    def traces(self) -> dict[int, list[Span]]:
        """Return otel-infer's spans, but for those of jobs, by their trace."""
        self.get("findings")
        found: dict[int, list[Span]] = {}
        for body in self.bodies["/v1/traces"]:
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                for scope in resource.scope_spans:
                    for span in scope.spans if scope.scope.name == "otel_infer" else ():
                        values = {pair.key: pair.value for pair in span.attributes}
                        if "infer.operation.type" not in values:
                            plain = {
                                k: getattr(v, v.WhichOneof("value")) for k, v in values.items()
                            }
                            start, end = span.start_time_unix_nano, span.end_time_unix_nano
                            own = found.setdefault(int.from_bytes(span.trace_id), [])
                            own.append(Span(span.name, start, end - start, plain))
        return found


@contextmanager
def running(make: Callable[[Any], App], is_traced: bool = True) -> Iterator[Service]:
    """Start a service. `make` is given its `Telemetry`, or None if it is not traced."""
    collector = ThreadingHTTPServer(("127.0.0.1", 0), _Collecting)
    collector.bodies = {"/v1/traces": [], "/v1/metrics": []}
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    with collector, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        arguments = make, is_traced, listener, f"http://127.0.0.1:{collector.server_port}"
        server = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        server.start()
        service = Service(listener.getsockname()[1], collector.bodies)
        listener.close()  # If the service dies, a request then fails and does not wait.
        try:
            service.get("ping")
            yield service
        finally:
            for process in (*psutil.Process(server.pid).children(recursive=True), server):
                process.kill()
            server.join()
            collector.shutdown()
