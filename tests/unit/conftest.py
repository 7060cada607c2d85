"""Keeps these tests quick: one that starts a process belongs in `tests/integration`."""

import sys

import pytest

_STARTING = {"subprocess.Popen", "os.posix_spawn", "os.fork", "os.system"}
_started = []
sys.addaudithook(lambda event, _: _started.append(event) if event in _STARTING else None)


@pytest.fixture(autouse=True)
def _no_process_is_started():
    _started.clear()
    yield
    assert not _started, "a unit test started a process"
