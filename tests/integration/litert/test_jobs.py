"""LiteRT's jobs, checked against its own list of its nodes and tensors."""

import json
import pickle
from collections import Counter

import pytest

import otel_infer as oi
from otel_infer._util import caches
from support import litert_models as models
from support.litert_interpreters import (
    LOOKUP,
    LOOKUP_TREE,
    NODES,
    SIZE,
    SIZE_UNKNOWN,
    interpreter_of,
    listed_operations,
    plan_of,
)
from support.litert_models import outputs


def jobs_of(captured):
    return [span for span in captured.spans if NODES in span.attributes]


def operations_of(job):
    """Return the index, type and size of each of a job's nodes."""
    attributes = job.attributes
    types = attributes.get("infer.operation.types", [attributes["infer.operation.type"]])
    sizes = attributes.get("infer.operation.sizes", [attributes.get(SIZE)])
    return list(zip(attributes[NODES], types, sizes, strict=True))


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("xnnpack", [False, True])
@pytest.mark.parametrize("batch", [1, -1])
def test_mobilenets_jobs_are_literts_operators(
    litert, np, traced, captured, without_xnnpack, quantized, xnnpack, batch
):
    model, settings = (
        models.mobilenet(64, 0.25, quantized, batch),
        {} if xnnpack else without_xnnpack,
    )
    timed, plain = traced(model, **settings), litert.Interpreter(model_content=model, **settings)
    reference = litert.Interpreter(model_content=model, **without_xnnpack)
    for length in (1, 1) if batch == 1 else (1, 3, 2, 1):
        image = np.random.default_rng(length).uniform(-100, 100, (length, 64, 64, 3))
        captured.clear()
        (scores,) = outputs(timed, image=image)
        assert scores.std() > 0
        assert scores.tobytes() == outputs(plain, image=image)[0].tobytes()
        assert plan_of(timed) == plan_of(plain)

        jobs, listed = jobs_of(captured), listed_operations(models.feed(reference, image=image))
        assert [op for job in jobs for op in operations_of(job)] == listed
        assert len(listed) == 31
        backends = Counter(job.attributes["infer.backend"] for job in jobs)
        assert backends["xnnpack"] == [name for name, _ in plan_of(plain)].count("DELEGATE")
        assert ("xnnpack" in backends) == xnnpack
        assert {"infer.operation.quantized" in job.attributes for job in jobs} == {quantized}
        shapes = captured.span("infer m").attributes["infer.input.shapes"]
        assert shapes == f"image[{length},64,64,3]"


def test_no_size_is_guessed_within_a_resized_partition(
    litert, np, traced, captured, without_xnnpack
):
    builder = models.Builder()
    graph = builder.graph()
    x = graph.input("x", [-1, -1])
    twice = graph.node("ADD", [x, x], graph.tensor("twice", [-1, -1]), "Add")
    graph.returns(graph.node("ADD", [twice, twice], graph.tensor("y", [-1, -1]), "Add"))
    outputs(traced(builder.finish()), x=np.ones((2, 5)))
    (job,) = jobs_of(captured)
    assert job.attributes.get(SIZE, SIZE_UNKNOWN) in (
        SIZE_UNKNOWN,
        6 * 40,
    )  # An old XNNPACK tells LiteRT.
    assert (SIZE_UNKNOWN in job.attributes) != (SIZE in job.attributes)


@pytest.mark.parametrize("case", ["fixed in the file", "joined along the batch"])
def test_a_length_that_is_not_the_batchs_is_not_taken_for_it(np, traced, captured, case):
    builder, length = models.Builder(), 1 if case == "fixed in the file" else -1
    graph = builder.graph()
    x = graph.input("x", [length, 4])
    if length == 1:
        within, real = graph.node("ADD", [x, x], graph.tensor("t", [1, 4]), "Add"), 5 * 48
        graph.returns(graph.node("ABS", [within], graph.tensor("y", [1, 4])))
    else:
        within = graph.node("CONCATENATION", [x, x], graph.tensor("t", [-1, 4]), "Concatenation")
        axis, real = graph.constant("axis", [0], "int32"), 48 * 2 + 96 * 2 + 4 + 16
        mean = graph.tensor("y", [1, 4])
        graph.returns(graph.node("MEAN", [within, axis], mean, "Reducer", keepDims=True))
    outputs(traced(builder.finish()), x=np.ones((3, 4)))
    sizes = [job.attributes.get(SIZE) for job in jobs_of(captured)]
    assert sizes
    assert None in sizes or sum(sizes) == real


