"""Measures the times for which a run was held up, from its counters and those of its process."""

import sys
from collections.abc import Iterator
from typing import Final

from otel_infer._core.fallback import Vitals
from otel_infer._util.process import WORKER_PREFIX
from otel_infer._util.text import counted, duration
from otel_infer._verdict.evidence import UNKNOWN, Evidence, Part, cpu_of_others

TIME_SLICE_NS: Final = 4_000_000  # about the longest for which Linux lets a rival have a core
_BUSY_THROUGHOUT: Final = 0.8  # of the time for which a run was blocked
# The kernel divides CPU time between user and system by sampling at each tick of 4 ms.
_SYSTEM_TIME_ERROR_NS: Final = 8_000_000
_MIN_FAULTS: Final = 16
_MIN_FAULT_NS: Final = 250
_SLOW_FAULT_NS: Final = 5_000  # as in a virtual machine, or where one fault maps many pages
_MAX_FAULT_NS: Final = 500_000  # to clear a huge page
_MAX_DISK_READ_NS: Final = 20_000_000


def _extra_time_off_core(run: Evidence) -> float:
    """Return how much longer than usual the thread was not running."""
    if run.vitals.cpu is None or run.usual.cpu is None:
        return 0
    return max(0, run.duration_ns - run.vitals.cpu - (run.usual_ns - run.usual.cpu))


def _busiest_thread(threads: dict[str, float]) -> tuple[str, bool]:
    """Describe the thread that ran the most, and say whether it is one of ours."""
    name = max(threads, key=threads.__getitem__, default="")
    is_ours = name.startswith(WORKER_PREFIX)
    return "otel-infer's own worker" if is_ours else f"the Python thread {name[:80]!r}", is_ours


def _own_wait(run: Evidence, off_core: float) -> float:
    """Return for how much of its extra time off a core the thread was ready to run."""
    vitals = run.vitals
    # A thread that never gave up its core was ready throughout, even if a hypervisor took it. But
    # gVisor counts no switches, and has no run queue to show.
    if vitals.voluntary == 0 and (vitals.queue_wait is not None or vitals.involuntary):
        return off_core
    return min(off_core, run.extra("queue_wait"))


def _most_lost_by_helpers(vitals: Vitals) -> float:
    """Bound the time that other threads lost, as a time slice for each of their preemptions."""
    return max(0, (vitals.process_involuntary or 0) - (vitals.involuntary or 0)) * TIME_SLICE_NS


def most_time_without_core(vitals: Vitals) -> float:
    """Bound the time for which a run's thread, or a helper that it waited for, had no core."""
    return (vitals.queue_wait or 0) + _most_lost_by_helpers(vitals)


def _helper_wait(run: Evidence, blocked: float) -> float:
    """Estimate for how long the run was held up by helper threads that had no core.

    A thread that waits for a helper spins or sleeps, so its own run queue shows nothing. While
    it takes page faults, it waits for none.
    """
    if not run.helpers:
        return 0
    worked = sum(part.ns for part in faults(run))
    spun = min(max(0, run.extra("cpu") - worked), _most_lost_by_helpers(run.vitals))
    return max(0, min(run.pool_wait_ns, spun + blocked))


def _overload(run: Evidence, blocked: float, waited: float, for_helpers: float) -> Part:
    """Estimate the time that went to the process's other runs, if those filled its cores.

    A run is then also blocked behind a runtime's queue, or a GIL whose holder has no core, and it
    does the work of helpers that serve another run.
    """
    is_throttled = (run.throttled_ns or 0) > (waited + for_helpers) / 2
    overlap = (run.vitals.overlap or 0) if run.is_overloaded and not is_throttled else 0
    shared = min(1, overlap / run.duration_ns)
    unhelped = min(run.extra("cpu"), run.helpers * run.usual_ns * shared / 2)
    lost = min(blocked + waited + max(for_helpers, unhelped), overlap)
    others, cores = overlap / run.duration_ns, counted(run.cores, "core")
    clause = (
        f"it lost about {duration(lost)} to other runs of this process,"
        f" of which an average of {others:.1f} shared its {cores}"
    )
    return Part("overload", lost, clause, stretches=True)


def _cpu_wait(run: Evidence, waited: float, by_helpers: bool) -> Part:
    """Attribute a wait for a core to the container's quota, or else to other work."""
    clause = f"the thread was ready but had no core for {duration(waited)}"
    if by_helpers:
        clause = f"the runtime's threads lost their cores for about {duration(waited)}"
    if run.throttled_ns and run.throttled_ns >= waited / 2:
        quota = f"the container's CPU quota ran out for {duration(run.throttled_ns)}"
        return Part("cpu_throttled", waited, f"{clause}, as {quota}")
    thread, is_ours = _busiest_thread(run.busy_threads)
    if max(run.busy_threads.values(), default=0) >= waited / 2:
        return Part("cpu_wait", waited, f"{clause} while {thread} ran", is_ours, stretches=True)
    return Part("cpu_wait", waited, clause, stretches=True)


def _most_for_the_gil(wakings: float) -> float:
    """Bound a wait for the GIL, in which a thread wakes once in each switch interval."""
    return wakings * sys.getswitchinterval() * 1.25e9


def _gil_wait_for_runs(run: Evidence, blocked: float) -> Part:
    """Estimate the wait for a GIL that other runs held. A native runtime's runs let go of it."""
    held = min(run.others_in_runs_ns, run.vitals.overlap or 0) if run.jobs_need_the_gil else 0
    waited = min(blocked, _most_for_the_gil(run.extra("voluntary")), held)
    return Part(
        "gil", waited, f"the thread waited {duration(waited)} for the GIL beside other runs"
    )


