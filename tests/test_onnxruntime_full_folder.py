"""ONNX Runtime says nothing when it cannot write a profile."""

import resource
from contextlib import contextmanager

import pytest

from support.models import reshape_model
from support.sessions import feeds, open_session

LOST = "lacks its jobs or their shapes"


@pytest.fixture(autouse=True, params=[True, False], ids=["hook", "profiler"])
def hooked(request, monkeypatch):
    if request.param:
        request.getfixturevalue("step_hook")
    monkeypatch.setenv("OTEL_INFER_NATIVE_HOOKS", str(request.param))
    return request.param


@pytest.fixture
def telemetry(hooked, configure, http):
    return configure(**http.settings)


@pytest.fixture
def session(telemetry, tmp_path):
    return telemetry.instrument(open_session(reshape_model(tmp_path / "tiny.onnx")))


@contextmanager
def room_for(size):
    """Writes past `size` fail, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("size", [0, 200], ids=["empty", "cut_short"])
def test_a_profile_without_room_is_reported(telemetry, session, http, caplog, size, hooked):
    with room_for(size):
        assert session.run(None, feeds())[0].tolist() == [0, 0, 1, 2]
        telemetry.flush()
    assert caplog.text.count(LOST) == 1
    assert http.spans[0].name == "infer tiny"
    # The hook has the nodes all the same, and only their shapes are lost.
    assert (len(http.spans) > 1, telemetry.stats()["otlp"].dropped) == (hooked, int(not hooked))


def test_a_run_that_fails_before_its_first_node_has_lost_nothing(telemetry, session, caplog):
    with pytest.raises(Exception, match="Unexpected input data type"):
        session.run(None, {**feeds(), "x": feeds()["shape"]})
    assert telemetry.flush()
    assert LOST not in caplog.text
