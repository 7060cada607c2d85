"""Real disturbances on real runtimes, to show that each counter reaches a verdict.

`tests/unit/verdicts/test_causes.py` checks how the causes are told apart.
"""

import contextlib
import hashlib
import json
import os
import platform
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import otel_infer as oi
from benchmarks.plants import Plants, spin
from otel_infer import testing
from otel_infer._verdict import sampler
from support.needs import need, need_module
from support.processes import run_program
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
        """On a busy machine a real wait for a core may outweigh the plant, which is then second."""
        sentence = self.run.get("infer.slow.explanation")
        waited = self.run.get("infer.run.queue_wait_ns", 0) > LONG * 1e9 / 2
        assert self.run.get("infer.slow.cause") in (cause, "cpu_wait" if waited else cause), (
            sentence
        )
        for word in words:
            assert word in sentence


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
def test_a_slow_job_is_named_and_the_run_keeps_its_jobs(serve, kind, native):
    served = serve(kind)
    served.subject.slow_the_job(LONG)
    served.subject.call()
    served.assert_cause("job", "'culprit'")
    run, span = served.run, served.captured.span("infer m")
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
    served.assert_cause("gc", "garbage collector")
    held = served.captured.span("culprit").attributes
    assert held["infer.job.pause.cause"] == "gc"
    assert held["infer.job.pause.duration_ns"] > 0.9 * served.run["infer.run.gc_ns"]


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


def test_a_run_that_polls_beside_a_thread_that_needs_no_gil_did_not_wait_for_it(serve, plants):
    need(len(os.sched_getaffinity(0)) > 1, "two cores")
    served, stop, data = serve(OwnSubject), threading.Event(), bytes(1 << 26)

    def hash_until_stopped():
        while not stop.is_set():
            hashlib.sha256(data)

    (hasher := threading.Thread(target=hash_until_stopped)).start()
    causes = []
    for _ in range(5):
        served.subject.within = lambda: [time.sleep(0.005) for _ in range(10)]
        served.subject.call()
        causes.append(served.run["infer.slow.cause"])
    stop.set()
    hasher.join()
    assert causes.count("gil") <= 2


def test_runs_that_take_one_anothers_cores(serve, plants):
    served = serve(OnnxSubject, warm=False)
    served.warm_up(MANY_SLICES)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # `plants` restores it.
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(served.subject.call, [MANY_SLICES] * 12))
    runs = [span.attributes for span in served.captured.spans if span.name == "infer m"]
    causes = Counter(run["infer.slow.cause"] for run in runs if "infer.slow.cause" in run)
    assert causes.most_common(1)[0][0] in ("overload", "cpu_wait"), causes
    assert causes["overload"]
    assert max(run["infer.run.concurrency"] for run in runs) > 2


def test_a_subnormal_number(serve, native):
    need(platform.machine() == "x86_64", "x86-64")
    served = serve(OwnSubject)
    # Not every processor is slowed by one, so the time is acted.
    served.subject.within = lambda: (float("1e-320") * 1.5, spin(LONG))
    served.subject.call()
    served.assert_cause("denormals", "'culprit'")


@each_runtime
def test_busy_processes(serve, kind, plants):
    served = serve(kind, warm=False)
    served.warm_up(MANY_SLICES)
    with plants.busy_processes(1, 6):
        served.subject.call(MANY_SLICES)
    served.assert_cause("cpu_wait", "had no core")


@pytest.fixture(params=["v1", "v2", "hidden"])
def throttle(request, tmp_path, monkeypatch):
    """A made-up cgroup, whose parent has the quota. A container may not see that parent."""
    old = request.param == "v1"
    parent = tmp_path / "cgroup" / ("cpu" if old else "") / "pod"
    (parent / "app").mkdir(parents=True)
    quota = "cpu.cfs_quota_us" if old else "cpu.max"
    (parent / "app" / quota).write_text("-1\n" if old else "max 100000\n")
    counts = parent / "app" / "cpu.stat.local" if request.param == "hidden" else parent / "cpu.stat"
    if request.param != "hidden":
        (parent / quota).write_text("50000\n" if old else "50000 100000\n")
    others = f"3:cpuset:/{'kubepods/' * 600}\n"  # Kubernetes can make the file this long.
    lines = f"{others}2:cpu,cpuacct:/pod/app\n0::/\n" if old else "0::/pod/app\n"
    (tmp_path / "own").write_text(lines)
    monkeypatch.setattr(sampler, "CGROUP_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(sampler, "OWN_CGROUPS", tmp_path / "own")
    count = f"throttled_{'time {}000000000' if old else 'usec {}000000'}"

    def write(seconds):
        counts.write_text(f"nr_periods 9\nnr_throttled 3\n{count.format(seconds)}\n")

    write(7)
    return write


def test_throttling_is_told_from_a_wait_for_a_core(serve, plants, throttle):
    served = serve(OwnSubject, warm=False)
    served.warm_up(MANY_SLICES)
    with plants.busy_processes(1, 6):
        served.subject.during_the_next_run(lambda: throttle(9))
        served.subject.call(MANY_SLICES)
        served.assert_cause("cpu_throttled", "quota ran out for 2.00 s")
        served.subject.call(MANY_SLICES)
    served.assert_cause("cpu_wait")


def test_page_faults(serve, plants):
    served = serve(OwnSubject)
    served.subject.within = plants.page_faults(LONG)
    served.subject.call()
    served.assert_cause("page_faults", "more page faults than usual")
    assert served.run["infer.run.page_faults.minor"] > 10_000


def test_a_recompilation(serve, native):
    torch = need_module("torch", "PyTorch")
    served = serve(TorchSubject, warm=False)
    torch.compiler.reset()
    served.subject.compile()
    served.warm_up()
    served.subject.call(17)
    served.assert_cause("compile", "compiling")
    torch.compiler.reset()


def test_every_route_carries_the_verdict(traced, native, tmp_path):
    subject = OwnSubject(traced.telemetry, tmp_path)
    for number in range(26):
        subject.within = (lambda: time.sleep(LONG)) if number == 25 else None
        subject.call()
    last = max((s for s in traced.spans() if s.name == "infer m"), key=lambda span: span.start)
    assert last.attributes["infer.slow.job"] == "culprit"


def test_the_pure_python_core_names_no_cause_that_needs_vitals():
    printed = run_program("verdicts/one_slow_run.py", env={"OTEL_INFER_CORE": "python"}).stdout
    run = json.loads(printed)
    assert run["detailed"]
    assert run["attributes"]["infer.slow.cause"] == "unknown"
    assert "could not be measured" in run["attributes"]["infer.slow.explanation"]
    assert "infer.run.cpu_ns" not in run["attributes"]
