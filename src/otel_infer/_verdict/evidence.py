"""All that is known of one slow run, beside what is usual."""

import math
from dataclasses import dataclass, field
from statistics import median_low
from typing import Final, NamedTuple

from otel_infer._core.fallback.counters import Vitals
from otel_infer._model.shapes import InputShapes
from otel_infer._verdict.durations import Sample

_RUNS_COMPARED: Final = 7
_RUNS_AVERAGED: Final = 32
_FEWEST_HELPERS: Final = 0.25


class Suspect(NamedTuple):
    """A job, or the time in no job. The last four are of the job's longest execution."""

    own_ns: int
    share: float  # of an ordinary run
    entry: int | None = None
    name: str = ""
    start_ns: int = 0
    end_ns: int = 0


@dataclass(slots=True)
class Evidence:
    duration_ns: int
    typical_ns: float
    vitals: Vitals
    usual: Vitals  # of an ordinary run that lasts `usual_ns`
    usual_ns: float
    shapes: InputShapes | None
    usual_shapes: InputShapes | None = None
    proportional_ns: float = 0  # a time in proportion to its input, if that is larger than usual
    is_new_shape: bool = False
    idle_ns: int = 0  # if it was far longer than usual
    slowed_by_us: bool = False  # unlike the runs that it is compared with
    helpers: float = 0  # how many other threads work in an ordinary run
    cores: float = math.inf  # that the thread may use
    compile_ns: int = 0
    throttled_ns: int | None = None
    busy_threads: dict[str, float] = field(default_factory=dict)
    collections: list[tuple[int, int]] = field(default_factory=list)
    suspects: list[Suspect] = field(default_factory=list)
    jobs_need_the_gil: bool = True

    def extra(self, counter: str) -> float:
        """How much more of a counter there was than usual. 0 if that is not known."""
        own, usual = getattr(self.vitals, counter), getattr(self.usual, counter)
        return 0 if own is None or usual is None else max(0, own - usual)


def cpu_of_others(vitals: Vitals) -> float:
    return max(0, vitals.process_cpu - vitals.cpu) if vitals.process_cpu and vitals.cpu else 0


def usual_helpers(samples: list[Sample]) -> float:
    """A mean, since the kernel adds up a running thread's time only at each tick."""
    ordinary = [one for one in samples if not one.slow][-_RUNS_AVERAGED:]
    cpu_ns = sum(cpu_of_others(Vitals(*one.counters.counts())) for one in ordinary)
    helpers = cpu_ns / (sum(one.duration_ns for one in ordinary) or 1)
    return helpers if helpers > _FEWEST_HELPERS else 0


def stretch(shapes: InputShapes, samples: list[Sample]) -> float:
    """By how many times a dimension exceeds any ordinary run's. The total size can hide that."""
    own = shapes.lengths()
    longest = dict.fromkeys(own, 0)
    for other in {one.shapes for one in samples if one.shapes and not one.slow}:
        for key, length in other.lengths().items():
            longest[key] = max(longest.get(key, 0), length)
    return max((length / longest[key] for key, length in own.items() if longest[key]), default=1)


def usual_vitals(samples: list[Sample], duration_ns: float) -> Vitals:
    """From the ordinary runs that came nearest to that duration, scaled to it."""
    ordinary = [one for one in samples if not one.slow] or samples
    nearest = sorted(ordinary, key=lambda one: abs(one.duration_ns - duration_ns))
    scaled = [
        [count and count * duration_ns / (one.duration_ns or 1) for count in one.counters.counts()]
        for one in nearest[:_RUNS_COMPARED]
    ]
    known = (
        [count for count in column if count is not None] for column in zip(*scaled, strict=True)
    )
    return Vitals(*(median_low(counts) if counts else None for counts in known))
