"""An ONNX Runtime profile, of a session or of one run. It can hold a million events."""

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
from otel_infer._model.jobs import Job, Operation
from otel_infer._model.records import ENTRY, NO_PARENT, Annotations, Record
from otel_infer._runtimes.onnxruntime.nodes import RUNTIME
from otel_infer._tools.importers import onnxruntime_events
from otel_infer._tools.importers.chrome import warn_of_unused
from otel_infer._tools.importers.onnxruntime_events import NODE_SUFFIX, ProfiledRun
from otel_infer._tools.importers.source import ImportOptions, Source
from otel_infer._tools.importers.tree import (
    LARGEST_TIME_NS,
    Jobs,
    check_times,
    new_context,
    service,
)
from otel_infer._util.threads import Thread

CATEGORY: Final = "Kernel"
# A kernel that is further from its node than these is on another clock.
_EARLIEST_NS, _LATEST_NS = -(10**6), 3600 * 10**9
_CATEGORY: Final = re.compile(rb'"cat"\s*:\s*"(Session|Node)"')
_NAME: Final = re.compile(rb'_kernel_time"|"model_run"|"session_initialization"|"model_loading_')
_LOADING: Final = ("model_loading_uri", "model_loading_array", "session_initialization")
# The executor's slice says again how long a run or a body took, in every profile.
_UNDERSTOOD: Final = (*_LOADING, "model_run", "SequentialExecutor::Execute")
_MAY_SHOW_NO_OUTPUT: Final = re.compile(r"Sequence|Optional|ZipMap|Identity|^If$|^Loop$|^Scan$")


class _Kernel(NamedTuple):
    start: int
    end: int
    thread_id: int  # negative, for a stream
    job: Job


class Kernels:
    def __init__(self) -> None:
        self.streams: dict[int, str] = {}  # by the id that stands for a thread's
        self._ids: dict[str, int] = {}
        self._jobs = Jobs()
        self._launched: dict[tuple[str, int], list[_Kernel]] = {}  # by the node's name and start
        self._unplaced: list[tuple[str, _Kernel]] = []
        self._of_runs: dict[int, list[_Kernel]] = {}  # by the run's id()
        self._last_node: onnxruntime_events.Event | None = None
        self.unused = 0

    def pass_over(self, events: Sequence[onnxruntime_events.Event]) -> None:
        """For events among which there is no kernel."""
        nodes = (event for event in reversed(events) if event.name.endswith(NODE_SUFFIX))
        self._last_node = next(nodes, self._last_node)

    def add(self, events: Iterable[onnxruntime_events.Event]) -> None:
        """A kernel is written after its node, which places it even if the device is runs behind."""
        for event in events:
            if event.cat == CATEGORY:
                parent, kernel = event.args.parent_name if event.args else "", self._kernel(event)
                name, node = parent.removesuffix(NODE_SUFFIX), self._last_node
                if node and node.name == parent and _may_follow(kernel, node.ts * 1000):
                    name = name or (node.args.op_name if node.args else "") or "unknown"
                    self._launched.setdefault((name, node.ts * 1000), []).append(kernel)
                else:
                    self._unplaced.append((name, kernel))
            elif event.name.endswith(NODE_SUFFIX):
                self._last_node = event

    def _kernel(self, event: onnxruntime_events.Event) -> _Kernel:
        stream = f"stream {event.args.stream if event.args else ''}".strip()
        thread_id = self._ids.setdefault(stream, -1 - len(self._ids))
        self.streams[thread_id] = stream
        kind = "memcpy" if event.name.lower().startswith("memcpy") else "kernel"
        timed = {names.TIME_KIND: names.DEVICE_TIME}
        job = self._jobs.get(event.name, "gpu", Operation(kind), **timed)
        return _Kernel(event.ts * 1000, (event.ts + event.dur) * 1000, thread_id, job)

    def place(self, runs: Sequence[ProfiledRun]) -> None:
        """By time, for those that did not follow their node. `runs` are in order of their start."""
        if not self._unplaced:
            return
        starts: dict[str, list[int]] = {}
        for start, name in sorted((node[0], node[3].name) for run in runs for node in run.nodes):
            starts.setdefault(name, []).append(start)
        for name, kernel in self._unplaced:
            node = bisect_right(own := starts.get(name, []), kernel.start)
            run = bisect_right(runs, kernel.start, key=lambda run: run.start)
            if node and _may_follow(kernel, own[node - 1]):
                self._launched.setdefault((name, own[node - 1]), []).append(kernel)
            elif run and kernel.start <= runs[run - 1].end:
                self._of_runs.setdefault(id(runs[run - 1]), []).append(kernel)
            else:
                self.unused += 1
        self._unplaced = []

    def take(self, run: ProfiledRun) -> list[onnxruntime_events.Node]:
        """A run's kernels, with their parents' places among its nodes."""
        found = [(*kernel, NO_PARENT) for kernel in self._of_runs.pop(id(run), ())]
        for index, node in enumerate(run.nodes if self._launched else ()):
            found += [(*k, index) for k in self._launched.pop((node[3].name, node[0]), ())]
        return sorted(found, key=lambda kernel: kernel[:3])


