"""What all the runs of one model have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from otel_infer._model.records import Annotations


@dataclass(slots=True, eq=False)
class RunSpec:
    model: str
    described: Annotations  # as each run begins
    find_route: Callable[[], Any]
    is_load: bool = False
    memory: bool = False
    # True where job times must be asked for beforehand, and slow the run.
    detail_slows: bool = False
    # True where recording costs so little that every run's jobs go into the baseline.
    jobs_are_cheap: bool = True
    # From a run's start and end: how long the runtime spent compiling in between.
    compile_ns: Callable[[int, int], int] | None = None
    plan: Any = None  # by which the C core starts and ends its ordinary runs
