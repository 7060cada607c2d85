"""The exec-time table across exits, kills and other processes, and with the real onert."""

import importlib.util
import json
import shutil

import pytest

import otel_infer as oi
from support.needs import need
from support.processes import DATA, run_program, start_program


@pytest.fixture
def path(tmp_path):
    return tmp_path / "exec_time.json"


def stored(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("ending", "written"),
    [
        ("flush", True),
        ("shutdown", True),
        ("with block", True),
        ("exit", False),
        ("garbage collection", False),
        ("the provider's shutdown", False),
    ],
)
def test_it_is_written_only_when_asked(path, ending, written):
    result = run_program("exporters/exec_time_ending.py", path, ending)
    assert path.exists() == written
    assert result.stderr.count("exec times were not written") == (not written)


def test_eight_processes_flushing_to_one_file_lose_no_entry(path):
    processes = [
        start_program("exporters/exec_time_flusher.py", path, number) for number in range(8)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    for process in processes:
        process.communicate()
    assert [process.returncode for process in processes] == [0] * 8
    entries = stored(path)["cpu"]
    assert len(entries) == 65
    assert entries["shared"]["0"] == [[size, 1] for size in range(64)]


@pytest.mark.parametrize("moment", ["fsync", "replace"])
def test_a_kill_in_mid_flush_leaves_the_old_file_whole_and_unlocked(path, moment):
    shutil.copy(DATA / "onert" / "exec_time.json", path)
    before = path.read_bytes()
    result = run_program("exporters/exec_time_killed.py", path, moment, check=False)
    assert result.returncode == -9
    assert path.read_bytes() == before
    table = oi.ExecTimeTable(path)
    table.update("cpu", "later", False, 1, 1)
    table.flush(timeout=1)
    assert set(stored(path)["cpu"]) == {*json.loads(before)["cpu"], "later"}


def run_onert(folder, **variables):
    need(importlib.util.find_spec("onert"), "onert, which is built for Python 3.11 on x86-64 Linux")
    model, environment = DATA / "onert" / "fc.tflite", {"USE_SCHEDULER": "1", **variables}
    return run_program("exporters/onert_inference.py", model, cwd=folder, env=environment).stdout


def test_we_read_the_table_that_the_real_onert_writes(path):
    run_onert(path.parent, PROFILING_MODE="1", EXECUTOR="Dataflow")
    ((backend, operations),) = stored(path).items()
    ((size, time_us),) = operations["FullyConnected"]["0"]
    assert size == 640
    assert oi.ExecTimeTable(path).lookup(backend, "FullyConnected", False, 640) == time_us


@pytest.mark.parametrize(("fast", "slow"), [("cpu", "ruy"), ("ruy", "cpu")])
def test_the_real_onerts_scheduler_follows_a_table_that_we_wrote(path, fast, slow):
    table = oi.ExecTimeTable(path)
    table.update(fast, 'a "quoted" é', False, 1, 1)
    table.update(fast, "FullyConnected", False, 640, 5)
    table.update(slow, "FullyConnected", False, 640, 500)
    table.flush()
    assert table.fastest_backend("FullyConnected", False, 640) == fast
    assert f"backend for FullyConnected is {fast}" in run_onert(path.parent, ONERT_LOG_ENABLE="1")
