"""An OTLP/HTTP receiver in a process of its own, so that its CPU is not counted."""

import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, ClassVar

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class _Counting(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    bodies: ClassVar[list[bytes]] = []

    def do_POST(self) -> None:
        # Decoded only when counted, so as not to take a core from the measured process.
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.startswith("/refuse"):
            self._reply(b"", 503)
            return
        if self.path != "/v1/metrics":
            self.bodies.append(body)
        self._reply(b"")

    def do_GET(self) -> None:
        spans = 0
        while self.bodies:
            request = ExportTraceServiceRequest.FromString(self.bodies.pop())
            spans += sum(len(s.spans) for r in request.resource_spans for s in r.scope_spans)
        self._reply(b"%d" % spans)

    def _reply(self, body: bytes, status: int = 200) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


class Receiver:
    def __init__(self, port: int) -> None:
        self.endpoint = f"http://127.0.0.1:{port}"

    def take_count(self) -> int:
        """The spans that arrived since the last call."""
        with urllib.request.urlopen(self.endpoint) as response:
            return int(response.read())

    def expect(self, spans: int) -> None:
        if (arrived := self.take_count()) != spans:
            raise SystemExit(f"{arrived} spans arrived, not {spans}: the measurement is void")


@contextmanager
def running_receiver() -> Iterator[Receiver]:
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            yield Receiver(int(process.stdout.readline()))
        finally:
            process.kill()


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Counting)
    print(server.server_port, flush=True)
    server.serve_forever()
