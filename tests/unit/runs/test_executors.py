"""The three executors, which run a graph of callables as one run."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import otel_infer as oi
from support.spans import named, tree

each_executor = pytest.mark.parametrize(
    "executor_type", [oi.LinearExecutor, oi.DataflowExecutor, oi.ParallelExecutor]
)


def pipeline(image=lambda x: x * 2, text=lambda x: x * 3):
    return [
        oi.CallableJob("merge", lambda a, b: (a, b), after=["image", "text"]),
        oi.CallableJob("preprocess", lambda x: x + 1),
        oi.CallableJob("image", image, after="preprocess", backend="gpu"),
        oi.CallableJob("text", text, after="preprocess", backend="npu"),
    ]


@each_executor
def test_results_flow_along_dependencies_which_become_links(traced, executor_type):
    with executor_type(traced.telemetry, "search", pipeline()) as executor:
        assert executor.run(1) == {"preprocess": 2, "image": 4, "text": 6, "merge": (4, 6)}
    spans = traced.spans()
    assert sorted(tree(spans)) == ["  image", "  merge", "  preprocess", "  text", "infer search"]
    links = [link.span_id.hex() for link in named(spans, "merge").raw.links]
    assert links == [named(spans, name).span_id for name in ("image", "text")]


def test_linear_keeps_the_given_order_and_dataflow_takes_the_longest_chain_first(captured):
    jobs = [
        oi.CallableJob("short", int),
        oi.CallableJob("long", int),
        oi.CallableJob("tail", int, "long"),
    ]
    oi.LinearExecutor(captured.telemetry, "linear", jobs).run()
    oi.DataflowExecutor(captured.telemetry, "dataflow", jobs).run()
    assert captured.tree().split() == [
        *("infer", "linear", "short", "long", "tail"),
        *("infer", "dataflow", "long", "short", "tail"),
    ]


def test_parallel_overlaps_backends_each_on_one_worker_in_the_callers_context(captured):
    together, tenant = threading.Barrier(2, timeout=30), contextvars.ContextVar("tenant")

    def model(_):
        together.wait()
        with captured.telemetry.run("inner"):
            return threading.current_thread(), tenant.get()

    tenant.set("acme")
    with oi.ParallelExecutor(captured.telemetry, "search", pipeline(model, model)) as executor:
        first, second = executor.run(1)["merge"], executor.run(1)["merge"]
    assert first == second
    assert [(thread.name, value) for thread, value in first] == [
        ("gpu_0", "acme"),
        ("npu_0", "acme"),
    ]
    assert not any(thread.is_alive() for thread, _ in first)
    assert captured.tree().count("\n    infer inner") == 4


@each_executor
def test_one_executor_serves_concurrent_callers_and_notifies_observers(captured, executor_type):
    ended = []

    class Ends(oi.ExecutionObserver):
        def on_job_end(self, run, job, outcome):
            ended.append(job.name)

    captured.telemetry.add_observer(Ends())
    with (
        executor_type(captured.telemetry, "search", pipeline()) as executor,
        ThreadPoolExecutor(4) as pool,
    ):
        results = [result["merge"] for result in pool.map(executor.run, range(20))]
    assert results == [(2 * n + 2, 3 * n + 3) for n in range(20)]
    assert len(ended) == 80
    assert len(captured.spans) == 100
    assert "orphan" not in captured.tree()


@each_executor
def test_a_failing_job_stops_its_dependants_and_leaves_a_complete_trace(captured, executor_type):
    error = KeyError("no such token")

    def image(x):
        if x == 1:
            raise error

    with executor_type(captured.telemetry, "search", pipeline(image)) as executor:
        with pytest.raises(KeyError) as caught:
            executor.run(0)
        assert caught.value is error
        assert sorted(captured.tree("infer.jobs.skipped").splitlines()) == [
            "  image !KeyError",
            "  preprocess",
            "  text",
            "infer search infer.jobs.skipped=('merge',) !KeyError",
        ]
        assert executor.run(1)["merge"] == (None, 6)


@each_executor
def test_an_interrupt_stops_the_run(captured, executor_type):
    def interrupt():
        raise KeyboardInterrupt

    jobs = [oi.CallableJob("a", interrupt), oi.CallableJob("b", int, "a")]
    with executor_type(captured.telemetry, "m", jobs) as executor, pytest.raises(KeyboardInterrupt):
        executor.run()
    assert captured.tree() == "infer m !KeyboardInterrupt\n  a !KeyboardInterrupt"


@pytest.mark.parametrize(
    ("dependencies", "message"),
    [
        ([("a", "b"), ("b", "a"), ("c", ())], "in a cycle: 'a' -> 'b' -> 'a'"),
        ([("a", "a")], "in a cycle: 'a' -> 'a'"),
        ([("a", "ghost")], "job 'a' is after 'ghost', which is missing"),
        ([("a", ()), ("a", ())], "two jobs are named 'a'"),
    ],
)
def test_a_bad_graph_is_refused_by_name(captured, dependencies, message):
    jobs = [oi.CallableJob(name, int, after) for name, after in dependencies]
    with pytest.raises(oi.ConfigurationError, match=message):
        oi.LinearExecutor(captured.telemetry, "m", jobs)
