"""Under gevent our worker is a greenlet, so a request must never hold the hub."""

import pytest

from support.needs import need_module
from support.processes import start_python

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
