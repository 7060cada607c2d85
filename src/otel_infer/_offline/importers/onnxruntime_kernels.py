"""The `Kernel` events of an ONNX Runtime profile, which are its work on a device."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, Operation
from otel_infer._model.records import NO_PARENT
from otel_infer._offline.importers.tree import Jobs
from otel_infer._runtimes.onnxruntime import profile
from otel_infer._runtimes.onnxruntime.profile import NODE_SUFFIX, ProfiledRun

CATEGORY: Final = "Kernel"
# A kernel that is further from its node than these is on another clock.
_EARLIEST_NS, _LATEST_NS = -(10**6), 3600 * 10**9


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
        self._last_node: profile.Event | None = None
        self.unused = 0

    def pass_over(self, events: Sequence[profile.Event]) -> None:
        """For events among which there is no kernel."""
        nodes = (event for event in reversed(events) if event.name.endswith(NODE_SUFFIX))
        self._last_node = next(nodes, self._last_node)

    def add(self, events: Iterable[profile.Event]) -> None:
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

    def _kernel(self, event: profile.Event) -> _Kernel:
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

    def take(self, run: ProfiledRun) -> list[profile.Node]:
        """A run's kernels, with their parents' places among its nodes."""
        found = [(*kernel, NO_PARENT) for kernel in self._of_runs.pop(id(run), ())]
        for index, node in enumerate(run.nodes if self._launched else ()):
            found += [(*k, index) for k in self._launched.pop((node[3].name, node[0]), ())]
        return sorted(found, key=lambda kernel: kernel[:3])


def _may_follow(kernel: _Kernel, node_start: int) -> bool:
    return _EARLIEST_NS <= kernel.start - node_start <= _LATEST_NS
