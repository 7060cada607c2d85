"""`otel-infer run -- vllm serve`, with its engine in a process of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import requests

from support.processes import ROOT
from support.receivers import HttpReceiver, free_port

PARENT = "00f067aa0ba902b7"
TRACES = {name: f"{number:032x}" for number, name in enumerate(("whole", "dropped", "last"), 1)}
REASONS = "gen_ai.response.finish_reasons"


def complete(url, trace=None, **options):
    headers = {"traceparent": f"00-{TRACES[trace]}-{PARENT}-01"} if trace else {}
    body = {"model": "stand-in", "prompt": "w777 w778 w779", "max_tokens": 4} | options
    stream = "stream" in options
    response = requests.post(f"{url}/v1/completions", json=body, headers=headers, stream=stream)
    response.raise_for_status()
    return response


def wait_until_healthy(server, url, log):
    deadline = time.monotonic() + 900
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(requests.ConnectionError):
            if requests.get(f"{url}/health").ok:
                return
        time.sleep(0.2)
    pytest.fail(f"the server did not start:\n{log.read_text()}")


def wait_for_abort(receiver):
    deadline = time.monotonic() + 120
    while not any(
        s.trace_id == TRACES["dropped"] and REASONS in s.attributes for s in receiver.spans
    ):
        assert time.monotonic() < deadline, "the dropped request has no span"
        time.sleep(0.1)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Serve a few requests, stop the server as an orchestrator would, and return the outcome."""
    from support.vllm_stand_in import OPTIONS, write_model

    folder, port = tmp_path_factory.mktemp("server"), free_port()
    url, log = f"http://127.0.0.1:{port}", folder / "log"
    serve = ["-m", "support.vllm_stand_in", "serve", write_model(folder / "model")]
    serve += [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    serve += ["--enforce-eager", "--host=127.0.0.1", f"--port={port}"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(str(ROOT / n) for n in ("src", "tests"))}
    env["VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"] = "120"  # for a busy machine
    del env["VLLM_ENABLE_V1_MULTIPROCESSING"]
    with HttpReceiver() as receiver, log.open("w") as output:
        run = ["-m", "otel_infer", "run", "--otlp-endpoint", receiver.endpoint]
        run += ["--otlp-protocol", receiver.protocol, "--"]
        command = [sys.executable, *run, sys.executable, *serve]
        server = subprocess.Popen(
            command, env=env, cwd=folder, stdout=output, stderr=output, start_new_session=True
        )
        try:
            wait_until_healthy(server, url, log)
            answer = complete(url, "whole").json()
            complete(url, max_tokens=2)
            with complete(url, "dropped", stream=True, max_tokens=4000) as response:
                next(response.iter_lines())
            wait_for_abort(receiver)
            complete(url, "last")
            server.terminate()
            server.wait(300)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # It leaves children.
            server.wait()
    spans = receiver.spans
    generations = {span.trace_id: span for span in spans if span.name == "generate stand-in"}
    sent = b"".join(receiver.bodies)
    return SimpleNamespace(
        answer=answer, spans=spans, generations=generations, sent=sent, log=log.read_text()
    )


def test_a_request_joins_the_trace_of_its_traceparent(served):
    span = served.generations[TRACES["whole"]]
    assert span.parent_id == PARENT
    assert served.answer["choices"][0]["text"].split() == ["w4", "w5", "w6", "w7"]
    assert span.attributes["gen_ai.usage.input_tokens"] == 3
    assert span.attributes["gen_ai.usage.output_tokens"] == 4
    assert "tracing is disabled" not in served.log


def test_a_request_without_one_is_a_trace_of_its_own(served):
    (span,) = [span for id, span in served.generations.items() if id not in TRACES.values()]
    assert not span.parent_id


def test_a_client_that_hangs_up_aborts_its_request(served):
    assert served.generations[TRACES["dropped"]].attributes[REASONS] == ["abort"]


def test_the_last_spans_are_delivered_as_the_engine_ends(served):
    assert served.generations[TRACES["last"]].attributes[REASONS] == ["length"]


def test_the_workers_model_is_left_alone(served):
    assert {span.name for span in served.spans} == {"generate stand-in", "infer stand-in"}


def test_no_prompt_leaves_the_process(served):
    assert b"generate stand-in" in served.sent
    assert b"w777" not in served.sent