def _may_follow(kernel: _Kernel, node_start: int) -> bool:
    return _EARLIEST_NS <= kernel.start - node_start <= _LATEST_NS


def recognises(head: bytes) -> bool:
    return bool(_CATEGORY.search(head) and _NAME.search(head))


class OnnxRuntimeReader:
    def __init__(self, asked: ImportOptions, source: Source) -> None:
        if asked.run not in (None, "model_run"):
            source.warn("--run is ignored: in ONNX Runtime's profile, each model_run is a run")
        self._model = asked.model
        self._source = source
        self._resource = service(asked.model)
        self._kernels = Kernels()
        self._unused: Counter[str] = Counter()
        self._reader = onnxruntime_events.ProfileReader(with_memory=True)
        self._runs: list[ProfiledRun] = []
        self._nodes: list[onnxruntime_events.Node] = []
        self._loading: list[onnxruntime_events.Event] = []

    def add(self, events: list[onnxruntime_events.Event]) -> None:
        starts, durations = (list(map(attrgetter(field), events)) or [0] for field in ("ts", "dur"))
        if min(durations) < 0:
            raise ValueError("an event has a negative duration")
        if max(-min(starts), max(starts), max(durations)) * 1000 >= LARGEST_TIME_NS:
            raise ValueError("an event's ts or dur is out of range")
        runs, nodes = self._reader.split(events)
        self._runs += runs
        self._nodes += nodes
        others = [
            event for event in events if not event.name.endswith(onnxruntime_events.NODE_SUFFIX)
        ]
        self._loading += [event for event in others if event.name in _LOADING]
        self._unused.update(
            event.cat or event.name
            for event in others
            if event.dur and event.name not in _UNDERSTOOD
            if event.cat != CATEGORY
        )
        if any(event.cat == CATEGORY for event in others):
            self._kernels.add(events)
        else:
            self._kernels.pass_over(events)

    def records(self, now_ns: int) -> Iterator[Record]:
        """Placed so that the last ends at `now_ns`. Each run's nodes are freed as it is made."""
        runs, strays = self._reader.gather(self._runs, self._nodes)
        self._nodes = []
        whole = len(runs)
        if strays:  # A run's own event is written last, so a crash loses it.
            runs.append(ProfiledRun(strays[0][0], max(n[1] for n in strays), strays[0][2], strays))
        loading = [
            ProfiledRun(e.ts * 1000, (e.ts + e.dur) * 1000, e.tid, []) for e in self._loading
        ]
        self._drop_shared_allocations(runs)
        self._kernels.place(sorted(runs, key=attrgetter("start")))
        kernels = [self._kernels.take(run) for run in runs]
        for run, own in zip(runs, kernels, strict=True):
            run.end = max([run.end, *map(itemgetter(1), own)])
        self._warn()
        offset = now_ns - max((run.end for run in (*runs, *loading)), default=0)
        if loading:
            start, end = min(run.start for run in loading), max(run.end for run in loading)
            yield self._record(ProfiledRun(start, end, loading[0].thread_id, []), [], offset, True)
        for number, run in enumerate(runs):
            record = self._record(run, kernels[number], offset, False)
            record.run.attributes[names.RUN_RULE] = "each model_run"
            if number >= whole:
                record.run.attributes[names.UNFINISHED] = True
            elif run.nodes:
                _mark_failure(record, run)
            run.nodes = []
            yield record

    def _drop_shared_allocations(self, runs: list[ProfiledRun]) -> None:
        """A node's figure is the whole arena's growth, which includes other threads' doing."""
        plain, count = functools.cache(_without_allocations), 0
        for run in _not_alone(runs):
            nodes = [(*node[:3], plain(node[3]), node[4]) for node in run.nodes]
            count += nodes != run.nodes
            run.nodes = nodes
        if count:
            self._source.warn(
                "left out the memory by job of runs in which other runs or nodes used the arena "
                f"at the same time: {count}"
            )

    def _warn(self) -> None:
        self._unused[CATEGORY] += self._kernels.unused
        warn_of_unused(self._unused, self._source)
        if count := self._reader.untyped_nodes:
            self._source.warn(f"nodes without args, whose operator type is unknown: {count}")

    def _thread(self, thread_id: int) -> Thread:
        if stream := self._kernels.streams.get(thread_id):
            return Thread(-thread_id, stream)
        return Thread(thread_id, f"thread {thread_id}")

    def _record(
        self, run: ProfiledRun, kernels: list[onnxruntime_events.Node], offset: int, is_load: bool
    ) -> Record:
        nodes, model = run.nodes + kernels, self._model
        name = f"{'load' if is_load else 'infer'} {model}"
        end = max(run.end, run.nodes[-1][1]) if run.nodes else run.end
        check_times(name, run.start, end, offset)
        thread_ids = list(map(itemgetter(2), nodes))
        threads = {id: n for n, id in enumerate(dict.fromkeys([run.thread_id, *thread_ids]))}
        columns: list[Iterable[int]] = [map(itemgetter(field), nodes) for field in (0, 1, 4)]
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
            jobs=list(map(itemgetter(3), nodes)),
            entries=b"".join(starmap(ENTRY.pack, rows)),
            threads=list(map(self._thread, threads)),
            annotations={},
            has_own_ids=False,
        )


