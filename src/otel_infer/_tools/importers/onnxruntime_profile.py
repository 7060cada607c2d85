"""Imports an ONNX Runtime profile. It can hold a million events, so records are made directly."""

import functools
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap, zip_longest
from operator import attrgetter, itemgetter
from typing import Final, NamedTuple, cast

from opentelemetry.trace import Status, StatusCode

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job
from otel_infer._model.records import ENTRY, NO_PARENT, Annotations, Record
from otel_infer._runtimes.onnxruntime.jobs import RUNTIME
from otel_infer._tools.importers.chrome import warn_of_unused
from otel_infer._tools.importers.onnxruntime_events import (
    END,
    JOB,
    NODE_SUFFIX,
    PARENT,
    START,
    THREAD,
    NodeExecution,
    ProfiledRun,
    ProfileEvent,
    ProfileReader,
)
from otel_infer._tools.importers.runs import service_resource
from otel_infer._tools.importers.source import ImportOptions, Source
from otel_infer._tools.importers.tree import JobInterner, check_times, new_context
from otel_infer._tools.importers.values import MAX_TIME_NS
from otel_infer._util.threads import Thread

_KERNEL: Final = "Kernel"
# A kernel that is further from its node than these is on another clock.
_MIN_DELAY_NS, _MAX_DELAY_NS = -(10**6), 3600 * 10**9
_CATEGORY: Final = re.compile(rb'"cat"\s*:\s*"(Session|Node)"')
_NAME: Final = re.compile(rb'_kernel_time"|"model_run"|"session_initialization"|"model_loading_')
_LOADING: Final = ("model_loading_uri", "model_loading_array", "session_initialization")
# The executor's slice says again how long a run or a body took, in every profile.
_KNOWN_EVENTS: Final = (*_LOADING, "model_run", "SequentialExecutor::Execute")
_MAY_SHOW_NO_OUTPUT: Final = re.compile(r"Sequence|Optional|ZipMap|Identity|^If$|^Loop$|^Scan$")


class _Kernel(NamedTuple):
    start: int
    end: int
    thread_id: int  # negative, for a stream
    job: Job


class _KernelMatcher:
    """Matches the GPU's kernels with the nodes that launched them."""

    def __init__(self) -> None:
        self.streams: dict[int, str] = {}  # by the id that stands for a thread's
        self._ids: dict[str, int] = {}
        self._jobs = JobInterner()
        self._launched: dict[tuple[str, int], list[_Kernel]] = {}  # by the node's name and start
        self._unmatched: list[tuple[str, _Kernel]] = []
        self._by_run: dict[int, list[_Kernel]] = {}  # by the run's id()
        self._last_node: ProfileEvent | None = None
        self.unused = 0

    def skip(self, events: Sequence[ProfileEvent]) -> None:
        """Note the last node of events among which there is no kernel. It is quicker than `add`."""
        nodes = (event for event in reversed(events) if event.name.endswith(NODE_SUFFIX))
        self._last_node = next(nodes, self._last_node)

    def add(self, events: Iterable[ProfileEvent]) -> None:
        """Match each kernel with the node written before it, even if the device is runs behind."""
        for event in events:
            if event.cat == _KERNEL:
                kernel = self._kernel(event)
                parent = event.args.parent_name if event.args else ""
                name, node = parent.removesuffix(NODE_SUFFIX), self._last_node
                if node and node.name == parent and _may_follow(kernel, node.ts * 1000):
                    name = name or (node.args.op_name if node.args else "") or "unknown"
                    self._launched.setdefault((name, node.ts * 1000), []).append(kernel)
                else:
                    self._unmatched.append((name, kernel))
            elif event.name.endswith(NODE_SUFFIX):
                self._last_node = event

    def _kernel(self, event: ProfileEvent) -> _Kernel:
        stream = f"stream {event.args.stream if event.args else ''}".strip()
        thread_id = self._ids.setdefault(stream, -1 - len(self._ids))
        self.streams[thread_id] = stream
        op_type = "memcpy" if event.name.lower().startswith("memcpy") else "kernel"
        job = self._jobs.on_device(event.name, "gpu", op_type)
        return _Kernel(event.ts * 1000, (event.ts + event.dur) * 1000, thread_id, job)

    def match_by_time(self, runs: Sequence[ProfiledRun]) -> None:
        """Match by time the kernels that did not follow their node. `runs` must be sorted."""
        if not self._unmatched:
            return
        starts: dict[str, list[int]] = {}
        for start, name in sorted((n[START], n[JOB].name) for run in runs for n in run.nodes):
            starts.setdefault(name, []).append(start)
        for name, kernel in self._unmatched:
            node_starts = starts.get(name, [])
            node = bisect_right(node_starts, kernel.start)
            run = bisect_right(runs, kernel.start, key=lambda run: run.start)
            if node and _may_follow(kernel, node_starts[node - 1]):
                self._launched.setdefault((name, node_starts[node - 1]), []).append(kernel)
            elif run and kernel.start <= runs[run - 1].end:
                self._by_run.setdefault(id(runs[run - 1]), []).append(kernel)
            else:
                self.unused += 1
        self._unmatched = []

    def take(self, run: ProfiledRun) -> list[NodeExecution]:
        """Remove and return a run's kernels, each with its launcher's index as its parent."""
        kernels = [(*kernel, NO_PARENT) for kernel in self._by_run.pop(id(run), ())]
        for index, node in enumerate(run.nodes if self._launched else ()):
            kernels += [(*k, index) for k in self._launched.pop((node[JOB].name, node[START]), ())]
        return sorted(kernels, key=lambda kernel: kernel[:JOB])


