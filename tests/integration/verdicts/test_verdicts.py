"""Each cause, really planted. The plants are large, so that a noisy machine cannot flip them."""

import _thread
import contextlib
import contextvars
import gc
import mmap
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import sampling

import otel_infer as oi
from benchmarks.plants import Plants, spin
from otel_infer import testing
from otel_infer._verdict import sampler
from support.needs import need, need_module
from support.processes import python
from support.subjects import OnnxSubject, OwnSubject, TorchSubject

pytestmark = pytest.mark.alone

LONG = 0.25  # seconds, against a few milliseconds
MANY_SLICES = 128  # rows, which take longer than the scheduler lets a thread run at a time
each_runtime = pytest.mark.parametrize("kind", [OwnSubject, OnnxSubject, TorchSubject])
in_python = pytest.mark.parametrize("kind", [OwnSubject, TorchSubject])


@pytest.fixture
def plants(native):
    need(sys.platform == "linux", "Linux")
    with Plants() as made:
        yield made


class Served:
    def __init__(self, subject, captured):
        self.subject, self.captured = subject, captured

    def warm_up(self, rows=16):
        for _ in range(25):
            self.subject.call(rows)
        self.captured.clear()

    @property
    def run(self):
        """The attributes of the last."""
        return [s for s in self.captured.spans if s.name.startswith("infer ")][-1].attributes

    def assert_cause(self, cause, *words):
        sentence = self.run.get("infer.slow.explanation")
        assert self.run.get("infer.slow.cause") == cause, sentence
        assert all(word in sentence for word in words), sentence
        assert ("infer.slow.job" in self.run) == (cause == "job")


class Awaited:
    """Work for another thread. A short run could end before the scheduler lets that begin."""

    def __init__(self, work):
        self._work, self._begun = work, threading.Event()

    def __call__(self, *_):
        self._begun.set()
        self._work()

    def started_by(self, start):
        return lambda: (start(), self._begun.wait(60))


def call_beside(work, subject, plants):
    work = Awaited(work)
    with plants.on_another_thread(
        work, lambda start: subject.during_the_next_run(work.started_by(start))
    ):
        subject.call()


@pytest.fixture
def serve(request, tmp_path):
    with contextlib.ExitStack() as stack:

        def make(kind, detail=oi.Detail(keep_if_slow="auto"), warm=True):  # noqa: B008
            if kind is OnnxSubject:
                request.getfixturevalue("step_hook")
            captured = stack.enter_context(testing.capture(detail))
            served = Served(kind(captured.telemetry, tmp_path), captured)
            if warm:
                served.warm_up()
            return served

        yield make


@each_runtime
def test_the_first_run_is_marked_without_a_baseline(serve, kind, native):
    served = serve(kind, warm=False)
    served.subject.call()
    served.assert_cause("first_run")
    assert not {"infer.slow.typical_ns", "infer.slow.excess_ns"} & served.run.keys()
    served.subject.call()
    assert "infer.slow.cause" not in served.run
    assert served.run["infer.input.shapes"].startswith("x[16,512]")
    assert served.run["infer.run.cpu_ns"] > 0


@each_runtime
def test_a_long_input(serve, kind, native):
    served = serve(kind)
    for _ in range(2):  # The second time, its shape is not new.
        served.subject.call(2048)
        served.assert_cause("input_size", "x[2048,512] against the usual x[16,512]")


@each_runtime
def test_a_slow_job_is_named_and_the_run_keeps_its_jobs(serve, kind, native):
    served = serve(kind)
    served.subject.slow_the_job(LONG)
    served.subject.call()
    served.assert_cause("job", "'culprit'")
    run, span = served.run, served.captured.span("infer m")
    assert run["infer.slow.job"] == "culprit"
    duration = run["infer.slow.typical_ns"] + run["infer.slow.excess_ns"]
    assert duration == span.end_time - span.start_time
    job = served.captured.span("culprit").attributes
    assert job["infer.job.typical_ns"] < run["infer.slow.typical_ns"]