def test_sizes_follow_tensors_that_depend_on_the_data(traced, captured, without_xnnpack):
    interpreter = traced(models.nonzero(), **without_xnnpack)
    for count in (3, 7, 3):
        captured.clear()
        (y,) = outputs(interpreter, x=[1] * count + [0] * (8 - count))
        assert y.ravel().tolist() == list(range(0, 2 * count, 2))
        sizes = [job.attributes[SIZE] for job in jobs_of(captured)]
        assert sizes == [32 + 8 * count, 12 * count, 12 * count]


@pytest.mark.parametrize(("flag", "branch"), [(True, "then/y"), (False, "else/y")])
def test_the_bodies_of_while_and_if_are_nested(traced, captured, without_xnnpack, flag, branch):
    (y,) = outputs(
        traced(models.loop(), **without_xnnpack), count=[0], limit=[2], x=[1] * 4, flag=[flag]
    )
    assert y.tolist() == [-4 * flag] * 4
    turn = ["    test/more", "    body/next", "    body/doubled"]
    lines = ["infer m", "  loop/count", *turn, *turn, turn[0], "  y", f"    {branch}"]
    assert captured.tree().splitlines() == lines
    assert captured.span(branch).attributes["infer.litert.subgraph"] == (3 if flag else 4)
    assert {job.attributes[SIZE] for job in jobs_of(captured) if "doubled" in job.name} == {48}


@pytest.mark.parametrize("xnnpack", [False, True])
def test_a_size_that_changes_within_a_run_is_unknown(
    litert, traced, captured, without_xnnpack, xnnpack
):
    model, settings = models.loop(growing=True), {} if xnnpack else without_xnnpack
    timed, plain = traced(model, **settings), litert.Interpreter(model_content=model, **settings)
    for limit in (3, 1):
        captured.clear()
        inputs = {"count": [0], "limit": [limit], "x": [1], "flag": [True]}
        assert pickle.dumps(outputs(timed, **inputs)) == pickle.dumps(outputs(plain, **inputs))
        doubled = [job.attributes for job in jobs_of(captured) if "doubled" in job.name]
        assert [attributes.get(SIZE) for attributes in doubled] == (
            [None] * 3 if limit == 3 else [16]
        )


def test_the_node_that_fails_is_marked_with_those_around_it(traced, captured, without_xnnpack):
    with pytest.raises(RuntimeError, match="GATHER"):
        outputs(traced(models.trial(), **without_xnnpack), x=[[1, 2]], rows=[5])
    failed = ["  picked !RuntimeError", "    inner !RuntimeError"]
    assert captured.tree().splitlines() == ["infer m !RuntimeError", "  twice", "  s", *failed]


def test_partitions_that_come_after_a_first_attempt_are_timed(traced, captured):
    interpreter = traced(models.lookup())
    with pytest.raises(RuntimeError):
        interpreter.invoke()
    captured.clear()
    outputs(interpreter, **LOOKUP)
    assert captured.tree() == LOOKUP_TREE


def test_nodes_with_no_name_or_the_same_one_get_distinct_names(traced, captured, without_xnnpack):
    builder = models.Builder()
    graph = builder.graph()
    x = graph.input("x", [2])
    for name in ("", "same", "same", b"\xff"):
        x = graph.node("NEG", [x], graph.tensor(name, [2]))
    graph.returns(x)
    interpreter = traced(builder.finish(), **without_xnnpack)
    models.feed(interpreter, x=[1, 2]).invoke()
    assert [job.name for job in jobs_of(captured)] == ["NEG #0.0", "same", "same #0.2", "\ufffd"]


def test_exec_time_has_each_job_by_its_real_size(hook, configure, tmp_path, np):
    telemetry = configure(exec_time=tmp_path / "times.json")
    interpreter = telemetry.instrument(interpreter_of(models.lookup()))
    for length in (1, 5):
        outputs(interpreter, x=np.ones((length, 4)), rows=[0, 0])
    assert telemetry.flush()
    table = json.loads((tmp_path / "times.json").read_text())
    assert [size for size, _ in table["xnnpack"]["ADD+MUL"]["0"]] == [96, 480]
    assert [size for size, _ in table["cpu"]["GATHER"]["0"]] == [56, 120]


def test_jobs_are_made_once_for_each_shape_up_to_a_limit(traced, monkeypatch, np):
    interpreter = traced(models.lookup())

    def new_jobs_for(*lengths):
        before = oi.Job._instance_count
        for length in lengths:
            outputs(interpreter, x=np.ones((length, 4)), rows=[0, 0])
        return oi.Job._instance_count - before

    assert new_jobs_for(1) == 3
    assert new_jobs_for(2) == 2  # The last job's shapes do not depend on the length.
    assert new_jobs_for(1, 2, 1) == 0
    monkeypatch.setattr(caches, "_MAX_ENTRIES", 0)
    new_jobs_for(3)
    assert new_jobs_for(1) == 3
