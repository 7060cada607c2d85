"""Decodes the events of ONNX Runtime's profiler into runs of jobs, for files and for `profile`."""

import functools
import operator
import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Final, cast

import msgspec

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job
from otel_infer._model.records import NO_PARENT
from otel_infer._runtimes.onnxruntime.jobs import node_job
from otel_infer._tools.importers.values import parse_int
from otel_infer._util.threads import Thread

NODE_SUFFIX: Final = "_kernel_time"
# Only these may be parents. By whole microseconds alone, a brief node would nest in its successor.
_HAS_SUBGRAPH: Final = frozenset(
    (
        "If",
        "Loop",
        "Scan",
        "SequenceMap",
        "BeamSearch",
        "GreedySearch",
        "Sampling",
        "WhisperBeamSearch",
    )
)
_UNESCAPED_NAME: Final = re.compile(rb'("ph" : "X","name" :")([^\n]*?)(","args" : \{)')
_ROUNDING_NS: Final = 1000
_MAX_CACHED_JOBS: Final = 32768
_NO_SHAPES: Final = msgspec.Raw(b"null")


class _Args(msgspec.Struct, gc=False):
    op_name: str = ""
    provider: str = ""
    # Not parsed yet, since they are needed only for a job not seen before.
    activation_size: str | int = 0
    parameter_size: str | int = 0
    output_size: str | int = 0
    input_type_shape: msgspec.Raw = _NO_SHAPES
    output_type_shape: msgspec.Raw = _NO_SHAPES
    # Of its provider's arena, in recent versions.
    mem_requested_in_use_delta: str | int = 0
    mem_in_use_peak: str | int = 0
    # A kernel's.
    parent_name: str = ""
    stream: str | int = ""


_NO_ARGS: Final = _Args()


class ProfileEvent(msgspec.Struct, gc=False):
    cat: str = ""
    name: str = ""
    ts: int = 0
    dur: int = 0
    tid: int = 0
    args: _Args | None = None


# One execution of a job: start, end, thread id, job and parent. Times are nanoseconds on the
# profile's clock. A plain tuple, because there is one for each operator of each run.
NodeExecution = tuple[int, int, int, Job, int]
START: Final = 0
END: Final = 1
THREAD: Final = 2
JOB: Final = 3
PARENT: Final = 4
_BY_START: Final = operator.itemgetter(START)


@dataclass(slots=True)
class ProfiledRun:
    start: int
    end: int
    thread_id: int
    nodes: list[NodeExecution]  # parents first

    def failed_nodes(self, message: str) -> list[int]:
        """Return the indexes of the node that failed with `message`, and of those around it.

        The profile flags none. The node is the last to have begun, if it has no outputs or the
        message names it. Otherwise the failure came between nodes, or in a Loop or an If itself.
        """
        chain: list[int] = []
        index = len(self.nodes) - 1
        while index != NO_PARENT:
            job = self.nodes[index][JOB]
            # A node without a name is given one only in the profile.
            mentions = (f"Name:'{job.name}'", f"running {job.operation_type} node. Name:''")
            is_named = any(mention in message for mention in mentions)
            if chain or is_named or names.OUTPUT_SHAPES not in job.attributes:
                chain.append(index)
            index = self.nodes[index][PARENT]
        return chain


# Not strict, because the profile writes its numbers as strings.
_decoder: Final = msgspec.json.Decoder(list[ProfileEvent], strict=False)
_shapes_decoder: Final = msgspec.json.Decoder(list[dict[str, list[int]]] | None, strict=False)


def _escape_name(match: re.Match[bytes]) -> bytes:
    with suppress(ValueError):
        msgspec.json.decode(b'"%b"' % match[2])
        return match[0]
    return match[1] + msgspec.json.encode(match[2].decode(errors="replace"))[1:-1] + match[3]


def decode(content: bytes) -> list[ProfileEvent]:
    """Decode a JSON array of events. Raises msgspec.DecodeError."""
    try:
        return _decoder.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # ONNX Runtime up to 1.26 does not escape node names.
        return _decoder.decode(_UNESCAPED_NAME.sub(_escape_name, content))


@functools.lru_cache(maxsize=1024)  # A model's layers repeat them.
def _shapes(raw: bytes) -> str:
    """Format a node's types and shapes, as in `float[1,16,384], int64[2]`."""
    tensors = _shapes_decoder.decode(raw) or ()
    return ", ".join(
        f"{dtype}[{','.join(map(str, shape))}]"
        for tensor in tensors
        for dtype, shape in tensor.items()
    )


def _memory(provider: str, allocated: str | int, peak: str | int) -> dict[str, int]:
    device = provider.removesuffix("ExecutionProvider").lower() or "unknown"
    sizes = {
        names.ALLOCATED_PREFIX + device: parse_int(allocated, "a node's memory"),
        names.PEAK_PREFIX + device: parse_int(peak, "a node's peak memory"),
    }
    return {name: size for name, size in sizes.items() if 0 < size < 2**63}


def thread_named(thread_id: int) -> Thread:
    """Name one of ONNX Runtime's own threads."""
    return Thread(thread_id, f"onnxruntime {thread_id}")


