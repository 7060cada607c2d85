"""Turns what the step hook recorded into jobs.

The hook knows each node's name and type. Its provider, shapes and size come from a profiled run,
and hold for later runs with the same signature that execute the same nodes.
"""

import weakref
from collections import defaultdict, deque
from typing import Any, Final, NamedTuple

from otel_infer._adapters import Run, TimedJobs
from otel_infer._model.jobs import Job
from otel_infer._model.records import ENTRY, NO_PARENT
from otel_infer._runtimes.onnxruntime import profile
from otel_infer._runtimes.onnxruntime.certainty import Tensor, certain_nodes
from otel_infer._runtimes.onnxruntime.private_api import StepHook
from otel_infer._runtimes.onnxruntime.schedule import Schedule
from otel_infer._runtimes.onnxruntime.signatures import Signature
from otel_infer._util.log import warn

_JOBS_KEPT: Final = 32768


class Recorded(NamedTuple):
    """One run, as the buffer gives it."""

    node_ids: bytes
    entries: bytes
    thread_ids: tuple[int, ...]
    failed: bytes
    dropped: int

    @property
    def ids(self) -> "memoryview[int]":
        return memoryview(self.node_ids).cast("I")

    def give_to(self, run: Run, jobs: tuple[Job, ...], error: BaseException | None) -> None:
        own = run.thread
        threads = tuple(own if id == own.id else profile.thread_named(id) for id in self.thread_ids)
        failed = {} if error is None else {at: error for at, bad in enumerate(self.failed) if bad}
        run.add_jobs(TimedJobs(jobs, self.entries, threads, failed, self.dropped))


class Tap:
    """Records the nodes of the run that is given these options, until it is closed or freed."""

    def __init__(self, hook: StepHook, graphs: object, options: object, blocking: bool) -> None:
        self.buffer = hook.new_buffer()
        self._claim = hook.claim(graphs, self.buffer, options, blocking)

    def close(self) -> int:
        """Returns how many nodes began."""
        self._claim = None
        return int(self.buffer.close())

    def read(self) -> Recorded:
        self._claim = None
        return Recorded(*self.buffer.read())


class Nodes:
    """Those of one native session. `set_providers` makes another, with other nodes."""

    def __init__(self, hook: StepHook, session: Any, model: str) -> None:
        self._hook = hook
        self._graphs = hook.new_graphs()
        self.session = weakref.ref(session._sess)
        self._model = model
        self._providers = list(session.get_providers())
        self.schedule = Schedule(must_learn=len(self._providers) > 1)
        overridable = session.get_overridable_initializers()
        # A LoRA adapter in a caller's RunOptions feeds these, unseen.
        self.takes_adapters = bool(overridable)
        declared = (*session.get_inputs(), *overridable)
        self._of_int64 = {one.name for one in declared if one.type.endswith("(int64)")}
        self._unsized: dict[int, Job] = {}
        self._learned: dict[tuple[Signature, bytes, bytes], tuple[Job, ...]] = {}
        self._jobs_learned = 0

    def tap(self, options: object, blocking: bool) -> Tap:
        return Tap(self._hook, self._graphs, options, blocking)

    def name_of(self, node_id: int) -> str:
        return (self._unsized.get(node_id) or self._new_unsized(node_id)).name

    def is_one_graph(self, recorded: Recorded, once: bool) -> bool:
        """Whether the outermost nodes are all of one main graph, and if asked, ran only `once`."""
        parents = (entry[2] for entry in ENTRY.iter_unpack(recorded.entries))
        ids = [id for id, parent in zip(recorded.ids, parents, strict=True) if parent == NO_PARENT]
        ends = (min(ids), max(ids)) if ids else ()  # A graph's ids are consecutive.
        graphs = {self._hook.graph_of(self._graphs, id) for id in ends}
        return len(graphs) < 2 and not (once and len(set(ids)) < len(ids))

    def known_jobs(self, signature: Signature, recorded: Recorded) -> tuple[Job, ...] | None:
        """If a profile has told of a run like this one."""
        return self._learned.get((signature, recorded.node_ids, recorded.failed))

    def has_met(self, recorded: Recorded) -> bool:
        """Whether `jobs` would have none to make."""
        return self._unsized.keys() >= set(recorded.ids)

    def jobs(self, signature: Signature, recorded: Recorded) -> tuple[Job, ...]:
        """Without shapes and sizes, unless this run's are known."""
        if (known := self.known_jobs(signature, recorded)) is not None:
            return known
        if recorded.node_ids and not any(recorded.failed):
            self.schedule.lacks(signature)
        return tuple([self._unsized.get(id) or self._new_unsized(id) for id in recorded.ids])

    def learn(
        self,
        signature: Signature,
        recorded: Recorded,
        profiled: profile.ProfiledRun | None,
        same_values: bool = False,
    ) -> tuple[Job, ...]:
        """Take in a run's profile, and return that run's jobs.

        With `same_values`, later runs with this signature have the very same inputs.
        """
        own = None if profiled is None or recorded.dropped else self._matched(recorded, profiled)
        if own is None:
            return self.jobs(signature, recorded)
        for id, job in zip(recorded.ids, own, strict=True):
            if id not in self._unsized or self._unsized[id].backend != job.backend:
                self._new_unsized(id, job.backend)
        certain: set[int] = set()
        if signature is not None:
            varying: list[Tensor] = [
                (name in self._of_int64, ",".join(map(str, shape))) for name, shape in signature
            ]
            entries = list(ENTRY.iter_unpack(recorded.entries))
            certain = certain_nodes(own, entries, () if same_values else varying)
        if self._jobs_learned + len(own) > _JOBS_KEPT:
            self._learned, self._jobs_learned = {}, 0
            self.schedule.forget()
        self._jobs_learned += len(own)
        self._learned[signature, recorded.node_ids, recorded.failed] = tuple(
            own[at] if at in certain else self._unsized[id] for at, id in enumerate(recorded.ids)
        )
        self.schedule.learned(signature, whole=not any(recorded.failed))
        return own

    def _matched(self, recorded: Recorded, profiled: profile.ProfiledRun) -> tuple[Job, ...] | None:
        """The profile's job for each node. Threads may interleave differently in the two."""
        by_name: defaultdict[tuple[str, str], deque[Job]] = defaultdict(deque)
        for _, _, _, job, _ in profiled.nodes:
            by_name[job.name, job.operation_type].append(job)
        found = [by_name[self._hook.node(self._graphs, id)] for id in recorded.ids]
        own = tuple(jobs.popleft() for jobs in found if jobs)
        if len(own) == len(found) == len(profiled.nodes):
            return own
        warn(
            "a profile of %r does not have its run's nodes, so their shapes are unknown",
            self._model,
        )
        return None

    def _new_unsized(self, node_id: int, provider: str | None = None) -> Job:
        providers = self._providers if provider is None else [provider]
        name, kind = self._hook.node(self._graphs, node_id)
        job = self._unsized[node_id] = profile.unsized_job(name, kind, providers)
        return job