def _not_alone(runs: list[ProfiledRun]) -> Iterator[ProfiledRun]:
    ordered, reached = sorted(runs, key=attrgetter("start")), -LARGEST_TIME_NS
    for run, following in zip_longest(ordered, ordered[1:]):
        overlaps = run.start < reached or (following and following.start < run.end)
        if overlaps or len(set(map(itemgetter(2), run.nodes))) > 1:
            yield run
        reached = max(reached, run.end)


def _without_allocations(job: Job) -> Job:
    kept = {k: v for k, v in job.attributes.items() if not k.startswith(names.ALLOCATED_PREFIX)}
    return job if kept == job.attributes else Job(job.name, job.backend, job.operations, kept)


def _mark_failure(record: Record, run: ProfiledRun) -> None:
    """No exception says so here: all that tells is a last node with inputs and no outputs."""
    last = run.nodes[-1][3]
    if names.INPUT_SHAPES not in last.attributes or _MAY_SHOW_NO_OUTPUT.search(last.operation_type):
        return
    if failed := run.failed_nodes(""):
        status = Status(StatusCode.ERROR, f"{last.name} gave no output")
        record.run.status, record.run.attributes[names.ERROR_TYPE] = status, "_OTHER"
        annotations = cast(dict[int, Annotations], record.annotations)
        annotations.update({i: Annotations({names.ERROR_TYPE: "_OTHER"}, status) for i in failed})