class ProfileReader:
    """Makes runs of events. A node has the same `Job` in each run, so it is prepared only once."""

    def __init__(self, with_memory: bool = False) -> None:
        self.untyped_nodes = 0
        self._with_memory = with_memory  # which makes a node a new job whenever its figures change
        self._has_subgraphs = False
        self._cached_job = functools.lru_cache(_MAX_CACHED_JOBS)(self._new_job)

    def _job_of(self, event: ProfileEvent, args: _Args) -> Job:
        return self._cached_job(
            event.name,
            args.op_name,
            args.provider,
            (args.activation_size, args.parameter_size, args.output_size),
            (bytes(args.input_type_shape), bytes(args.output_type_shape)),
            (args.mem_requested_in_use_delta, args.mem_in_use_peak) if self._with_memory else None,
            not args.op_name and args == _NO_ARGS,
        )

    def _new_job(
        self,
        name: str,
        op_type: str,
        provider: str,
        sizes: tuple[str | int, ...],
        shapes: tuple[bytes, bytes],
        memory: tuple[str | int, str | int] | None,
        size_unknown: bool,
    ) -> Job:
        op_type = op_type or "unknown"
        self._has_subgraphs |= op_type in _HAS_SUBGRAPH
        size = max(sum(parse_int(one, "a node's size") for one in sizes), 0)
        attributes: dict[str, object] = {
            names.INPUT_SHAPES: _shapes(shapes[0]),
            names.OUTPUT_SHAPES: _shapes(shapes[1]),
            names.SIZE_UNKNOWN: size_unknown,
            **(_memory(provider, *memory) if memory else {}),
        }
        name = name.removesuffix(NODE_SUFFIX) or op_type
        return node_job(name, op_type, provider or "unknown", size, attributes)

    def split(
        self, events: Sequence[ProfileEvent]
    ) -> tuple[list[ProfiledRun], list[NodeExecution]]:
        """Return the events' runs, as yet without nodes, and their nodes."""
        runs: list[ProfiledRun] = []
        nodes: list[NodeExecution] = []
        for event in events:
            start, end, args = event.ts * 1000, (event.ts + event.dur) * 1000, event.args
            if event.name.endswith(NODE_SUFFIX):
                if args is None or not args.op_name:
                    args, self.untyped_nodes = args or _NO_ARGS, self.untyped_nodes + 1
                nodes.append((start, end, event.tid, self._job_of(event, args), NO_PARENT))
            elif event.name == "model_run":
                runs.append(ProfiledRun(start, end, event.tid, []))
        return runs, nodes

    def runs(self, events: Sequence[ProfileEvent]) -> list[ProfiledRun]:
        """Return the runs in order of their start. The events may be in any order."""
        return self.assign_nodes(*self.split(events))[0]

    def assign_nodes(
        self, runs: list[ProfiledRun], nodes: list[NodeExecution]
    ) -> tuple[list[ProfiledRun], list[NodeExecution]]:
        """Give each run its nodes. Return the runs, and the nodes that are in none."""
        runs.sort(key=lambda run: run.start)
        nodes.sort(key=_BY_START)
        by_thread: dict[int, list[ProfiledRun]] = {}
        for run in runs:
            by_thread.setdefault(run.thread_id, []).append(run)
        if len(by_thread) > 1:
            # Concurrent runs: a node on a run's own thread is that run's.
            groups: dict[int | None, list[NodeExecution]] = {}
            for node in nodes:
                owner = node[THREAD] if node[THREAD] in by_thread else None
                groups.setdefault(owner, []).append(node)
            nodes = groups.pop(None, [])
            for thread_id, group in groups.items():
                nodes += _assign_by_time(group, by_thread[cast(int, thread_id)])
            nodes.sort(key=_BY_START)
        orphans = _assign_by_time(nodes, runs)
        for run in runs:
            if len(by_thread) > 1:
                run.nodes.sort(key=_BY_START)
            run.nodes = self._nest(run.nodes)
        return runs, self._nest(orphans)

    def _nest(self, nodes: list[NodeExecution]) -> list[NodeExecution]:
        """Nest the bodies of Loop and If by time on each thread, since they name no parent."""
        if not self._has_subgraphs:
            return nodes
        nested: list[NodeExecution] = []
        stacks: dict[int, list[int]] = {}
        ordered = sorted(nodes, key=lambda n: (n[START], not _holds_subgraph(n[JOB]), -n[END]))
        for start, end, thread_id, job, parent in ordered:
            stack = stacks.setdefault(thread_id, [])
            while stack and nested[stack[-1]][END] <= start:
                stack.pop()
            if stack:
                # Rounding down start and duration apart can leave a child 1 µs past its parent.
                parent, end = stack[-1], min(end, nested[stack[-1]][END])
            if _holds_subgraph(job):
                stack.append(len(nested))
            nested.append((start, end, thread_id, job, parent))
        return nested


def _assign_by_time(nodes: list[NodeExecution], runs: list[ProfiledRun]) -> list[NodeExecution]:
    """Give each node to the latest run begun before it, unless that had ended. Return the rest."""
    orphans: list[NodeExecution] = []
    last = len(nodes)
    for run in reversed(runs):
        first = bisect_left(nodes, run.start, hi=last, key=_BY_START)
        beyond = bisect_left(nodes, run.end + _ROUNDING_NS + 1, first, last, key=_BY_START)
        run.nodes += nodes[first:beyond]
        orphans += nodes[beyond:last]
        last = first
    return sorted(orphans + nodes[:last], key=_BY_START)


def _holds_subgraph(job: Job) -> bool:
    return job.operations[0].type in _HAS_SUBGRAPH
