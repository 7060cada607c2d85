"""`run`, `doctor` and `profile` on llama.cpp, and the example of its page."""

import json
import re
import signal
import subprocess
import sys

import requests

from support.processes import ROOT, cli, error_line, run

TRACE, PARENT = "ab" * 16, "cd" * 8
ONE_THREAD = ["--n_threads", "1", "--n_threads_batch", "1", "--n_ctx", "256"]


def test_the_bundled_server_joins_the_trace_of_each_request(model_file, http):
    command = [sys.executable, "-m", "otel_infer", "run", "--otlp-endpoint", http.endpoint, "--"]
    command += [sys.executable, "-m", "llama_cpp.server", "--model", str(model_file), *ONE_THREAD]
    command += ["--host", "127.0.0.1", "--port", "0", "--verbose", "false"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as server:
        try:
            found = (re.search(r"http://127.0.0.1:\d+", line) for line in server.stderr)
            address = next(filter(None, found))[0]
            headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
            chat = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
            for path, body in (("completions", {"prompt": "Hi"}), ("chat/completions", chat)):
                body |= {"max_tokens": 2, "temperature": 0}
                requests.post(f"{address}/v1/{path}", json=body, headers=headers).raise_for_status()
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate()
    generations = [span for span in http.spans if span.name == "generate smol"]
    assert [(span.trace_id, span.parent_id) for span in generations] == [(TRACE, PARENT)] * 2
    for span in generations:
        assert span.attributes["gen_ai.usage.output_tokens"] == 2
        assert span.attributes["infer.queue.duration_ns"] > 0
    assert {span.trace_id for span in http.spans if span.name == "layer 0"} == {TRACE}


def test_doctor_tries_the_hook():
    assert re.search(r"llama_cpp +[\d.]+, the node hook works", cli("doctor", check=False).stdout)


def test_without_the_hook_a_request_is_still_traced(bare, configure, http, monkeypatch):
    monkeypatch.setenv("OTEL_INFER_NATIVE_HOOKS", "false")
    telemetry = configure(**http.settings)
    telemetry.instrument(bare)("Hi", max_tokens=1)
    assert telemetry.flush()
    spans = {span.name: span for span in http.spans}
    assert spans.keys() == {"generate smol", "infer smol"}
    assert "OTEL_INFER_NATIVE_HOOKS" in spans["infer smol"].attributes["infer.jobs.missing"]


def test_profile_gives_prefill_and_decode_apart(model_file, tmp_path):
    options = "--runs", 2, "--warmup", 1, "--threads", 1, "--dim", "prompt=6", "--dim", "output=3"
    printed = cli("profile", model_file, *options, "--out", tmp_path).stdout
    assert re.search(r"the first token takes .*, and each later one", printed)
    assert "MUL_MAT" in printed
    assert "--tune" not in printed
    events = json.loads((tmp_path / "trace.json").read_text())
    events = events["traceEvents"] if isinstance(events, dict) else events
    kinds = [event["args"]["infer.step.kind"] for event in events if event["name"] == "infer smol"]
    assert kinds == ["prefill", "decode", "decode"] * 2


def test_profile_refuses_what_it_cannot_do(tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(b"GGUF, but no more")
    assert "cannot load" in error_line("profile", path, "--out", tmp_path)
    assert "--sweep threads" in error_line("profile", path, "--tune", "--out", tmp_path)


def test_the_example_of_its_page_runs(model_file, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/llama-cpp.md").read_text(), re.S)
    (tmp_path / "model.gguf").symlink_to(model_file)
    assert "Paris" in run(sys.executable, "-c", example, cwd=tmp_path).stdout
    assert "generate model" in (tmp_path / "trace.json").read_text()
