"""Each span is exported once, whether the process forks or exits."""

import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from support.processes import PROGRAMS, run_program, start_program
from support.spans import tree


@pytest.mark.parametrize("configured_in", ["parent", "child"])
def test_multiprocessing_children_export_their_own_spans_once(receiver, tmp_path, configured_in):
    arguments = receiver.endpoint, receiver.protocol, tmp_path / "t.json", configured_in
    run_program("setup/multiprocessing_children.py", *arguments)
    assert tree(receiver.spans) == ["infer parent", "  a"] * 2 + ["infer child", "  a"] * 2
    slices = [[e for e in json.loads(f.read_text()) if e["ph"] == "X"] for f in tmp_path.iterdir()]
    assert sorted(map(len, slices)) == [2, 2, 4]


def test_a_run_that_is_open_at_a_fork_is_the_parents(http):
    run_program("setup/fork_within_a_run.py", http.endpoint)
    assert tree(http.spans) == ["infer m", "  a", "    infer child"]


def test_forks_in_the_middle_of_exports_hang_nothing_and_repeat_nothing(receiver):
    run_program("setup/forks_during_exports.py", receiver.endpoint, receiver.protocol)
    assert sorted(tree(receiver.spans)) == ["infer child"] * 10 + ["infer parent"] * 10


def test_gunicorns_preloaded_workers_export_once_and_share_no_file(receiver, tmp_path):
    environment = {f"OTEL_INFER_{name.upper()}": value for name, value in receiver.settings.items()}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        options = ["--preload", "-w", "3", "--max-requests", "10"]
        options += ["--pythonpath", PROGRAMS / "setup", "-b", f"fd://{listener.fileno()}"]
        with subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "gunicorn_app:app"],
            cwd=tmp_path,
            env={**os.environ, **environment, "HOME": str(tmp_path)},
            pass_fds=[listener.fileno()],
        ) as server:
            try:
                with ThreadPoolExecutor(3) as pool:
                    served = list(pool.map(lambda _: requests.get(url, timeout=60).text, range(40)))
            finally:
                server.terminate()

    assert len(set(served)) >= 4
    assert sorted(tree(receiver.spans)) == sorted(
        ["load m", *["infer m"] * 40, *(f"  {s}" for s in served)]
    )
    assert len({span.trace_id for span in receiver.spans}) == 41
    assert set(json.loads((tmp_path / "e.json").read_text())["cpu"]) == set(served)
    traces = [json.loads(file.read_text()) for file in tmp_path.glob("t.*json")]
    assert sorted(
        e["name"] for events in traces for e in events if e.get("cat") == "job"
    ) == sorted(served)


def test_exit_does_not_wait_for_ever_on_a_stalled_receiver(receiver):
    receiver.open.clear()
    arguments = receiver.endpoint, receiver.protocol
    variables = {"OTEL_EXPORTER_OTLP_TIMEOUT": "900000"}
    result = run_program("setup/exit_without_a_flush.py", *arguments, env=variables)
    assert "1 spans were not delivered by shutdown" in result.stderr
    assert receiver.bodies == []  # It left while the receiver was still stalled.


def test_a_fork_during_a_stalled_grpc_request_leaves_both_able_to_export(grpc_receiver):
    def stall(call):
        ended = threading.Event()
        call.add_callback(ended.set)
        print(file=program.stdin, flush=True)
        ended.wait(60)

    grpc_receiver.script.append(stall)
    with start_program("setup/fork_during_a_grpc_request.py", grpc_receiver.endpoint) as program:
        try:
            assert program.wait(100) == 0
        finally:
            program.kill()
    assert sorted(tree(grpc_receiver.spans)) == ["infer child", "infer parent"]


def test_closing_our_channel_does_not_shut_grpc_down_where_a_fork_could_meet_it(grpc_receiver):
    run_program("setup/grpc_threads.py", grpc_receiver.endpoint)
    assert tree(grpc_receiver.spans) == ["infer m"]


@pytest.mark.parametrize("setup", ["configure", "capture"])
def test_setting_up_does_not_make_a_provider_deadlock_in_a_forked_child(setup):
    assert run_program("setup/fork_after_setting_up.py", setup).stdout == "0\n"


def test_at_exit_jobs_reach_a_provider_that_was_made_after_us(http):
    run_program("setup/late_provider.py", f"{http.endpoint}/v1/traces")
    assert tree(http.spans) == ["infer m", "  a"]
