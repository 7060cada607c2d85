"""The entry point: a version that it does not know, a bad variable, and the time to shut down."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from otel_infer._auto import instrumentor, vllm_plugin
from otel_infer._runtimes.vllm import compat, patching
from otel_infer._runtimes.vllm.scheduler import TracedScheduler


@pytest.fixture(autouse=True)
def _no_tracer_is_left(monkeypatch):
    monkeypatch.setattr(instrumentor, "_active", {})


@pytest.mark.parametrize("method", compat.SCHEDULER_METHODS)
def test_an_unknown_scheduler_gets_one_warning_and_no_patch(method, monkeypatch, caplog):
    scheduler = compat.SCHEDULER.load()
    renamed = type("Scheduler", (), dict.fromkeys(set(compat.SCHEDULER_METHODS) - {method}))
    monkeypatch.setattr(f"{scheduler.__module__}.Scheduler", renamed)
    monkeypatch.setenv("OTEL_INFER_VLLM", "true")
    for _ in range(2):  # as in the front end, and then in the engine's process
        vllm_plugin.register()
    assert caplog.messages == [f"otel-infer cannot trace vLLM: Scheduler has no {method}"]
    assert "__init__" not in vars(renamed)


def test_a_bad_variable_is_named(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_INFER_VLLM", "perhaps")
    vllm_plugin.register()
    assert "OTEL_INFER_VLLM" in caplog.text
    assert os.environ["OTEL_INFER_VLLM"] == "false"


@pytest.mark.parametrize(("asked", "given"), [(0, 5), (30, 30), (None, None)])
def test_the_engines_process_gets_time_to_send_its_spans(asked, given):
    from vllm.v1.engine.utils import get_engine_process_shutdown_timeout

    assert get_engine_process_shutdown_timeout(asked, asked) == given


@pytest.mark.parametrize(
    ("error", "ended"), [(MemoryError, "end_all"), (KeyboardInterrupt, "end_steps")]
)
def test_an_interruption_ends_the_steps_and_a_failure_their_requests_too(error, ended):
    traced = Mock(spec=TracedScheduler)
    core = SimpleNamespace(scheduler=SimpleNamespace(_otel_infer=traced))
    with pytest.raises(error):
        patching._reporting_failure(Mock(side_effect=error))(core)
    assert [name for name, *_ in traced.method_calls] == [ended]
