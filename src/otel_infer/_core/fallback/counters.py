"""A run's clock. The C core's also reads the system's counters, at the same two moments."""

import time
from typing import NamedTuple


class Vitals(NamedTuple):
    """How much each counter grew. None where it is not known. Times are nanoseconds."""

    # Of the thread, if the run ended on the one that began it.
    cpu: float | None = None
    system: float | None = None  # the part of `cpu` in the kernel, which is only sampled
    queue_wait: float | None = None
    voluntary: float | None = None  # switches
    involuntary: float | None = None
    minor_faults: float | None = None
    major_faults: float | None = None
    own_gc: float | None = None
    # Of the whole process.
    gc: float | None = None
    process_cpu: float | None = None
    process_involuntary: float | None = None


class RunCounters:
    __slots__ = ("end_ns", "start_ns")

    def __init__(self) -> None:
        self.start_ns, self.end_ns = time.monotonic_ns(), 0

    def stop(self) -> int | None:
        """Returns the thread's CPU time. Only the first call reads anything."""
        self.end_ns = self.end_ns or time.monotonic_ns()
        return None

    def stop_elsewhere(self, at_ns: int) -> None:
        """For work that other threads did. It ended at `at_ns`, unless that is outside the run."""
        now_ns = time.monotonic_ns()
        self.end_ns = self.end_ns or (at_ns if self.start_ns <= at_ns < now_ns else now_ns)

    def counts(self) -> tuple[float | None, ...]:
        """In the order of `Vitals`."""
        return Vitals()

    def collections(self) -> list[tuple[int, int]]:
        """The starts and ends of the longer garbage collections that the thread ran meanwhile."""
        return []
