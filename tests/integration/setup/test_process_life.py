import json
import os
import random
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

import otel_infer as oi
from otel_infer._util import process
from support.inference import infer
from support.processes import python
from support.spans import tree


@pytest.mark.parametrize("configured_in", ["parent", "child"])
def test_multiprocessing_children_export_their_own_spans_once(receiver, tmp_path, configured_in):
    python(
        """
        import multiprocessing, sys, otel_infer as oi
        _, endpoint, protocol, trace, configured_in = sys.argv

        def configure():
            return oi.configure(otlp_endpoint=endpoint, otlp_protocol=protocol, chrome_trace=trace)

        def infer(telemetry, model):
            with (telemetry or configure()).run(model) as run, run.job(oi.Job("a")):
                pass

        telemetry = configure()
        infer(telemetry, "parent")
        telemetry.flush()  # so that the parent has a connection
        infer(telemetry, "parent")
        inherited = telemetry if configured_in == "parent" else None
        forking = multiprocessing.get_context("fork")
        for _ in range(2):
            child = forking.Process(target=infer, args=(inherited, "child"))
            child.start()
            child.join()
        """,
        *(receiver.endpoint, receiver.protocol, tmp_path / "t.json", configured_in),
    )
    assert tree(receiver.spans) == ["infer parent", "  a"] * 2 + ["infer child", "  a"] * 2
    slices = [[e for e in json.loads(f.read_text()) if e["ph"] == "X"] for f in tmp_path.iterdir()]
    assert sorted(map(len, slices)) == [2, 2, 4]


def test_an_exit_handler_that_raises_does_not_stop_the_others(monkeypatch):
    ran = []
    handlers = [lambda: ran.append("first"), lambda: 1 / 0, lambda: ran.append("last")]
    monkeypatch.setattr(process, "_exit_handlers", dict.fromkeys(handlers))
    monkeypatch.setattr(process, "_stand_ins", {})
    with pytest.raises(ZeroDivisionError):
        process.run_exit_handlers()
    assert ran == ["first", "last"]


def test_a_run_that_is_open_at_a_fork_is_the_parents(http):
    code = """
        import os, sys, otel_infer as oi
        telemetry = oi.configure(otlp_endpoint=sys.argv[1])
        with telemetry.run("m") as run, run.job(oi.Job("a")):
            if os.fork():
                os.wait()
            else:
                with telemetry.run("child"):
                    pass
    """
    python(code, http.endpoint)
    assert tree(http.spans) == ["infer m", "  a", "    infer child"]


def test_forks_in_the_middle_of_exports_hang_nothing_and_repeat_nothing(receiver):
    code = """
        import os, sys, otel_infer as oi
        telemetry = oi.configure(otlp_endpoint=sys.argv[1], otlp_protocol=sys.argv[2])
        for _ in range(10):
            with telemetry.run("parent"):
                pass
            telemetry.flush(0.001)
            if not os.fork():
                with telemetry.run("child"):
                    pass
                os._exit(0 if telemetry.shutdown() else 1)
            assert os.wait()[1] == 0
    """
    python(code, receiver.endpoint, receiver.protocol)
    assert sorted(tree(receiver.spans)) == ["infer child"] * 10 + ["infer parent"] * 10


GUNICORN_APP = """
import os, otel_infer as oi
telemetry = oi.configure(chrome_trace="t.json", exec_time="e.json")
with telemetry.load("m"):
    pass

def app(environ, start_response):
    with telemetry.run("m") as run, run.job(oi.Job(f"on {os.getpid()}")):
        pass
    telemetry.flush()
    start_response("200 OK", [])
    return [b"on %d" % os.getpid()]
"""


def test_gunicorns_preloaded_workers_export_once_and_share_no_file(receiver, tmp_path):
    (tmp_path / "app.py").write_text(GUNICORN_APP)
    environment = {f"OTEL_INFER_{name.upper()}": value for name, value in receiver.settings.items()}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        options = [
            "--preload",
            "-w",
            "3",
            "--max-requests",
            "10",
            "-b",
            f"fd://{listener.fileno()}",
        ]
        with subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "app:app"],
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
    code = """
        import sys, otel_infer as oi
        with oi.configure(otlp_endpoint=sys.argv[1], otlp_protocol=sys.argv[2]).run("m"):
            pass
    """
    result = python(
        code, receiver.endpoint, receiver.protocol, env={"OTEL_EXPORTER_OTLP_TIMEOUT": "900000"}
    )
    assert "1 spans were not delivered by shutdown" in result.stderr
    assert receiver.bodies == []  # It left while the receiver was still stalled.


def test_ids_survive_a_seed_and_leave_the_users_generator_alone(configure, http, tmp_path):
    http.script.append(lambda request: request.reply(503))
    files = {"chrome_trace": tmp_path / "t.json", "exec_time": tmp_path / "e.json"}
    telemetry = configure(**http.settings, **files, detail=oi.Detail(ratio=0.999999))
    for _ in range(5):
        random.seed(0)
        state = random.getstate()
        infer(telemetry)
        assert telemetry.flush()
        assert random.getstate() == state
    assert len({span.trace_id for span in http.spans}) == 5
    assert len({span.span_id for span in http.spans}) == 10


def test_a_fork_during_a_stalled_grpc_request_leaves_both_able_to_export(grpc_receiver):
    code = """
        import os, sys, otel_infer as oi
        telemetry = oi.configure(otlp_endpoint=sys.argv[1], otlp_protocol="grpc")
        with telemetry.run("parent"):
            pass
        telemetry.flush(0.5)
        if not os.fork():
            with telemetry.run("child"):
                pass
            os._exit(0 if telemetry.shutdown() else 1)
        assert (os.wait()[1], telemetry.shutdown()) == (0, True)
    """

    def stall(call):
        ended = threading.Event()
        call.add_callback(ended.set)
        ended.wait(60)

    grpc_receiver.script.append(stall)
    python(code, grpc_receiver.endpoint)
    assert sorted(tree(grpc_receiver.spans)) == ["infer child", "infer parent"]


def test_closing_our_channel_does_not_shut_grpc_down_where_a_fork_could_meet_it(grpc_receiver):
    code = """
        import sys, time, grpc, psutil, otel_infer as oi

        def threads_go():
            time.sleep(1)  # gRPC may shut down on another thread.
            return psutil.Process().num_threads() <= before

        before = psutil.Process().num_threads()
        grpc.insecure_channel(sys.argv[1].removeprefix("http://")).close()
        while not threads_go():
            pass
        telemetry = oi.configure(otlp_endpoint=sys.argv[1], otlp_protocol="grpc")
        with telemetry.run("m"):
            pass
        assert telemetry.shutdown()
        assert not threads_go()
    """
    python(code, grpc_receiver.endpoint)
    assert tree(grpc_receiver.spans) == ["infer m"]


@pytest.mark.parametrize(
    "setup",
    [
        "oi.configure(tracer_provider=(provider := TracerProvider(resource=Resource({}))))",
        "from otel_infer.testing import Capture; kept = Capture(oi.Detail());"
        " import concurrent.futures.thread",
    ],
)
def test_setting_up_does_not_make_a_provider_deadlock_in_a_forked_child(setup):
    code = f"""
        import os, signal
        os.register_at_fork(after_in_child=lambda: signal.alarm(20))
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        import otel_infer as oi

        {setup}
        if os.fork() == 0:
            os._exit(0)
        print(os.wait()[1])
    """
    assert python(code).stdout == "0\n"
