"""onert's jobs, checked against its own trace and its scheduler."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import pytest

import otel_infer as oi
from support.onert_sessions import (
    DENSE,
    EXECUTORS,
    SIZE,
    SIZE_UNKNOWN,
    array,
    names,
    reshape_to,
    rows,
)
from support.processes import run_program

COUNTING_FROM_TWO = """\
infer branching
  @0 Comparison infer.backend=cpu
  @1 If infer.backend=builtin
    $1 subg infer.backend=onert
      $1 subg @0 While infer.backend=builtin
        $3 subg infer.backend=onert
          $3 subg @0 Comparison infer.backend=cpu
        $4 subg infer.backend=onert
          $4 subg @0 Add infer.backend=cpu
        $3 subg infer.backend=onert
          $3 subg @0 Comparison infer.backend=cpu"""


@pytest.mark.parametrize("executor", EXECUTORS)
def test_bodies_nest_in_a_session_that_ran_before(hook, make, captured, monkeypatch, executor):
    monkeypatch.setenv("EXECUTOR", executor)
    session = make("branching")
    session.infer([array([5])])
    before = dict(os.environ)
    assert captured.telemetry.instrument(session).infer([array([2])])[0] == 3
    assert captured.tree("infer.backend") == COUNTING_FROM_TWO
    threads = {span.attributes["thread.id"] for span in captured.spans[1:]}
    assert (len(threads) > 1) == (executor == "Parallel")

    captured.clear()
    session.infer(inputs_array=[array([5])], measure=True)
    assert names(captured)[2:] == ["@1 If", "$2 subg", "$2 subg @0 ReLU"]
    assert captured.spans[0].attributes["infer.input.shapes"] == "[1]"
    del session
    assert [path.name for path in Path().iterdir()] == ["branching.tflite"]
    assert os.environ == before


@pytest.mark.parametrize("executor", EXECUTORS)
def test_jobs_are_those_of_the_programs_own_trace(hook, make, monkeypatch, executor):
    make("branching")
    make("dense")
    monkeypatch.setenv("EXECUTOR", executor)
    monkeypatch.setenv("TRACING_MODE", "1")
    monkeypatch.setenv("OP_BACKEND_FullyConnected", "ruy")
    # In a process of its own, since onert keeps one trace for a whole process.
    recorded = json.loads(run_program("onert/print_jobs.py").stdout)
    events = json.loads(Path("trace.chrome.json").read_text())["traceEvents"]
    begun = [event for event in events if event.get("ph") == "B" and event["name"].startswith("@")]
    traced = Counter()
    # The first three are of a run from before the session was instrumented.
    for event in sorted(begun, key=lambda event: int(event["ts"]))[3:]:
        _, subgraph, backend = event["tid"].split(", ")
        traced[f"{subgraph} {event['name']}".removeprefix("$0 subg "), backend] += 1
    assert Counter(map(tuple, recorded)) == traced
    assert traced["$4 subg @0 Add", "cpu"] == 7
    assert traced["@0 FullyConnected", "ruy"] == 1


def test_sizes_are_given_only_for_the_compiled_shapes(hook, make, captured):
    session = captured.telemetry.instrument(make())
    for count, sizes in [(1, [1216, 128, 1152, 128]), (3, [None] * 4), (1, [1216, 128, 1152, 128])]:
        captured.clear()
        session.infer(rows(count))
        run, *jobs = (span.attributes for span in captured.spans)
        assert run["infer.input.shapes"] == f"[{count},16]"
        assert [job.get(SIZE) for job in jobs] == sizes
        assert [SIZE_UNKNOWN in job for job in jobs] == [count == 3] * 4
    assert jobs[0]["infer.input.shapes"] == "[1,16], [16,16], [16]"
    assert jobs[0]["infer.output.shapes"] == "[1,16]"


def test_a_failure_marks_the_job_and_those_around_it(hook, make, captured):
    with pytest.raises(Exception, match="Inference execution failed"):
        captured.telemetry.instrument(make("reshaping")).infer(reshape_to(3, 3))
    assert re.sub(r"!\S+OnertError", "!", captured.tree(SIZE)).splitlines() == [
        "infer reshaping !",
        f"  @0 ReLU {SIZE}=32",
        "  @1 If !",
        "    $1 subg !",
        "      $1 subg @0 Reshape !",
    ]


def test_a_replaced_native_session_has_its_own_jobs(hook, make, captured):
    session = captured.telemetry.instrument(make())
    for layers in (1, 2, 1):
        session.session = None
        session.session, session._prepared = make(layers=layers).session, False
        captured.clear()
        session.infer(rows())
        assert names(captured)[1:] == DENSE[: 2 * layers]
        assert captured.spans[1].attributes[SIZE] == (1152, 1216)[layers - 1]


def test_onert_schedules_by_the_table_that_we_wrote(hook, make, models, configure, monkeypatch):
    telemetry = configure(exec_time="exec_time.json")
    for backend in ("cpu", "ruy"):
        monkeypatch.setenv("OP_BACKEND_FullyConnected", backend)
        telemetry.instrument(make("dense", "cpu;ruy", width=256)).infer(rows(width=256))
    monkeypatch.delenv("OP_BACKEND_FullyConnected")
    telemetry.instrument(make("of_the_trial")).infer([array([1]), array([1, 1], "int32")])
    assert telemetry.flush()
    our_table = json.loads(Path("exec_time.json").read_text())
    assert our_table["cpu"]["Dequantize"].keys() == {"1"}

    scheduling = {"USE_SCHEDULER": "1", "ONERT_LOG_ENABLE": "1"}
    log = run_program("onert/infer.py", "cpu;ruy", 256, "dense.tflite", env=scheduling).stdout
    read = re.findall(r"exec_time of \(.+?\) (\w+) quant==0 on (\w+) is (\d+)", log)
    assert {(kind, backend, int(us)) for kind, backend, us in read if int(us) < 2**31 - 1} == {
        (kind, backend, us)
        for kind, backend in [("FullyConnected", "cpu"), ("FullyConnected", "ruy"), ("Tanh", "cpu")]
        for _, us in our_table[backend][kind]["0"]
    }
    first = {backend: int(us) for _, backend, us in read[:2]}
    assert first[re.search(r"backend for FullyConnected is (\w+)", log)[1]] == min(first.values())

    # One pair answers for every size, so the sizes are compared with those that onert writes.
    Path("exec_time.json").unlink()
    profiling = {"PROFILING_MODE": "1", "USE_SCHEDULER": "1", "EXECUTOR": "Dataflow"}
    run_program("onert/infer.py", "cpu", 256, "dense.tflite", env=profiling)
    onerts_table = json.loads(Path("exec_time.json").read_text())["cpu"]
    for kind in ("FullyConnected", "Tanh"):
        assert dict(onerts_table[kind]["0"]).keys() == dict(our_table["cpu"][kind]["0"]).keys()


def test_models_that_take_each_others_addresses_keep_their_names(hook, make, captured):
    cases = [("dense", rows(), DENSE[0]), ("branching", [array([5])], "@0 Comparison")]
    for name, inputs, first in cases * 40:
        captured.clear()
        captured.telemetry.instrument(make(name)).infer(inputs)
        assert names(captured)[1] == first
        assert len(captured.spans) == 5


def test_a_model_that_is_loaded_again_has_the_same_jobs(hook, make, captured):
    counts = []
    for _ in range(2):
        captured.telemetry.instrument(make()).infer(rows())
        counts.append(oi.Job._instance_count)
    assert counts[0] == counts[1]


def test_a_forked_child_has_jobs(hook, make):
    make("branching")
    printed = run_program("onert/fork.py", env={"EXECUTOR": "Parallel"}).stdout
    assert printed.strip() == COUNTING_FROM_TWO