def _may_follow(kernel: _Kernel, node_start: int) -> bool:
    return _MIN_DELAY_NS <= kernel.start - node_start <= _MAX_DELAY_NS


def recognises(head: bytes) -> bool:
    return bool(_CATEGORY.search(head) and _NAME.search(head))


class OnnxRuntimeReader:
    def __init__(self, options: ImportOptions, source: Source) -> None:
        if options.run != "model_run":
            options.ignore_run(source, "in ONNX Runtime's profile, each model_run is a run")
        self._model = options.model
        self._source = source
        self._resource = service_resource(options.model)
        self._kernels = _KernelMatcher()
        self._unused: Counter[str] = Counter()
        self._reader = ProfileReader(with_memory=True)
        self._runs: list[ProfiledRun] = []
        self._nodes: list[NodeExecution] = []
        self._loading: list[ProfileEvent] = []

    def add(self, events: list[ProfileEvent]) -> None:
        starts = [event.ts for event in events] or [0]
        durations = [event.dur for event in events] or [0]
        if min(durations) < 0:
            raise ValueError("an event has a negative duration")
        if max(-min(starts), max(starts), max(durations)) * 1000 >= MAX_TIME_NS:
            raise ValueError("an event's ts or dur is out of range")
        runs, nodes = self._reader.split(events)
        self._runs += runs
        self._nodes += nodes
        others = [event for event in events if not event.name.endswith(NODE_SUFFIX)]
        self._loading += [event for event in others if event.name in _LOADING]
        self._unused.update(
            event.cat or event.name
            for event in others
            if event.dur and event.name not in _KNOWN_EVENTS and event.cat != _KERNEL
        )
        if any(event.cat == _KERNEL for event in others):
            self._kernels.add(events)
        else:
            self._kernels.skip(events)

    def records(self, now_ns: int) -> Iterator[Record]:
        """Yield the records, timed so that the last ends at `now_ns`, freeing nodes as it goes."""
        runs, orphans = self._reader.assign_nodes(self._runs, self._nodes)
        self._nodes = []
        finished = len(runs)
        if orphans:  # A run's own event is written last, so a crash loses it.
            end = max(node[END] for node in orphans)
            runs.append(ProfiledRun(orphans[0][START], end, orphans[0][THREAD], orphans))
        loading = [
            ProfiledRun(e.ts * 1000, (e.ts + e.dur) * 1000, e.tid, []) for e in self._loading
        ]
        self._drop_shared_allocations(runs)
        self._kernels.match_by_time(sorted(runs, key=attrgetter("start")))
        kernels = [self._kernels.take(run) for run in runs]
        for run, run_kernels in zip(runs, kernels, strict=True):
            run.end = max([run.end, *map(itemgetter(END), run_kernels)])
        self._warn()
        offset = now_ns - max((run.end for run in (*runs, *loading)), default=0)
        if loading:
            start, end = min(run.start for run in loading), max(run.end for run in loading)
            yield self._record(ProfiledRun(start, end, loading[0].thread_id, []), [], offset, True)
        for number, run in enumerate(runs):
            record = self._record(run, kernels[number], offset, False)
            record.run.attributes[names.RUN_RULE] = "each model_run"
            if number >= finished:
                record.run.attributes[names.UNFINISHED] = True
            elif run.nodes:
                _mark_failure(record, run)
            run.nodes = []
            yield record

    def _drop_shared_allocations(self, runs: list[ProfiledRun]) -> None:
        """Drop allocations where threads overlap, since a node's is the whole arena's growth."""
        stripped, count = functools.cache(_without_allocations), 0
        for run in _concurrent_runs(runs):
            nodes = [(*node[:JOB], stripped(node[JOB]), node[PARENT]) for node in run.nodes]
            count += nodes != run.nodes
            run.nodes = nodes
        if count:
            self._source.warn(
                "left out the memory by job of runs in which other runs or nodes used the arena "
                f"at the same time: {count}"
            )

    def _warn(self) -> None:
        self._unused[_KERNEL] += self._kernels.unused
        warn_of_unused(self._unused, self._source)
        if count := self._reader.untyped_nodes:
            self._source.warn(f"nodes without args, whose operator type is unknown: {count}")

    def _thread(self, thread_id: int) -> Thread:
        if stream := self._kernels.streams.get(thread_id):
            return Thread(-thread_id, stream)
        return Thread(thread_id, f"thread {thread_id}")

    def _record(
        self, run: ProfiledRun, kernels: list[NodeExecution], offset: int, is_load: bool
    ) -> Record:
        nodes, model = run.nodes + kernels, self._model
        name = f"{'load' if is_load else 'infer'} {model}"
        end = max(run.end, run.nodes[-1][END]) if run.nodes else run.end
        check_times(name, run.start, end, offset)
        thread_ids = list(map(itemgetter(THREAD), nodes))
        threads = {id: n for n, id in enumerate(dict.fromkeys([run.thread_id, *thread_ids]))}
        columns: list[Iterable[int]] = [map(itemgetter(i), nodes) for i in (START, END, PARENT)]
        rows = zip(*columns, map(threads.__getitem__, thread_ids), strict=True)
        attributes = {
            names.MODEL_NAME: model,
            names.RUNTIME_NAME: RUNTIME,
            names.DETAILED: True,
            names.PLACED_AT_IMPORT: True,
        }
        return Record(
            name=name,
            model=model,
            span_context=new_context(),
            parent=None,
            resource=self._resource,
            thread=self._thread(run.thread_id),
            start_ns=run.start,
            end_ns=end,
            wall_offset_ns=offset,
            run=Annotations(attributes),
            is_load=is_load,
            detailed=True,
            jobs=list(map(itemgetter(JOB), nodes)),
            entries=b"".join(starmap(ENTRY.pack, rows)),
            threads=list(map(self._thread, threads)),
            annotations={},
            has_own_ids=False,
        )


