"""OTLP receivers on loopback that keep what they are sent, and can be told to misbehave."""

import base64
import gzip
import json
import socket
import threading
import zlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.spans import spans_of

_UNPACK = {"gzip": gzip.decompress, "deflate": zlib.decompress, None: bytes}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def request_from_json(text, request_type=ExportTraceServiceRequest):
    def with_base64_ids(fields):
        for key in fields.keys() & {"traceId", "spanId", "parentSpanId"}:
            fields[key] = base64.b64encode(bytes.fromhex(fields[key])).decode()
        return fields

    return ParseDict(json.loads(text, object_hook=with_base64_ids), request_type())


class Receiver:
    """Each function in `script` answers one request in place of accepting it."""

    def __init__(self):
        self.bodies = []
        self.headers = []
        self.metrics = []  # requests
        self.takes_metrics = True
        self.script = deque()
        self.attempts = 0
        self.open = threading.Event()  # cleared, it stalls every request
        self.open.set()

    @property
    def spans(self):
        return [
            s for body in self.bodies for s in spans_of(ExportTraceServiceRequest.FromString(body))
        ]

    @property
    def settings(self):
        return {"otlp_endpoint": self.endpoint, "otlp_protocol": self.protocol}

    def _next_answer(self, headers):
        self.attempts += 1
        self.headers.append({name.lower(): value for name, value in headers})
        self.open.wait(60)
        return self.script.popleft() if self.script else None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open.set()
        self.stop()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        receiver = self.server.receiver
        length = int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        if len(body) < length:
            return  # The sender ended in the middle of its request, which no server would accept.
        is_json = self.headers["Content-Type"] == "application/json"
        if self.path.endswith("/v1/metrics"):
            read = partial(request_from_json, request_type=ExportMetricsServiceRequest)
            read = read if is_json else ExportMetricsServiceRequest.FromString
            receiver.metrics.append(read(_UNPACK[self.headers["Content-Encoding"]](body)))
            self.reply(200 if receiver.takes_metrics else 404)
            return
        receiver.paths.append(self.path)
        if answer := receiver._next_answer(self.headers.items()):
            answer(self)
            return
        if len(body) > receiver.most_bytes:
            self.reply(413)
            return
        body = _UNPACK[self.headers["Content-Encoding"]](body)
        if is_json:
            body = request_from_json(body).SerializeToString()
        receiver.bodies.append(body)
        self.reply(200)

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Type": "application/x-protobuf", **dict(headers)}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        pass  # Clients that hang up are part of the tests.


class HttpReceiver(Receiver):
    protocol = "http/protobuf"

    def __init__(self, port=0, tls=None, most_bytes=2**22):
        super().__init__()
        self.paths, self.most_bytes = [], most_bytes
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.receiver = self
        if tls:
            self._server.socket = tls.server_context().wrap_socket(
                self._server.socket, server_side=True
            )
        self.endpoint = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class GrpcReceiver(Receiver):
    protocol = "grpc"

    def __init__(self, port=0, tls=None, most_bytes=2**22):
        super().__init__()
        methods = {"Export": grpc.unary_unary_rpc_method_handler(self._export)}
        service = "opentelemetry.proto.collector.trace.v1.TraceService"
        handler = grpc.method_handlers_generic_handler(service, methods)
        methods = {"Export": grpc.unary_unary_rpc_method_handler(self._export_metrics)}
        service = "opentelemetry.proto.collector.metrics.v1.MetricsService"
        of_metrics = grpc.method_handlers_generic_handler(service, methods)
        limit = [("grpc.max_receive_message_length", most_bytes)]
        self._server = grpc.server(ThreadPoolExecutor(4), [handler, of_metrics], options=limit)
        address = f"127.0.0.1:{port}"
        if tls:
            port = self._server.add_secure_port(address, tls.server_credentials())
        else:
            port = self._server.add_insecure_port(address)
        self.endpoint = f"http{'s' * bool(tls)}://127.0.0.1:{port}"
        self._server.start()

    def _export_metrics(self, body, context):
        self.metrics.append(ExportMetricsServiceRequest.FromString(body))
        if not self.takes_metrics:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "unknown service")
        return b""

    def _export(self, body, context):
        if answer := self._next_answer(context.invocation_metadata()):
            return answer(context)
        self.bodies.append(body)
        return b""

    def stop(self):
        self._server.stop(0).wait()
