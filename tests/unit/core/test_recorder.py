"""The C core against its fallback, below the public interface."""

import contextlib
import gc
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import otel_infer as oi
from otel_infer._core import fallback
from otel_infer._model.records import ENTRY
from otel_infer._run.recording import nest
from otel_infer._util.threads import Thread, current_thread

JOBS = [oi.Job(name) for name in "abc"]
OTHER_THREAD = Thread(7, "device")


@pytest.fixture(params=["c", "python"])
def core(request):
    return fallback if request.param == "python" else request.getfixturevalue("c_core")


class Driver:
    def __init__(self, core, capacity=12):
        self.misuse, self.start = [], time.monotonic_ns()
        self.recorder = core.Recorder(
            oi.Job,
            capacity,
            2,
            current_thread,
            lambda *m: self.misuse.append(m),
        )

    def call(self, method, argument):
        recorder = self.recorder
        if method == "scoped":
            if (index := recorder.open(argument, True)) >= 0:
                self.recorder.scope.set(index)
            return index
        if method == "add":
            job, length, parent = argument
            now = time.monotonic_ns()
            return recorder.add(job, now - length, now, parent)
        if method == "extend":
            packed = b"".join(ENTRY.pack(*row[1:]) for row in argument)
            threads = (OTHER_THREAD, current_thread())
            try:
                return recorder.extend(tuple(row[0] for row in argument), packed, threads, 1)
            except ValueError as error:
                return str(error)
        if method == "tally":
            return recorder.tally(argument, 5, 12), [
                row[:2] + row[3:] for row in recorder.timings()
            ]
        if method == "finish":
            return self.finish()
        return getattr(recorder, method)(*([] if argument is ... else [argument]))

    def finish(self):
        end = time.monotonic_ns()
        jobs, packed, threads, dropped, is_nested = self.recorder.finish(self.start, end)
        if is_nested:
            assert nest(packed, self.start, end) == (packed, [])
        shape = [(parent, threads[thread]) for _, _, parent, thread in ENTRY.iter_unpack(packed)]
        return list(jobs), shape, dropped, is_nested


jobs = st.sampled_from([*JOBS, *JOBS, None, "a", 3])
indexes = st.integers(-2, 13) | st.just(2**80)
timed = st.tuples(
    st.sampled_from([*JOBS * 5, None]),
    st.sampled_from([0, 5]),
    st.sampled_from([3, 5, 9, 9, 2**62]),
    st.sampled_from([-1, -1, -1, 0, 0, 1, -2]),
    st.sampled_from([0, 0, 0, 1, 1, 2]),
)
added = st.tuples(
    jobs,
    st.sampled_from([0, -1, 10**12, 2**70]),
    st.none() | indexes,
)
calls = st.one_of(
    st.tuples(st.sampled_from(["begin", "begin", "end", "scoped", "find", "tally"]), jobs),
    st.tuples(st.sampled_from(["begin", "end"]), st.sampled_from(JOBS)),
    st.tuples(st.sampled_from(["close", "stacked_within"]), indexes),
    st.tuples(st.just("add"), added),
    st.tuples(st.just("extend"), st.lists(timed, max_size=3)),
    st.tuples(
        st.sampled_from(["innermost", "open_entries", "has_room"] * 5 + ["finish"]), st.just(...)
    ),
)


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as two:
        yield one, two