def _concurrent_runs(runs: list[ProfiledRun]) -> Iterator[ProfiledRun]:
    """Yield the runs that overlap another, or whose nodes ran on several threads."""
    ordered, latest_end = sorted(runs, key=attrgetter("start")), -MAX_TIME_NS
    for run, following in zip_longest(ordered, ordered[1:]):
        overlaps = run.start < latest_end or (following and following.start < run.end)
        if overlaps or len(set(map(itemgetter(THREAD), run.nodes))) > 1:
            yield run
        latest_end = max(latest_end, run.end)


def _without_allocations(job: Job) -> Job:
    kept = {k: v for k, v in job.attributes.items() if not k.startswith(names.ALLOCATED_PREFIX)}
    return job if kept == job.attributes else Job(job.name, job.backend, job.operations, kept)


def _mark_failure(record: Record, run: ProfiledRun) -> None:
    """Mark a run as failed if its last node has inputs and no outputs. Nothing else says so."""
    last = run.nodes[-1][JOB]
    if names.INPUT_SHAPES not in last.attributes or _MAY_SHOW_NO_OUTPUT.search(last.operation_type):
        return
    if failed := run.failed_nodes(""):
        status = Status(StatusCode.ERROR, f"{last.name} gave no output")
        record.run.status, record.run.attributes[names.ERROR_TYPE] = status, "_OTHER"
        annotations = cast(dict[int, Annotations], record.annotations)
        annotations.update({i: Annotations({names.ERROR_TYPE: "_OTHER"}, status) for i in failed})
