"""Measures rivals in turn, round after round, so that the machine's moods hit them all alike."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

# Does one round, and returns the cost of one unit of it.
Round = Callable[[], float]


def cpu_ns(work: Callable[[], object], units: int = 1) -> float:
    """The whole process's CPU time, workers included, for each unit."""
    started = time.process_time_ns()
    work()
    return (time.process_time_ns() - started) / units


def thread_ns(work: Callable[[], object]) -> int:
    """The calling thread's CPU time."""
    started = time.thread_time_ns()
    work()
    return time.thread_time_ns() - started


def interleave(rivals: Mapping[str, Round], rounds: int) -> dict[str, list[float]]:
    """The first round warms up and is not kept. The order rotates."""
    names = list(rivals)
    costs: dict[str, list[float]] = {name: [] for name in names}
    gc.collect()
    for number in range(rounds + 1):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            costs[name].append(rivals[name]())
    return {name: values[1:] for name, values in costs.items()}


@dataclass(frozen=True)
class Result:
    """One row of the table. Its ratio is the median of the rounds' ratios."""

    measure: str
    ours: list[float]
    rival_name: str
    rival: list[float]
    at_most: float | None = None
    times_cheaper: float | None = None
    unit: str = "ns"

    @property
    def ratios(self) -> list[float]:
        return [a / b for a, b in zip(self.ours, self.rival, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def met(self) -> bool | None:
        if self.times_cheaper is not None:
            return 1 / self.ratio >= self.times_cheaper
        return None if self.at_most is None else self.ratio <= self.at_most
