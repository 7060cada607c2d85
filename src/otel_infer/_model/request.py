"""What is known of a run before it begins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from otel_infer._model import attributes as names
from otel_infer._model.records import Annotations


@dataclass(slots=True)
class RunRequest:
    """Never changed, so an adapter can make one for all the runs of a model."""

    model: str
    described: Annotations  # as each run begins
    is_load: bool = False
    memory: bool = False
    # True where job times must be asked for beforehand, and slow the run.
    detail_slows: bool = False
    # False where the runtime cannot tell of this run's jobs.
    has_jobs: bool = True
    # True where recording costs so little that every run's jobs go into the baseline.
    jobs_are_cheap: bool = True
    # From a run's start and end: how long the runtime spent compiling in between.
    compile_ns: Callable[[int, int], int] | None = None

    @staticmethod
    def of_adapter(model: str, runtime: str, **settings: Any) -> "RunRequest":
        attributes = {names.MODEL_NAME: model, names.RUNTIME_NAME: runtime}
        return RunRequest(model, Annotations(attributes, shared=True), **settings)
