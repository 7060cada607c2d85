"""Under gevent our worker is a greenlet, so a request must never hold the hub."""

import pytest

from support.needs import need_module
from support.processes import python, start_python

# The receiver answers only once the program has shown that it runs during the request.
PROGRAM = """
    from gevent import monkey
    monkey.patch_all()

    import sys
    from gevent import socket
    import otel_infer

    endpoint, protocol, how = sys.argv[1:]
    if how == "with gRPC's own support":
        from grpc.experimental.gevent import init_gevent
        init_gevent()

    def infer():
        with telemetry.run("m") as run, run.job(otel_infer.Job("a")):
            pass

    telemetry = otel_infer.configure(otlp_endpoint=endpoint, otlp_protocol=protocol)
    infer()
    telemetry.flush(0)
    socket.wait_read(sys.stdin.fileno())
    infer()
    print("ran", flush=True)
    print(telemetry.shutdown(60))
"""


@pytest.mark.parametrize(
    ("server", "how"),
    [("http", ""), ("grpc_receiver", ""), ("grpc_receiver", "with gRPC's own support")],
)
def test_inference_goes_on_while_a_request_waits(request, monkeypatch, server, how):
    need_module("gevent", "gevent")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "20")
    receiver, heard = request.getfixturevalue(server), []

    def answer_once_it_has_run(call):
        program.stdin.write("go\n")
        program.stdin.flush()
        heard.append(program.stdout.readline())
        return b"" if receiver.protocol == "grpc" else call.reply(200)

    receiver.script.append(answer_once_it_has_run)
    with start_python(PROGRAM, receiver.endpoint, receiver.protocol, how) as program:
        try:
            program.wait(120)
        finally:
            program.kill()
        assert (heard, program.stdout.read()) == (["ran\n"], "True\n")
    # A request that held the hub would have timed out, and its spans would have come again.
    assert len(receiver.spans) == 2


def test_a_forked_child_does_not_go_on_with_its_parents_request(http):
    need_module("gevent", "gevent")
    http.script.append(lambda request: request.reply(503, headers={"Retry-After": "1"}))
    result = python(
        """
        from gevent import monkey
        monkey.patch_all()

        import os, sys, time
        import otel_infer

        with otel_infer.configure(otlp_endpoint=sys.argv[1]) as telemetry:
            with telemetry.run("parent"):
                pass
            telemetry.flush(0.3)
            if child := os.fork():
                os.waitpid(child, 0)
            else:
                time.sleep(1.2)  # past the retry
                with telemetry.run("child"):
                    pass
        """,
        http.endpoint,
    )
    assert "Traceback" not in result.stderr
    assert sorted(span.name for span in http.spans) == ["infer child", "infer parent"]


def test_runs_in_the_hubs_thread_pool_arrive_and_never_deadlock(http):
    need_module("gevent", "gevent")
    code = """
        from gevent import monkey; monkey.patch_all()
        import gevent, sys, otel_infer as oi

        def serve():
            for _ in range(2000):
                with telemetry.run("m") as run, run.job(job):
                    pass

        telemetry, job = oi.configure(otlp_endpoint=sys.argv[1]), oi.Job("a")
        pool = gevent.get_hub().threadpool
        gevent.joinall([pool.spawn(serve) for _ in range(4)])
        print(pool.apply(telemetry.flush, [60]))
    """
    assert (python(code, http.endpoint).stdout, len(http.spans)) == ("True\n", 16_000)
