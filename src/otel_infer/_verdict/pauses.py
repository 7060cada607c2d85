"""The time for which a run was held up by something other than its own work."""

import sys
from collections.abc import Iterator
from typing import Final, NamedTuple

from otel_infer._util.process import WORKER_PREFIX
from otel_infer._util.units import duration
from otel_infer._verdict.evidence import Evidence, cpu_of_others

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


def _wait_of_helpers(run: Evidence) -> float:
    """A thread that waits for a helper of the runtime's spins, so its own counters show nothing."""
    preemptions = run.extra("process_involuntary") - run.extra("involuntary")
    missing = run.helpers * run.duration_ns - cpu_of_others(run.vitals)
    missing += min(sum(run.busy_threads.values()), cpu_of_others(run.vitals))
    lost = min(missing, preemptions * _TIME_SLICE_NS, run.extra("cpu"))
    return max(0, lost) if run.helpers else 0


def _no_core(run: Evidence, waited: float, by_helpers: bool) -> Part:
    clause = f"the thread was ready but had no core for {duration(waited)}"
    if by_helpers:
        clause = f"the runtime's threads lost their cores for about {duration(waited)}"
    if run.throttled_ns and run.throttled_ns >= waited / 2:
        quota = f"the container's CPU quota ran out for {duration(run.throttled_ns)}"
        return Part("cpu_throttled", waited, f"{clause}, as {quota}")
    thread, is_ours = _busiest_thread(run)
    if max(run.busy_threads.values(), default=0) >= waited / 2:
        return Part("cpu_wait", waited, f"{clause} while {thread} ran", is_ours)
    return Part("cpu_wait", waited, clause)


def _waiting_for_the_gil(run: Evidence, blocked: float, displaced: float) -> Part:
    """`displaced` is the time without a core that a busy Python thread would account for."""
    # A thread that wants the GIL wakes once in each switch interval, and one that sleeps does not.
    by_switches = run.extra("voluntary") * sys.getswitchinterval() * 1.25e9
    # On a busy machine, the thread that holds it may itself be without a core for much of the time.
    ran = sum(run.busy_threads.values())
    waited = min(blocked, by_switches, 4 * ran)
    # A thread that came and went between two readings shows only in the process's CPU time.
    for_any = min(blocked, by_switches, 4 * cpu_of_others(run.vitals))
    if for_any > 2 * waited and blocked / 2 <= by_switches <= 4 * blocked:
        if run.helpers:  # That time may be theirs.
            clause = f"the thread was blocked for {duration(for_any)}, perhaps by the GIL"
            return Part(UNKNOWN, for_any, clause)
        clause = f"the thread waited {duration(for_any)} for the GIL while another thread ran"
        return Part("gil", for_any, clause)
    thread, is_ours = _busiest_thread(run)
    taken = max(0, min(displaced, ran - waited)) if by_switches else 0
    what = "the GIL, or for a core," if taken else "the GIL"
    clause = f"the thread waited {duration(waited + taken)} for {what} while {thread} ran"
    return Part("gil", waited + taken, clause, is_ours)


def pauses(run: Evidence) -> Iterator[Part]:
    """The surest come first, since they may overlap."""
    if run.compile_ns:
        yield Part("compile", run.compile_ns, f"it spent {duration(run.compile_ns)} compiling")
    vitals, off_core = run.vitals, _extra_time_off_core(run)
    # A thread that never gave up its core was ready throughout, even if a hypervisor took it.
    own_wait = off_core if vitals.voluntary == 0 else min(off_core, run.extra("queue_wait"))
    blocked, waited = off_core - own_wait, own_wait + _wait_of_helpers(run)
    by_helpers = waited > 2 * own_wait
    # Where the run fills the process's cores, any other thread that runs takes one from it.
    is_crowded = run.helpers + 1.5 >= run.cores and not run.throttled_ns

    own_gc = run.extra("own_gc")
    others_gc = min(blocked + waited * is_crowded, max(0, run.extra("gc") - own_gc))
    if collected := own_gc + others_gc:
        where = " on another thread" if others_gc > own_gc else ""
        clause = f"Python's garbage collector held it up for {duration(collected)}{where}"
        yield Part("gc", collected, clause)
    blocked, waited = max(0, blocked - others_gc), min(waited, waited + blocked - others_gc)

    if vitals.queue_wait is not None and vitals.gc is not None:
        rest = _waiting_for_the_gil(run, blocked, waited * is_crowded)
    else:
        clause = f"the thread was off its core for {duration(blocked)}, for a reason not known here"
        rest = Part(UNKNOWN, blocked, clause)
    yield _no_core(run, min(waited, waited + blocked - rest.ns), by_helpers)
    yield rest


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
