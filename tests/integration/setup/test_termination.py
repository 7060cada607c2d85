"""On SIGTERM the queued spans arrive, and the process dies of its signal whatever it is doing."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from support.needs import need, need_module
from support.processes import run_program, start_program

pytestmark = pytest.mark.usefixtures("native")

SERVICE = "setup/terminated.py"
each_route = pytest.mark.parametrize("route", ["direct", "stock", "replay"])


@pytest.fixture(autouse=True)
def _on_linux():
    need(sys.platform == "linux", "Linux")


@contextmanager
def terminated(http, *steps, route="direct"):
    """Send the signal once the service has printed a line."""
    with start_program(SERVICE, http.endpoint, route, *steps, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            process.terminate()
            process.wait(60)
            yield process
        finally:
            process.kill()


@pytest.mark.alone
@each_route
def test_the_spans_arrive(http, route):
    steps = "serve", "check_that_python_sees_the_default", "wait"
    with terminated(http, *steps, route=route) as process:
        assert process.returncode == -15
        assert process.stderr.read() == ""
        assert len(http.spans) == 100


@pytest.mark.alone
def test_under_gevent_the_providers_spans_arrive_too(http):
    need_module("gevent", "gevent")
    steps = "under_gevent", "serve", "end_a_span_of_its_own", "wait"
    with terminated(http, *steps, route="stock") as process:
        assert process.returncode == -15
        assert len(http.spans) == 101


@pytest.mark.alone
def test_a_program_that_signals_itself_goes_no_further(http):
    result = run_program(SERVICE, http.endpoint, "direct", "serve", "signal_itself", check=False)
    assert result.returncode == -15
    assert result.stdout == ""
    assert len(http.spans) == 100


def test_a_native_call_that_keeps_the_gil_does_not_keep_the_process_alive(http):
    with terminated(http, "serve", "keep_the_gil") as process:
        assert process.returncode == -15


@pytest.mark.alone
@each_route
def test_a_stalled_receiver_does_not_either_and_the_loss_is_logged(http, route):
    http.open.clear()
    with terminated(http, "serve", "wait", route=route) as process:
        assert process.returncode == -15
        assert "had not" in process.stderr.read()


@pytest.mark.parametrize("steps", [("serve", "install_a_handler"), ("install_a_handler", "serve")])
def test_the_programs_own_handler_is_left_alone_and_sees_the_default(http, steps):
    with terminated(http, *steps, "let_the_worker_tick", "wait") as process:
        assert process.returncode == 7
        assert len(http.spans) == 100


@pytest.mark.alone
@each_route
def test_the_workers_of_a_pool_deliver_as_it_is_left(http, route):
    run_program(SERVICE, http.endpoint, route, "serve_in_a_pool")
    assert len(http.spans) == 100


def test_nothing_is_caught_before_a_run_in_an_idle_child_or_after_shutdown(http):
    run_program(SERVICE, http.endpoint, "direct", "check_when_it_is_caught")


@pytest.mark.alone
def test_the_metrics_arrive_too(http):
    with terminated(http, "print_metrics", "serve", "wait") as process:
        assert '"count": 100' in process.stdout.read()


def test_a_handler_that_passes_the_signal_on_does_not_keep_the_process_alive(http):
    with terminated(http, "serve", "install_a_chaining_handler", "wait") as process:
        assert process.returncode == -15
