import json
import os
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from support.needs import need
from support.processes import ROOT
from support.receivers import HttpReceiver
from support.spans import Span


class _AgentHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v0.4/traces":
            self.server.chunks += msgspec.msgpack.decode(body)
        self.do_GET()

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


class DatadogAgent(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _AgentHandler)
        self.chunks = []
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def spans(self):
        return [
            Span(
                span["resource"],
                span["meta"].get("_dd.p.tid", chunk[0]["meta"].get("_dd.p.tid", "0" * 16))
                + f"{span['trace_id']:016x}",
                f"{span['span_id']:016x}",
                f"{span['parent_id']:016x}" if span.get("parent_id") else "",
                span["start"],
                span["start"] + span["duration"],
                {**span["meta"], **span.get("metrics", {})},
                bool(span.get("error")),
                "",
                {"service.name": span["service"]},
                span,
            )
            for chunk in self.chunks
            for span in [{"meta": {}, **span} for span in chunk]
        ]


@pytest.fixture
def serve(tmp_path):
    """Runs service.py, and gives the spans that its vendor sent."""

    def run(vendor, **options):
        python = ROOT / ".cache" / "vendors" / vendor / "bin" / "python"
        need(python.exists(), "the vendors' packages (make test-vendors)")
        # Nothing else is passed on, so no key or address of the developer's reaches a vendor.
        env = {name: os.environ[name] for name in ("PATH", "OTEL_INFER_CORE") if name in os.environ}
        env.update(HOME=str(tmp_path), PYTHONPATH=str(ROOT / "src"))
        receiver = DatadogAgent() if vendor == "ddtrace" else HttpReceiver()
        with receiver, socket.socket(type=socket.SOCK_DGRAM) as statsd:
            statsd.bind(("127.0.0.1", 0))
            options["statsd"] = f"udp://127.0.0.1:{statsd.getsockname()[1]}"
            service = Path(__file__).with_name("service.py")
            command = [python, service, vendor, receiver.endpoint, json.dumps(options)]
            done = subprocess.run(
                command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=100
            )
        assert done.returncode == 0, done.stderr
        said = json.loads(done.stdout.splitlines()[-1]) if "configure" in options else {}
        return SimpleNamespace(spans=receiver.spans, log=done.stderr.splitlines(), **said)

    return run