@pytest.mark.parametrize("kind", [OwnSubject, OnnxSubject])
def test_a_job_is_named_even_where_no_run_is_detailed(serve, kind, native):
    served = serve(kind, oi.Detail(ratio=0))
    served.subject.slow_the_job(LONG)
    served.subject.call()
    served.assert_cause("job", "'culprit'")
    assert served.captured.tree() == "infer m"


def test_modules_that_were_not_recorded_are_not_blamed(serve, native):
    served = serve(TorchSubject, oi.Detail(ratio=0))
    served.subject.slow_the_job(LONG)
    served.subject.call()
    served.assert_cause("unknown", "no jobs to compare")


@in_python
def test_a_collection_is_not_blamed_on_the_job_that_it_lands_in(serve, kind, plants):
    served = serve(kind)
    served.subject.within = plants.collection(LONG)
    served.subject.call()
    served.assert_cause("gc")
    held = served.captured.span("culprit").attributes
    assert held["infer.job.pause.cause"] == "gc"
    assert held["infer.job.pause.duration_ns"] > 0.9 * served.run["infer.run.gc_ns"]


@each_runtime
def test_a_busy_thread_that_comes_and_goes_within_the_run(serve, kind, plants):
    served, hold = serve(kind), Awaited(plants.holding_the_gil(LONG))
    served.subject.during_the_next_run(hold.started_by(lambda: _thread.start_new_thread(hold, ())))
    served.subject.call()
    served.assert_cause("gil", "another thread")


@in_python
def test_a_collection_that_takes_the_only_core(serve, kind, plants):
    served, collect = serve(kind), plants.collection(LONG)
    with plants.busy_processes(1, 0):
        thread = threading.Thread(target=collect)
        served.subject.within = thread.start
        served.subject.call()
        thread.join()
    served.assert_cause("gc", "on another thread")


@each_runtime
def test_a_collection_on_another_thread(serve, kind, plants):
    served = serve(kind)
    call_beside(plants.collection(LONG), served.subject, plants)
    served.assert_cause("gc", "on another thread")


@each_runtime
def test_a_busy_python_thread(serve, kind, plants):
    served = serve(kind)
    call_beside(plants.holding_the_gil(LONG), served.subject, plants)
    served.assert_cause("gil", "'neighbour'")
    assert "infer.slow.own_work" not in served.run


def test_our_own_worker_is_named_when_it_holds_the_gil(serve, plants):
    served, work = serve(OwnSubject), Awaited(plants.holding_the_gil(LONG))
    worker = served.captured.telemetry._destinations.worker
    held_up = SimpleNamespace(_deliver=work, _likeness=lambda: None)
    served.subject.within = work.started_by(lambda: (worker.put(held_up), worker.wake()))
    served.subject.call()
    served.assert_cause("gil", "otel-infer's own worker")
    assert served.run["infer.slow.own_work"]
    assert "infer.detailed" not in served.run  # That would make more of the same work.


def test_a_thread_that_ends_in_the_run_is_still_seen(serve, plants):
    served, go, work = serve(OwnSubject), threading.Event(), plants.holding_the_gil(LONG)
    thread = threading.Thread(target=lambda: go.wait() and work(), name="brief")
    thread.start()
    served.captured.telemetry._route.judge.sampler.refresh()
    served.subject.within = lambda: (go.set(), time.sleep(0.001), thread.join())
    served.subject.call()
    served.assert_cause("gil", "'brief'")


def test_a_job_that_sleeps_beside_a_busy_thread_did_not_wait_for_the_gil(serve, plants):
    served = serve(OwnSubject)
    with plants.on_another_thread(lambda: spin(LONG), lambda start: start()):
        served.subject.within = lambda: time.sleep(4 * LONG)
        served.subject.call()
    served.assert_cause("job")


