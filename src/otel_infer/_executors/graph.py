"""Jobs that are Python callables, and the order that their dependencies allow."""

import graphlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from otel_infer._model.jobs import Job, Operation
from otel_infer._util.errors import ConfigurationError


@dataclass(frozen=True, slots=True, eq=False, init=False)
class CallableJob(Job):
    """A job that an executor can run.

    `function` is given the results of the jobs in `after`, in that order. A job that is after
    none is given the inputs of the run.
    """

    function: Callable[..., Any]
    after: tuple[str, ...]

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        after: str | Job | Iterable[str | Job] = (),
        backend: str = "cpu",
        operations: Iterable[Operation] = (),
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        Job.__init__(self, name, backend, operations, attributes)
        if not callable(function):
            raise TypeError(f"job {name!r}: {function!r} is not callable")
        needs = [after] if isinstance(after, str | Job) else after
        object.__setattr__(self, "function", function)
        object.__setattr__(self, "after", tuple(n.name if isinstance(n, Job) else n for n in needs))

    def __reduce__(self) -> tuple[type[Job], tuple[object, ...]]:
        own = (self.name, self.function, self.after)
        return CallableJob, (*own, self.backend, self.operations, dict(self.attributes))


class Graph:
    """Raises ConfigurationError for a repeated name, a missing dependency or a cycle."""

    def __init__(self, jobs: Iterable[CallableJob]) -> None:
        self.jobs: dict[str, CallableJob] = {}
        for job in jobs:
            if not isinstance(job, CallableJob):
                raise TypeError(f"expected a CallableJob, not {job!r}")
            if job.name in self.jobs:
                raise ConfigurationError(f"two jobs are named {job.name!r}")
            self.jobs[job.name] = job
        for job in self.jobs.values():
            for need in job.after:
                if need not in self.jobs:
                    raise ConfigurationError(
                        f"job {job.name!r} is after {need!r}, which is missing"
                    )
        try:
            order = list(self.sorter().static_order())
        except graphlib.CycleError as error:
            cycle = " -> ".join(map(repr, error.args[1]))
            raise ConfigurationError(f"jobs depend on each other in a cycle: {cycle}") from None

        # The length of the longest chain of jobs that waits for each.
        self.ranks = dict.fromkeys(self.jobs, 0)
        for name in reversed(order):
            for need in self.jobs[name].after:
                self.ranks[need] = max(self.ranks[need], self.ranks[name] + 1)

    def sorter(self) -> graphlib.TopologicalSorter[str]:
        return graphlib.TopologicalSorter({name: job.after for name, job in self.jobs.items()})
