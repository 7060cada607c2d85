"""A process that is out of threads or memory goes on without tracing."""

import errno
import threading

import pytest

import otel_infer as oi
from support.inference import infer


@pytest.mark.parametrize(
    "error",
    [RuntimeError("can't start new thread"), MemoryError(), OSError(errno.ENOMEM, "no memory")],
    ids=repr,
)
def test_without_threads_or_memory_tracing_is_off(configure, http, monkeypatch, caplog, error):
    def refuse(_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        telemetry = configure(**http.settings)
        infer(telemetry)
    assert telemetry.shutdown()
    assert http.spans == []
    (message,) = caplog.messages
    assert "tracing is off" in message


def test_another_fault_of_configure_is_still_raised(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        oi.configure()
