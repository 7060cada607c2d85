"""The time for which a run was held up by something other than its own work."""

import sys
from collections.abc import Iterator
from typing import Final, NamedTuple

from otel_infer._util.process import WORKER_PREFIX
from otel_infer._util.units import duration
from otel_infer._verdict.evidence import Evidence

UNKNOWN: Final = "unknown"
PAUSES: Final = ("compile", "gc", "gil", "cpu_wait", "cpu_throttled", "page_faults")

_TIME_SLICE_NS: Final = 4_000_000  # about the longest for which Linux lets a rival have a core
_FEWEST_FAULTS: Final = 16
_CHEAPEST_FAULT_NS: Final = 250
_DEAREST_FAULT_NS: Final = 500_000  # to clear a huge page
_DEAREST_READ_NS: Final = 20_000_000


class Part(NamedTuple):
    """What one cause can account for, at the most, and the evidence in words."""

    cause: str
    ns: float
    clause: str
    is_ours: bool = False
    job: str | None = None


def _extra_time_off_core(run: Evidence) -> float:
    if run.vitals.cpu is None or run.usual.cpu is None:
        return 0
    return max(0, run.duration_ns - run.vitals.cpu - (run.usual_ns - run.usual.cpu))


def _busiest_thread(run: Evidence) -> tuple[str, bool]:
    name = max(run.busy_threads, key=run.busy_threads.__getitem__, default="")
    is_ours = name.startswith(WORKER_PREFIX)
    return "otel-infer's own worker" if is_ours else f"the Python thread {name[:80]!r}", is_ours


def _compiling(run: Evidence) -> Iterator[Part]:
    if run.compile_ns:
        yield Part("compile", run.compile_ns, f"it spent {duration(run.compile_ns)} compiling")


def _no_core(run: Evidence, waited: float, clause: str) -> Part:
    if run.throttled_ns and run.throttled_ns >= waited / 2:
        quota = f"the container's CPU quota ran out for {duration(run.throttled_ns)}"
        return Part("cpu_throttled", waited, f"{clause}, as {quota}")
    thread, is_ours = _busiest_thread(run)
    if is_ours and max(run.busy_threads.values()) >= waited / 2:
        return Part("cpu_wait", waited, f"{clause} while {thread} ran", is_ours=True)
    return Part("cpu_wait", waited, clause)


def _waiting_for_cores(run: Evidence, own_wait: float) -> Iterator[Part]:
    """A thread that waits for a helper of the runtime's spins, so its own counters show nothing."""
    vitals, usual, helpers_wait = run.vitals, run.usual, 0.0
    preemptions = run.extra("process_involuntary") - run.extra("involuntary")
    if vitals.process_cpu and vitals.cpu and usual.process_cpu and usual.cpu and preemptions > 0:
        usual_helpers = (usual.process_cpu - usual.cpu) / run.usual_ns
        missing = usual_helpers * run.duration_ns - (vitals.process_cpu - vitals.cpu)
        if usual_helpers > 0.25:
            helpers_wait = max(0, min(missing, preemptions * _TIME_SLICE_NS))
    if helpers_wait > own_wait:
        clause = f"its threads lost their cores {run.extra('process_involuntary'):.0f} more times"
        waited = own_wait + helpers_wait
        yield _no_core(run, waited, f"{clause} than usual, for about {duration(waited)} in all")
    elif own_wait:
        clause = f"the thread was ready but had no core for {duration(own_wait)}"
        yield _no_core(run, own_wait + helpers_wait, clause)


def _waiting_for_the_gil(run: Evidence, blocked: float) -> Iterator[Part]:
    # A thread that wants the GIL wakes once in each switch interval, and one that sleeps does not.
    by_switches = run.extra("voluntary") * sys.getswitchinterval() * 1.25e9
    # On a busy machine, the thread that holds it may itself be without a core for much of the time.
    if waited := min(blocked, by_switches, 4 * sum(run.busy_threads.values())):
        thread, is_ours = _busiest_thread(run)
        clause = f"the thread waited {duration(waited)} for the GIL while {thread} ran"
        yield Part("gil", waited, clause, is_ours)


def pauses(run: Evidence) -> Iterator[Part]:
    """The surest come first, since they may overlap."""
    yield from _compiling(run)
    vitals, off_core = run.vitals, _extra_time_off_core(run)
    # A thread that never gave up its core was ready throughout, even if a hypervisor took it.
    waited = off_core if vitals.voluntary == 0 else min(off_core, run.extra("queue_wait"))
    blocked = off_core - waited
    own_gc = run.extra("own_gc")
    others_gc = min(blocked, max(0, run.extra("gc") - own_gc))
    if collected := own_gc + others_gc:
        where = " on another thread" if others_gc > own_gc else ""
        clause = f"Python's garbage collector held it up for {duration(collected)}{where}"
        yield Part("gc", collected, clause)
    yield from _waiting_for_cores(run, waited)
    blocked -= others_gc
    if vitals.queue_wait is not None and vitals.gc is not None:
        yield from _waiting_for_the_gil(run, blocked)
    elif blocked:
        clause = f"the thread was off its core for {duration(blocked)}, for a reason not known here"
        yield Part(UNKNOWN, blocked, clause)


def faults(run: Evidence) -> Iterator[Part]:
    """An estimate, since the kernel counts faults but does not time them."""
    minor, major, spent = run.extra("minor_faults"), run.extra("major_faults"), 0.0
    if minor >= _FEWEST_FAULTS:
        in_kernel = max(run.extra("system"), minor * _CHEAPEST_FAULT_NS)
        spent = min(run.extra("cpu"), in_kernel, minor * _DEAREST_FAULT_NS)
    spent += min(_extra_time_off_core(run), major * _DEAREST_READ_NS)
    if spent:
        clause = f"{minor + major:,.0f} more page faults than usual took about {duration(spent)}"
        yield Part("page_faults", spent, clause)