def test_both_give_the_same_for_any_use_or_misuse(c_core, threads):
    class BothCores(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.sides = [
                (Driver(core), [copy_context(), copy_context()]) for core in (c_core, fallback)
            ]

        @rule(thread=st.sampled_from(threads), task=st.integers(0, 1), call=calls)
        def call(self, thread, task, call):
            in_c, in_python = (
                (thread.submit(tasks[task].run, driver.call, *call).result(), driver.misuse)
                for driver, tasks in self.sides
            )
            assert in_c == in_python

        def teardown(self):
            in_c, in_python = (driver.finish() for driver, _ in self.sides)
            assert in_c == in_python

    run_state_machine_as_test(BothCores, settings=settings(stateful_step_count=60))


times = st.integers(-(2**63), 2**63 - 1)
entries = st.tuples(times, times, st.integers(-1, 2**31 - 1), st.integers(0, 1))


@given(
    rows=st.lists(st.tuples(entries, st.none() | st.binary(max_size=300)), max_size=6),
    first=st.integers(0, 2),
    run_id=st.integers(0, 2**64 - 1) | st.just(-0x9E3779B97F4A7C15 % 2**64),
    offset=times,
    encoder=st.sampled_from(["encode_otlp", "encode_chrome"]),
)
def test_both_encode_the_same_bytes(c_core, rows, first, run_id, offset, encoder):
    first = min(first, len(rows))
    packed = b"".join(ENTRY.pack(*entry) for entry, _ in rows)
    parts = tuple(part for _, part in rows[first:])
    arguments = (packed, first, parts, (b"", b"tail"), b"common", run_id, offset)
    assert getattr(c_core, encoder)(*arguments) == getattr(fallback, encoder)(*arguments)


@pytest.mark.parametrize(
    ("first", "parts", "per_thread"),
    [
        (0, (b"", b""), (b"",)),
        (-1, (b"",), (b"",)),
        (2, (), ()),
        (0, (b"",), ()),
        (0, (1,), (b"",)),
    ],
)
def test_encoding_refuses_parts_that_do_not_match_the_entries(core, first, parts, per_thread):
    for encode in (core.encode_otlp, core.encode_chrome):
        with pytest.raises((ValueError, IndexError, TypeError)):
            encode(ENTRY.pack(0, 1, -1, 0), first, parts, per_thread, b"", 1, 0)


def test_times_are_on_pythons_monotonic_clock(core):
    driver = Driver(core)
    before = time.monotonic_ns()
    driver.recorder.begin(JOBS[0])
    between = time.monotonic_ns()
    driver.recorder.end(JOBS[0])
    _, start, end, _ = driver.recorder.entry(0)
    assert before <= start <= between <= end <= time.monotonic_ns()


def test_many_threads_lose_and_cross_nothing(core):
    driver = Driver(core, capacity=10**6)
    outer, inner, _ = JOBS
    together = threading.Barrier(8)

    def work(_):
        together.wait()
        for _ in range(2000):
            driver.recorder.begin(outer)
            driver.recorder.begin(inner)
            driver.recorder.end(inner)
            driver.recorder.end(outer)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)

    recorded, shape, dropped, is_nested = driver.finish()
    assert len(recorded) == 32000
    assert dropped == 0
    assert is_nested
    assert driver.misuse == []
    for job, (parent, thread) in zip(recorded, shape, strict=True):
        if job is outer:
            assert parent == -1
        else:
            assert recorded[parent] is outer
            assert shape[parent][1] == thread


def test_the_c_core_leaks_no_references(c_core):
    job, thread, text = oi.Job("counted"), Thread(1, "counted"), b"counted bytes"
    current_run, open_timing = ContextVar("run"), ContextVar("timing")

    class Event(c_core.Stopwatch):
        def _stop(self, end_ns):
            open_timing.set(None)

    def exercise():
        driver = Driver(c_core)
        token = current_run.set(SimpleNamespace(_recorder=driver.recorder))
        for _ in range(2):  # the second time, after the end
            for call in [
                ("begin", job),
                ("scoped", job),
                ("tally", job),
                ("find", job),
                ("end", text),
            ]:
                driver.call(*call)
            for times in ((1, 2), (2, 1), (0, 2**70)):
                driver.recorder.add(job, *times, None)
            driver.recorder.extend((job,), ENTRY.pack(0, 1, -1, 0), (thread,), 0)
            with contextlib.suppress(ValueError):
                driver.recorder.extend((job, text), bytes(48), (thread,), 0)
            with event, event:
                driver.recorder.stacked_within(0)
                driver.recorder.open_entries()
                driver.recorder.entry(0)
            driver.recorder.end(job)
            _, entries, *_ = driver.recorder.finish(0, time.monotonic_ns())
        current_run.reset(token)
        for encode in (c_core.encode_otlp, c_core.encode_chrome):
            encode(entries, 0, (text, None), (text, text), text, 1, 0)
            with contextlib.suppress(TypeError):
                encode(entries, 0, (job,), (text, text), text, 1, 0)

    def counts():
        gc.collect()
        return [sys.getrefcount(held) for held in (job, thread, text, event, current_thread())]

    event = Event(open_timing, current_run)
    copy_context().run(exercise)
    tracemalloc.start()
    try:
        before = counts()
        for _ in range(2000):
            copy_context().run(exercise)
        after, (kept_bytes, _) = counts(), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert after == before
    assert kept_bytes < 2000 * 16  # less than the smallest object, for each time


def test_the_stopwatch_refuses_misuse(c_core):
    with pytest.raises(TypeError, match="never initialised"):
        c_core.Stopwatch.__new__(c_core.Stopwatch).__enter__()
    with pytest.raises(TypeError):
        c_core.Stopwatch(1, 2)
