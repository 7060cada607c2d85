"""examples/batching.py, under concurrent requests."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import requests

from support.needs import need_module
from support.processes import ROOT
from support.receivers import free_port
from support.spans import links_of

pytestmark = pytest.mark.once

REQUESTS = 24


@contextmanager
def serving(endpoint, folder):
    port = free_port()
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "100"}
    command = [sys.executable, ROOT / "examples" / "batching.py", str(port)]
    with subprocess.Popen(command, cwd=folder, env=os.environ | variables) as server:
        try:
            url, is_up = f"http://127.0.0.1:{port}", False
            while not is_up:
                assert server.poll() is None
                time.sleep(0.2)
                with suppress(requests.ConnectionError):
                    is_up = requests.get(f"{url}/health", timeout=60).ok
            yield url
        finally:
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def test_each_sampled_request_shows_its_wait_and_leads_to_its_batch(http, tmp_path):
    need_module("litserve", "LitServe")

    def embed(number):
        headers = {"traceparent": f"00-{number:032x}-{number:016x}-0{number % 2}"}
        body = {"text": "fox " * number}
        return len(requests.post(f"{url}/predict", json=body, headers=headers, timeout=60).json())

    def arrived(prefix):
        return [span for span in http.spans if span.name.startswith(prefix)]

    def is_complete():
        sizes = [span.attributes["infer.batch.size"] for span in arrived("batch ")]
        return sum(sizes) == REQUESTS == 2 * len(arrived("batched")) == 2 * len(arrived("POST"))

    with serving(http.endpoint, tmp_path) as url, ThreadPoolExecutor(REQUESTS) as pool:
        assert list(pool.map(embed, range(1, REQUESTS + 1))) == [384] * REQUESTS
        deadline = time.monotonic() + 60
        while not is_complete():
            assert time.monotonic() < deadline, [span.name for span in http.spans]
            time.sleep(0.1)

    runs = {run.span_id: run for run in arrived("infer minilm")}
    assert len(runs) < REQUESTS
    for number in range(1, REQUESTS + 1, 2):
        (request,) = [span for span in arrived("POST") if span.parent_id == f"{number:016x}"]
        (waited,) = [span for span in http.spans if span.parent_id == request.span_id]
        ((_, run_id),) = links_of(waited)
        run = runs[run_id]
        assert waited.name == "batched minilm"
        assert (request.trace_id, request.span_id) in links_of(run)
        assert int(run.trace_id, 16) > REQUESTS
        assert waited.attributes["infer.batch.size"] == run.attributes["infer.batch.size"]
        assert request.start <= waited.start
        assert 0 < waited.attributes["infer.queue.duration_ns"] <= run.start - waited.start