def _gil_wait(run: Evidence, blocked: float) -> Part:
    """Estimate how much of the blocked time was a wait for the GIL, held outside any run."""
    longest = max(run.gil_holders.values(), default=0)
    # A thread that was busy throughout outweighs a usual count of wakings, which may vary widely.
    wakings = (
        run.vitals.voluntary if longest >= _BUSY_THROUGHOUT * blocked else run.extra("voluntary")
    )
    by_switches = _most_for_the_gil(wakings or 0)
    # On a busy machine, the thread that holds it may itself be without a core for much of the time.
    held = 4 * sum(run.gil_holders.values())
    if run.is_overloaded:
        # Any thread that awaits a core then looks like a holder, so one of them must stand out.
        others = sum(run.gil_holders.values()) - longest
        held = 2 * longest * (longest > max(blocked / 3, 2 * others, sys.getswitchinterval() * 1e9))
    waited = min(blocked, by_switches, held)
    # A thread that came and went between two readings shows only in the process's CPU time.
    seen = sum(run.busy_threads.values()) + run.helpers * run.usual_ns
    unseen = 0 if run.is_overloaded else cpu_of_others(run.vitals) - seen
    for_any = min(blocked, by_switches, 4 * unseen)
    if for_any > 2 * waited and blocked / 2 <= by_switches <= 4 * blocked:
        if run.helpers:  # That time may be theirs.
            clause = f"the thread was blocked for {duration(for_any)}, perhaps by the GIL"
            return Part(UNKNOWN, for_any, clause)
        clause = f"the thread waited {duration(for_any)} for the GIL while another thread ran"
        return Part("gil", for_any, clause)
    thread, is_ours = _busiest_thread(run.gil_holders)
    clause = f"the thread waited {duration(waited)} for the GIL while {thread} ran"
    return Part("gil", waited, clause, is_ours)


def _blocked_in_a_launch(run: Evidence, blocked: float) -> float:
    """Return the blocked time that one launch holds, and that is left for the device.

    Other threads take the GIL whenever the host waits, so only one that kept it says otherwise.
    """
    if max(run.gil_holders.values(), default=0) >= _BUSY_THROUGHOUT * blocked:
        return 0
    excesses = [job.own_ns - job.share * run.usual_ns for job in run.job_times if job.is_launch]
    return min(blocked, max([0, *excesses]))


def pauses(run: Evidence) -> Iterator[Part]:
    """Yield the times for which the run was held up, with the surest first."""
    if run.compile_ns:
        yield Part("compile", run.compile_ns, f"it spent {duration(run.compile_ns)} compiling")
    vitals, off_core = run.vitals, _extra_time_off_core(run)
    own_wait = _own_wait(run, off_core)
    blocked, waited = off_core - own_wait, own_wait
    # Where the run fills the process's cores, any other thread that runs takes one from it.
    is_crowded = run.helpers + 1.5 >= run.cores and not run.throttled_ns

    own_gc = run.extra("own_gc")
    others_gc = min(blocked + waited * is_crowded, max(0, run.extra("gc") - own_gc))
    if collected := own_gc + others_gc:
        where = " on another thread" if others_gc > own_gc else ""
        clause = f"Python's garbage collector held it up for {duration(collected)}{where}"
        yield Part("gc", collected, clause)
    blocked, waited = max(0, blocked - others_gc), min(waited, waited + blocked - others_gc)
    blocked -= _blocked_in_a_launch(run, blocked)

    if vitals.queue_wait is not None and vitals.gc is not None:
        yield (named := _gil_wait(run, blocked))
    else:
        clause = f"the thread was off its core for {duration(blocked)}, for a reason not known here"
        yield (named := Part(UNKNOWN, blocked, clause))
    blocked -= named.ns
    for_helpers = _helper_wait(run, blocked)
    blocked -= max(0, for_helpers - run.extra("cpu"))
    yield (overload := _overload(run, blocked, waited, for_helpers))
    yield _cpu_wait(run, waited + for_helpers - overload.ns, by_helpers=for_helpers > waited)
    if not overload.ns:
        yield _gil_wait_for_runs(run, blocked)
    # Many kernels count stolen time as the thread's own.
    stolen = min(run.extra("cpu") - run.device_tail_ns, run.stolen_ns - own_wait)
    yield Part("cpu_wait", stolen, f"a hypervisor took a core away for about {duration(stolen)}")


def faults(run: Evidence) -> Iterator[Part]:
    """Estimate the time in page faults, which the kernel counts but does not time."""
    minor, major, spent = run.extra("minor_faults"), run.extra("major_faults"), 0.0
    if minor >= _MIN_FAULTS:
        sampled = run.extra("system")
        plausible = min(sampled + _SYSTEM_TIME_ERROR_NS, minor * _SLOW_FAULT_NS)
        in_kernel = max(sampled - _SYSTEM_TIME_ERROR_NS / 2, plausible, minor * _MIN_FAULT_NS)
        spent = min(run.extra("cpu"), in_kernel, minor * _MAX_FAULT_NS)
    spent += min(_extra_time_off_core(run), major * _MAX_DISK_READ_NS)
    if spent:
        clause = f"{minor + major:,.0f} more page faults than usual took about {duration(spent)}"
        yield Part("page_faults", spent, clause)
