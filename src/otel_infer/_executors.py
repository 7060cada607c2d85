"""Executors, which run a graph of Python callables and time each as a job."""

import contextvars
import graphlib
import heapq
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from opentelemetry.trace import SpanContext

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, Operation, checked_name
from otel_infer._run.recording import JobSpan
from otel_infer._run.run import Run
from otel_infer._setup.telemetry import Telemetry
from otel_infer._util import forks
from otel_infer._util.errors import ConfigurationError
from otel_infer._util.interrupts import new_lock, reraise_signal_exception

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor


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
        after = tuple(need.name if isinstance(need, Job) else need for need in needs)
        object.__setattr__(self, "function", function)
        object.__setattr__(self, "after", after)

    def __reduce__(self) -> tuple[type[Job], tuple[object, ...]]:
        of_job = self.backend, self.operations, dict(self.attributes)
        return CallableJob, (self.name, self.function, self.after, *of_job)


class _JobGraph:
    """Jobs and their dependencies, checked for repeated names, missing jobs and cycles."""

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


class _Execution:
    """The state of one run, so that an executor can serve many at once."""

    def __init__(self, graph: _JobGraph, run: Run, inputs: tuple[Any, ...]) -> None:
        self.results: dict[str, Any] = {}
        self.errors: dict[str, Exception] = {}
        self.order = graph.sorter()
        self.order.prepare()
        self._jobs = graph.jobs
        self._run = run
        self._inputs = inputs
        self._spans: dict[str, SpanContext] = {}

    def execute_job(self, name: str) -> bool:
        """Run one job, and return whether it succeeded. If not, its dependants never run."""
        job = self._jobs[name]
        arguments = [self.results[need] for need in job.after] if job.after else self._inputs
        try:
            with self._run.job(job) as span:
                if isinstance(span, JobSpan):
                    self._spans[name] = span.context_for_link()
                    for need in dict.fromkeys(job.after):
                        if need in self._spans:
                            span.add_link(self._spans[need])
                self.results[name] = job.function(*arguments)
        except Exception as error:
            reraise_signal_exception()
            self.errors[name] = error
        return name in self.results


class _Executor:
    _runtime: str

    def __init__(self, telemetry: Telemetry, model: str, jobs: Iterable[CallableJob]) -> None:
        self._telemetry = telemetry
        self._model = checked_name(model, "a model's name")
        self._graph = _JobGraph(jobs)

    def run(self, *inputs: Any) -> dict[str, Any]:
        """Execute every job once, as one run, and return their results by name.

        A job that raises stops its dependants and no others. The first exception is then raised.
        """
        with self._telemetry.run(self._model, runtime=self._runtime) as run:
            execution = _Execution(self._graph, run, inputs)
            self._execute(execution)
            if execution.errors:
                ran = execution.results | execution.errors
                if skipped := [name for name in self._graph.jobs if name not in ran]:
                    run.set_attribute(names.JOBS_SKIPPED, skipped)
                raise next(iter(execution.errors.values()))
        return {name: execution.results[name] for name in self._graph.jobs}

    def _execute(self, execution: _Execution) -> None:
        raise NotImplementedError

    def _execute_by_priority(self, execution: _Execution, priorities: Mapping[str, int]) -> None:
        """Run the jobs on this thread. Of those that are ready, the lowest number goes first."""
        ready: list[tuple[int, str]] = []
        while True:
            for name in execution.order.get_ready():
                heapq.heappush(ready, (priorities[name], name))
            if not ready:
                return
            _, name = heapq.heappop(ready)
            if execution.execute_job(name):
                execution.order.done(name)

    def _priorities_by_rank(self) -> dict[str, int]:
        """Number the jobs so that the head of the longest chain comes first."""
        ranks = self._graph.ranks
        by_rank = sorted(ranks, key=ranks.__getitem__, reverse=True)
        return {name: priority for priority, name in enumerate(by_rank)}

    def close(self) -> None:
        """Stop any workers. Another run starts them again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LinearExecutor(_Executor):
    """Runs jobs on the calling thread, in the order given, as far as dependencies allow."""

    _runtime = "linear"

    def _execute(self, execution: _Execution) -> None:
        priorities = {name: priority for priority, name in enumerate(self._graph.jobs)}
        self._execute_by_priority(execution, priorities)


class DataflowExecutor(_Executor):
    """Runs jobs on the calling thread. Of those ready, it takes the head of the longest chain."""

    _runtime = "dataflow"

    def _execute(self, execution: _Execution) -> None:
        self._execute_by_priority(execution, self._priorities_by_rank())


class ParallelExecutor(_Executor):
    """Runs each job as soon as it is ready, on its backend's worker, in the caller's context."""

    _runtime = "parallel"

    def __init__(self, telemetry: Telemetry, model: str, jobs: Iterable[CallableJob]) -> None:
        super().__init__(telemetry, model, jobs)
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = new_lock(held_while_waiting=True)
        self._workers: dict[str, ThreadPoolExecutor] = {}

    def _submit(self, execution: _Execution, name: str) -> "Future[bool]":
        from concurrent.futures import ThreadPoolExecutor

        backend = self._graph.jobs[name].backend
        with self._lock:
            if backend not in self._workers:
                self._workers[backend] = ThreadPoolExecutor(1, thread_name_prefix=backend)
            return self._workers[backend].submit(
                contextvars.copy_context().run, execution.execute_job, name
            )

    def _execute(self, execution: _Execution) -> None:
        from concurrent.futures import FIRST_COMPLETED, wait

        running: dict[Future[bool], str] = {}
        priorities = self._priorities_by_rank()
        try:
            while True:
                for name in sorted(execution.order.get_ready(), key=priorities.__getitem__):
                    running[self._submit(execution, name)] = name
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    name = running.pop(future)
                    if future.result():
                        execution.order.done(name)
        finally:
            for future in running:  # Only after an interrupt.
                future.cancel()

    def close(self) -> None:
        with self._lock:
            workers, self._workers = self._workers, {}
        for worker in workers.values():
            worker.shutdown()
