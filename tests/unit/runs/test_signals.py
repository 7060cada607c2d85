"""An exception that a signal handler raises reaches the caller, wherever it lands."""

import functools
import itertools
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
from opentelemetry import trace

import otel_infer as oi
from otel_infer._core import core
from otel_infer._run.context import current_run
from otel_infer._util.interrupts import new_lock
from otel_infer.adapters import TracedEngine, TracedModel
from support.inference import infer

JOB = oi.Job("a")


def interrupted_at(count, action):
    """Run a handler as the `count`th function of ours begins, or as it has called one in C.

    Those are the places where Python runs real ones. Returns False if there were not so many.
    """
    package, left = str(Path(oi.__file__).parent), [count]

    def handler(number, frame):
        raise TimeoutError

    def watch(frame, happening, called):
        if happening == "c_return" and called.__name__ == "__enter__":
            return  # Newer Pythons report this call, but run no handler before the block.
        # Within the SDK's `end`, which may use one of our locks, a signal can lose the span.
        in_the_sdk = frame.f_back.f_code.co_qualname == "Span.end"
        is_ours = frame.f_code.co_filename.startswith(package) and not in_the_sdk
        # The pure-Python core cannot guard its own first instruction.
        if happening in ("call", "c_return") and is_ours and frame.f_code.co_name != "retrying":
            left[0] -= 1
            if left[0] == 0:
                handler(signal.SIGALRM, frame)

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        sys.setprofile(watch)
        try:
            action()
        finally:
            sys.setprofile(None)
    except TimeoutError:
        return True
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert left[0] > 0, f"swallowed at {count}"
    return False


def test_at_every_point_of_a_run_the_counts_stay_exact(traced):
    def action():
        with traced.run("m") as run:
            began.append(run)
            with run.job(JOB):
                run.begin(JOB)
                run.end(JOB)

    began, count = [], 1
    traced.telemetry.add_observer(oi.ExecutionObserver())
    while interrupted_at(count, action):
        assert not trace.get_current_span().get_span_context().is_valid, count
        assert current_run.get() is None, count
        count += 1
    spans = traced.spans()
    runs = {span.span_id for span in spans if span.name == "infer m"}
    assert count > 50
    assert len({span.span_id for span in spans}) == len(spans)
    assert runs >= {f"{run.span.get_span_context().span_id:016x}" for run in began}
    assert all(stats.pending == 0 for stats in traced.telemetry.stats().values())


@pytest.mark.usefixtures("clock")  # so that no step is slow, and takes another path
def test_at_every_point_of_an_engines_step_the_context_is_restored(configure):
    def action():
        with engine.step({"a": 1}, 8):
            pass

    host = configure(detail=oi.Detail(ratio=0))._host
    engine, count = TracedEngine(TracedModel(host, "m", "toy"), "toy"), 1
    engine.add_request("a", 8)
    while interrupted_at(count, action):
        assert not trace.get_current_span().get_span_context().is_valid, count
        assert current_run.get() is None, count
        assert not engine._ledger.step_began_ns, count
        count += 1
    assert count > 10


@pytest.mark.usefixtures("clock")
def test_a_step_whose_beginning_is_interrupted_holds_up_no_other(configure):
    host = configure(detail=oi.Detail(ratio=0))._host
    engine, count = TracedEngine(TracedModel(host, "m", "toy"), "toy"), 1
    while interrupted_at(count, (step := engine.step({"a": 1, "b": 1}, 8)).begin):
        assert step.run is None or not step.run._is_open, count
        assert (engine._ledger.step_began_ns, engine._in_flight) == (0, []), count
        count += 1
    assert count > 10


def raise_and_forget(number, frame):
    del number, frame
    raise TimeoutError


def replace_itself(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


class Handler:
    def __call__(self, number, frame):
        del number, frame
        raise TimeoutError


@pytest.mark.parametrize(
    "handler", [raise_and_forget, replace_itself, Handler(), functools.partial(raise_and_forget)]
)
def test_each_kind_of_handler_is_told_from_a_fault(configure, handler, caplog):
    class Signalled(oi.ExecutionObserver):
        def on_run_begin(self, run):
            if run.model == "signalled":
                signal.raise_signal(signal.SIGUSR1)
            raise TimeoutError

    telemetry, previous = configure(), signal.signal(signal.SIGUSR1, handler)
    telemetry.add_observer(Signalled())
    try:
        infer(telemetry, model="faulty")
        with pytest.raises(TimeoutError):
            infer(telemetry, model="signalled")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert "Signalled.on_run_begin raised" in caplog.text


def test_an_executor_starts_no_further_job(configure):
    ran, previous = [], signal.signal(signal.SIGUSR1, raise_and_forget)
    jobs = [
        oi.CallableJob("first", lambda: signal.raise_signal(signal.SIGUSR1)),
        oi.CallableJob("second", lambda: ran.append(None)),
    ]
    try:
        with pytest.raises(TimeoutError):
            oi.LinearExecutor(configure(), "m", jobs).run()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert ran == []


def test_a_clean_up_that_is_interrupted_twice_keeps_both_exceptions():
    errors = iter([TimeoutError, KeyboardInterrupt])

    class Scope:
        @core.retry_if_interrupted
        def clean_up(self):
            raise next(errors)

    with pytest.raises(KeyboardInterrupt) as raised:
        Scope().clean_up()
    first = raised.value.__context__
    assert isinstance(first, TimeoutError)
    assert traceback.extract_tb(first.__traceback__)[-1].name == "clean_up"


needs_guarded_lock = pytest.mark.skipif(
    sys.version_info[:2] != (3, 14), reason="only Python 3.14 needs the guard"
)


@needs_guarded_lock
def test_two_signals_that_arrive_while_a_lock_is_awaited_leave_it_free():
    lock, held, waiter = new_lock(), threading.Event(), threading.get_ident()
    numbers = signal.SIGUSR1, signal.SIGUSR2

    def interrupt(_, frame):
        if frame.f_code is lock.__enter__.__code__:
            raise TimeoutError

    def hold():
        with lock:
            held.set()
            while sys._current_frames()[waiter].f_code is not lock.__enter__.__code__:
                time.sleep(0.01)
            # Sent to this thread, they do not wake the waiter, which meets them with the lock.
            for number in numbers:
                signal.pthread_kill(threading.get_ident(), number)

    previous = {number: signal.signal(number, interrupt) for number in numbers}
    holder = threading.Thread(target=hold)
    holder.start()
    try:
        held.wait()
        with pytest.raises(TimeoutError), lock:
            pass
    finally:
        holder.join()
        for number, handler in previous.items():
            signal.signal(number, handler)
    assert not lock.locked()


@needs_guarded_lock
@pytest.mark.parametrize("line", range(3))
def test_an_interrupted_second_entry_to_a_lock_keeps_the_first(line):
    lock, lines, previous = new_lock(), itertools.count(), sys.gettrace()

    def interrupt(frame, event, _):
        if frame.f_code is lock.__enter__.__code__ and event == "line" and next(lines) == line:
            raise TimeoutError
        return interrupt

    with lock:
        sys.settrace(interrupt)
        try:
            with pytest.raises(TimeoutError), lock:
                pass
        finally:
            sys.settrace(previous)
        assert lock.locked()
    assert not lock.locked()
