"""The exit handlers that we run for a process that would skip them."""

import pytest

from otel_infer._util import process


def test_an_exit_handler_that_raises_does_not_stop_the_others(monkeypatch):
    ran = []
    handlers = [lambda: ran.append("first"), lambda: 1 / 0, lambda: ran.append("last")]
    monkeypatch.setattr(process, "_exit_handlers", dict.fromkeys(handlers))
    monkeypatch.setattr(process, "_fallback_handlers", {})
    with pytest.raises(ZeroDivisionError):
        process.run_exit_handlers()
    assert ran == ["first", "last"]
