"""The real Collector and Jaeger, on free loopback ports, running the files that we ship."""

import json
import socket
import subprocess
import time

import numpy as np
import requests

from support.needs import need
from support.processes import ROOT
from support.receivers import free_port

CONFIGS = ROOT / "collector-config"
PROTOCOLS = ["http/protobuf", "grpc"]


def eventually(condition, what):
    """The first true value of `condition`. The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def minilm_inputs(token=100, length=16):
    ids = np.full((1, length), token, np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def built(name):
    path = ROOT / ".cache" / "services" / name
    need(path.exists(), f"{name}, which `make test-services` provides")
    return path


class Service:
    ready_line = "Everything is ready"

    def __init__(self, program, arguments, folder, ports, variables):
        path = built(program)
        self.ports = {}
        for name in ports:
            while (port := free_port()) in self.ports.values():
                pass
            self.ports[name] = port
        self._program, self._arguments = path, arguments
        # Nothing is inherited, so no variable or proxy of the developer's can redirect it.
        self._env = {name: str(value) for name, value in {**self.ports, **variables}.items()}
        self._log = folder / f"{program}-{port}.log"
        self._process = None

    @property
    def log(self):
        return self._log.read_text()

    def validate(self):
        command = [self._program, "validate", *self._arguments]
        return subprocess.run(command, env=self._env, capture_output=True, text=True, timeout=60)

    def start(self):
        with self._log.open("w") as log:
            command = [self._program, *self._arguments]
            self._process = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)
        eventually(self._ready, f"{self._program.name} to start")
        return self

    def _ready(self):
        assert self._process.poll() is None, self.log
        return self.ready_line in self.log and all(map(_listening, self.ports.values()))

    @property
    def pid(self):
        return self._process.pid

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        if self._process is not None:
            # pytest shows these if the test failed.
            print(*(line for line in self.log.splitlines() if "\tinfo\t" not in line), sep="\n")


class Collector(Service):
    def __init__(self, folder, *files, overlay=None, **variables):
        quiet = {"service::telemetry::metrics::level": "none"}  # They would take port 8888.
        arguments = [f"--config={CONFIGS / file}" for file in files]
        arguments.append(f"--config=yaml:{json.dumps({**quiet, **(overlay or {})})}")
        ports = ["OTLP_GRPC_PORT", "OTLP_HTTP_PORT", "PROMETHEUS_PORT"]
        super().__init__("otelcol", arguments, folder, ports, variables)

    def settings(self, protocol="http/protobuf"):
        port = self.ports["OTLP_GRPC_PORT" if protocol == "grpc" else "OTLP_HTTP_PORT"]
        return {"otlp_endpoint": f"http://127.0.0.1:{port}", "otlp_protocol": protocol}

    def metrics(self):
        answer = requests.get(
            f"http://127.0.0.1:{self.ports['PROMETHEUS_PORT']}/metrics", timeout=30
        )
        answer.raise_for_status()
        return answer.text


class Jaeger(Service):
    def __init__(self, folder):
        ports = ["JAEGER_OTLP_PORT", "JAEGER_UI_PORT", "JAEGER_QUERY_PORT"]
        arguments = [f"--config={CONFIGS / 'jaeger.yaml'}"]
        super().__init__("jaeger", arguments, folder, ports, {})
        self.endpoint = f"127.0.0.1:{self.ports['JAEGER_OTLP_PORT']}"

    def trace(self, trace_id, spans):
        """The trace as the UI gets it, once it has so many spans."""
        url = f"http://127.0.0.1:{self.ports['JAEGER_UI_PORT']}/api/traces/{trace_id}"

        def whole():
            found = requests.get(url, timeout=30).json()["data"]
            return found and len(found[0]["spans"]) >= spans and found[0]

        return eventually(whole, f"{spans} spans in Jaeger")