@each_runtime
def test_busy_processes(serve, kind, plants):
    served = serve(kind, warm=False)
    served.warm_up(MANY_SLICES)
    with plants.busy_processes(1, 6):
        served.subject.call(MANY_SLICES)
    served.assert_cause("cpu_wait", "had no core")


@pytest.fixture(params=["v1", "v2"])
def throttle(request, tmp_path, monkeypatch):
    """A made-up cgroup, whose parent has the quota."""
    old = request.param == "v1"
    parent = tmp_path / "cgroup" / ("cpu" if old else "") / "pod"
    (parent / "app").mkdir(parents=True)
    quota = "cpu.cfs_quota_us" if old else "cpu.max"
    (parent / quota).write_text("50000\n" if old else "50000 100000\n")
    (parent / "app" / quota).write_text("-1\n" if old else "max 100000\n")
    lines = "3:cpuset:/\n2:cpu,cpuacct:/pod/app\n0::/\n" if old else "0::/pod/app\n"
    (tmp_path / "own").write_text(lines)
    monkeypatch.setattr(sampler, "CGROUP_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(sampler, "OWN_CGROUPS", tmp_path / "own")
    count = f"throttled_{'time {}000000000' if old else 'usec {}000000'}"
    write = lambda seconds: (parent / "cpu.stat").write_text(  # noqa: E731
        f"nr_periods 9\nnr_throttled 3\n{count.format(seconds)}\n"
    )
    write(7)
    return write


@each_runtime
def test_throttling_is_told_from_a_wait_for_a_core(serve, kind, plants, throttle):
    served = serve(kind, warm=False)
    served.warm_up(MANY_SLICES)
    with plants.busy_processes(1, 6):
        served.subject.during_the_next_run(lambda: throttle(9))
        served.subject.call(MANY_SLICES)
        served.assert_cause("cpu_throttled", "quota ran out for 2.00 s")
        served.subject.call(MANY_SLICES)
    served.assert_cause("cpu_wait")


@in_python
def test_page_faults(serve, kind, plants):
    served = serve(kind)
    served.subject.within = plants.page_faults(LONG)
    served.subject.call()
    served.assert_cause("page_faults")
    assert served.run["infer.run.page_faults.minor"] > 10_000


def test_page_faults_in_onnx_runtime(serve, plants):
    """The rows of a table that is mapped afresh have to be faulted in."""
    served = serve(OnnxSubject, warm=False)
    served.subject.read_a_table()
    served.warm_up()
    served.subject.table.madvise(mmap.MADV_DONTNEED)
    served.subject.call()
    served.assert_cause("page_faults")


@in_python
def test_time_before_the_jobs(serve, kind, native):
    served = serve(kind)
    served.subject.before = lambda: time.sleep(LONG)
    served.subject.call()
    served.assert_cause("outside_jobs")


@in_python
def test_the_first_run_after_a_pause(serve, kind, native):
    served = serve(kind)
    time.sleep(1)
    served.subject.before = lambda: time.sleep(LONG)  # as a device that wakes up
    served.subject.call()
    served.assert_cause("after_idle")
    assert served.run["infer.run.idle_ns"] >= 10**9


@each_runtime
def test_a_new_shape_that_costs_more_than_its_size(serve, kind, native):
    served = serve(kind)
    for cause in ("new_shape", "job"):
        served.subject.slow_the_job(LONG)
        served.subject.call(17)
        served.assert_cause(cause)


def test_a_recompilation(serve, native):
    torch = need_module("torch", "PyTorch")
    served = serve(TorchSubject, warm=False)
    torch.compiler.reset()
    served.subject.compile()
    served.warm_up()
    served.subject.call(17)
    served.assert_cause("compile")
    torch.compiler.reset()


def test_a_runtime_of_your_own_can_say_that_it_compiled(serve):
    served = serve(OwnSubject)
    with served.captured.telemetry.run("m") as run:
        time.sleep(LONG)
        run.note_compilation(LONG * 1e9)
        run.note_compilation("long")
    served.assert_cause("compile", "250 ms compiling")


def test_with_two_causes_the_larger_is_named_and_the_sentence_gives_both(serve, plants):
    served = serve(OwnSubject)
    served.subject.before = plants.collection(LONG)
    served.subject.within = lambda: time.sleep(4 * LONG)
    served.subject.call()
    served.assert_cause("job", "'culprit'", "garbage collector")
    assert "infer.job.pause.cause" not in served.captured.span("culprit").attributes


def test_no_job_is_blamed_once_collections_cannot_be_seen(serve, plants, monkeypatch):
    served = serve(OwnSubject)
    served.subject.within = plants.collection(LONG)
    with contextlib.ExitStack() as stack:
        stack.callback(gc.callbacks.extend, list(gc.callbacks))
        gc.callbacks.clear()
        served.subject.call()
    served.assert_cause("unknown", "could not be measured")


def test_a_run_that_ends_on_another_thread_has_no_vitals_of_a_thread(captured):
    run = captured.telemetry.run("m")
    contextvars.Context().run(run.__enter__)
    thread = threading.Thread(target=run.__exit__, args=(None, None, None))
    thread.start()
    thread.join()
    assert "infer.run.cpu_ns" not in captured.span("infer m").attributes


def test_a_slow_failure_has_a_verdict_too(serve, native):
    served = serve(OwnSubject)
    served.subject.within = lambda: (time.sleep(LONG), {}["absent"])
    with pytest.raises(KeyError):
        served.subject.call()
    served.assert_cause("job")


def test_every_route_carries_the_verdict(traced, native, tmp_path):
    subject = OwnSubject(traced.telemetry, tmp_path)
    for number in range(26):
        subject.within = (lambda: time.sleep(LONG)) if number == 25 else None
        subject.call()
    last = max((s for s in traced.spans() if s.name == "infer m"), key=lambda span: span.start)
    assert last.attributes["infer.slow.job"] == "culprit"


@pytest.mark.parametrize("sampled", [True, False])
def test_slow_runs_are_counted_and_durations_have_exemplars(configure, make_application, sampled):
    app = make_application(sampler=sampling.ALWAYS_ON if sampled else sampling.ALWAYS_OFF)
    reader = InMemoryMetricReader()
    meters = MeterProvider([reader], shutdown_on_exit=False)
    telemetry = configure(tracer_provider=app.provider, meter_provider=meters)
    with telemetry.run("m"):
        pass
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points[0] for metric in scope.metrics}
    slow = points["infer.run.slow"]
    assert slow.value == 1
    assert slow.attributes == {"infer.model.name": "m", "infer.slow.cause": "first_run"}
    exemplars = [f"{one.span_id:016x}" for one in points["infer.run.duration"].exemplars]
    assert exemplars == [span.span_id for span in app.spans]
    assert len(exemplars) == sampled


def test_the_pure_python_core_names_no_cause_that_needs_vitals(tmp_path):
    code = """
        import gc, time, otel_infer as oi
        from otel_infer import testing
        with testing.capture(oi.Detail(keep_if_slow="auto")) as captured:
            for number in range(26):
                with captured.telemetry.run("m") as run, run.job(oi.Job("a")):
                    time.sleep(0.5 if number == 25 else 0)
        print(run.detailed, dict(captured.spans[-2].attributes))
    """
    printed = python(code, env={"OTEL_INFER_CORE": "python"}).stdout
    assert printed.startswith("True")
    assert "'infer.slow.cause': 'unknown'" in printed
    assert "could not be measured" in printed
    assert "cpu_ns" not in printed


@pytest.mark.parametrize("bad", [(1, 16), {"x": (1.5,)}, "abc", {"x": (-1, 3)}, 7])
def test_bad_shapes_are_refused(captured, bad):
    with pytest.raises((TypeError, ValueError), match="input_shapes must be"):
        captured.telemetry.run("m", input_shapes=bad)
