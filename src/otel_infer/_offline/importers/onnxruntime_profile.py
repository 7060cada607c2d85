"""An ONNX Runtime profile, of a session or of one run. It can hold a million events."""

import re
from collections.abc import Iterable, Iterator
from itertools import starmap
from operator import attrgetter, itemgetter
from typing import Final, cast

from opentelemetry.trace import Status, StatusCode

from otel_infer._model import attributes as names
from otel_infer._model.records import ENTRY, Annotations, Record
from otel_infer._offline.importers.tree import LARGEST_TIME_NS, check_times, new_context, service
from otel_infer._runtimes.onnxruntime import profile
from otel_infer._runtimes.onnxruntime.profile import ProfiledRun
from otel_infer._util.threads import Thread

_CATEGORY: Final = re.compile(rb'"cat"\s*:\s*"(Session|Node)"')
_NAME: Final = re.compile(rb'_kernel_time"|"model_run"|"session_initialization"|"model_loading_')
_LOADING: Final = ("model_loading_uri", "model_loading_array", "session_initialization")
_MAY_SHOW_NO_OUTPUT: Final = re.compile(r"Sequence|Optional|ZipMap|Identity|^If$|^Loop$|^Scan$")


def recognises(head: bytes) -> bool:
    return bool(_CATEGORY.search(head) and _NAME.search(head))


class OnnxRuntimeReader:
    def __init__(self, model: str) -> None:
        self._model = model
        self._resource = service(model)
        self._reader = profile.ProfileReader()
        self._runs: list[ProfiledRun] = []
        self._nodes: list[profile.Node] = []
        self._loading: list[profile.Event] = []

    def add(self, events: list[profile.Event]) -> None:
        starts, durations = (list(map(attrgetter(field), events)) or [0] for field in ("ts", "dur"))
        if min(durations) < 0:
            raise ValueError("an event has a negative duration")
        if max(-min(starts), max(starts), max(durations)) * 1000 >= LARGEST_TIME_NS:
            raise ValueError("an event's ts or dur is out of range")
        runs, nodes = self._reader.split(events)
        self._runs += runs
        self._nodes += nodes
        if len(runs) + len(nodes) < len(events):
            self._loading += [event for event in events if event.name in _LOADING]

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
        offset = now_ns - max((run.end for run in (*runs, *loading)), default=0)
        if loading:
            start, end = min(run.start for run in loading), max(run.end for run in loading)
            yield self._record(ProfiledRun(start, end, loading[0].thread_id, []), offset, True)
        for number, run in enumerate(runs):
            record = self._record(run, offset, False)
            if number >= whole:
                record.run.attributes[names.UNFINISHED] = True
            elif run.nodes:
                _mark_failure(record, run)
            run.nodes = []
            yield record

    def _record(self, run: ProfiledRun, offset: int, is_load: bool) -> Record:
        nodes, model = run.nodes, self._model
        name = f"{'load' if is_load else 'infer'} {model}"
        end = max(run.end, nodes[-1][1]) if nodes else run.end
        check_times(name, run.start, end, offset)
        thread_ids = list(map(itemgetter(2), nodes))
        threads = {id: n for n, id in enumerate(dict.fromkeys([run.thread_id, *thread_ids]))}
        columns: list[Iterable[int]] = [map(itemgetter(field), nodes) for field in (0, 1, 4)]
        rows = zip(*columns, map(threads.__getitem__, thread_ids), strict=True)
        attributes = {
            names.MODEL_NAME: model,
            names.RUNTIME_NAME: profile.RUNTIME,
            names.DETAILED: True,
            names.PLACED_AT_IMPORT: True,
        }
        return Record(
            name=name,
            model=model,
            span_context=new_context(),
            parent=None,
            resource=self._resource,
            thread=_thread(run.thread_id),
            start_ns=run.start,
            end_ns=end,
            wall_offset_ns=offset,
            run=Annotations(attributes),
            is_load=is_load,
            detailed=True,
            jobs=list(map(itemgetter(3), nodes)),
            entries=b"".join(starmap(ENTRY.pack, rows)),
            threads=list(map(_thread, threads)),
            annotations={},
            has_own_ids=False,
        )


def _thread(thread_id: int) -> Thread:
    return Thread(thread_id, f"thread {thread_id}")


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
