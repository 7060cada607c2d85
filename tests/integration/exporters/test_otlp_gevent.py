"""Under gevent our worker is a greenlet, so a request must never hold the hub."""

import pytest

from support.needs import need_module
from support.processes import run_program, start_program


@pytest.mark.parametrize(
    ("server", "how"),
    [("http", ""), ("grpc_receiver", ""), ("grpc_receiver", "with gRPC's own support")],
)
def test_inference_goes_on_while_a_request_waits(request, monkeypatch, server, how):
    need_module("gevent", "gevent")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "20")
    receiver, heard = request.getfixturevalue(server), []

    def answer_once_it_has_run(call):
        """Answer only once the program has shown that it runs during the request."""
        program.stdin.write("go\n")
        program.stdin.flush()
        heard.append(program.stdout.readline())
        return b"" if receiver.protocol == "grpc" else call.reply(200)

    receiver.script.append(answer_once_it_has_run)
    arguments = receiver.endpoint, receiver.protocol, how
    with start_program("exporters/gevent_request_waits.py", *arguments) as program:
        try:
            program.wait(120)
        finally:
            program.kill()
        assert heard == ["ran\n"]
        assert program.stdout.read() == "True\n"
    # A request that held the hub would have timed out, and its spans would have come again.
    assert len(receiver.spans) == 2


def test_a_forked_child_does_not_go_on_with_its_parents_request(http):
    need_module("gevent", "gevent")
    http.script.append(lambda request: request.reply(503, headers={"Retry-After": "1"}))
    result = run_program("exporters/gevent_fork.py", http.endpoint)
    assert "Traceback" not in result.stderr
    assert sorted(span.name for span in http.spans) == ["infer child", "infer parent"]


def test_runs_in_the_hubs_thread_pool_arrive_and_never_deadlock(http):
    need_module("gevent", "gevent")
    assert run_program("exporters/gevent_thread_pool.py", http.endpoint).stdout == "True\n"
    assert len(http.spans) == 16_000
