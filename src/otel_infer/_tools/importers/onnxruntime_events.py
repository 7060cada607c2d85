"""Reads ONNX Runtime's profile events into runs of jobs."""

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
from otel_infer._runtimes.onnxruntime.nodes import node_job
from otel_infer._util.threads import Thread

NODE_SUFFIX: Final = "_kernel_time"
# Times are whole microseconds, so by time alone a brief node would nest in its successor.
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
_JOBS_KEPT: Final = 32768
_NO_SHAPES: Final = msgspec.Raw(b"null")


class _Args(msgspec.Struct, gc=False):
    op_name: str = ""
    provider: str = ""
    # Left undecoded: they are needed only for a job not seen before.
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


class Event(msgspec.Struct, gc=False):
    cat: str = ""
    name: str = ""
    ts: int = 0
    dur: int = 0
    tid: int = 0
    args: _Args | None = None


# One execution of a job: start, end, thread id, job and parent. Times are nanoseconds on the
# profile's clock. A plain tuple, because there is one for each operator of each run.
Node = tuple[int, int, int, Job, int]
_START: Final = operator.itemgetter(0)


@dataclass(slots=True)
class ProfiledRun:
    start: int
    end: int
    thread_id: int
    nodes: list[Node]  # parents first

    def failed_nodes(self, message: str) -> list[int]:
        """In a run that failed with this message: the node that did, then those around it.

        The profile flags none. The node is the last to have begun, if it has no outputs or the
        message names it. Otherwise the failure came between nodes, or in a Loop or an If itself.
        """
        chain: list[int] = []
        index = len(self.nodes) - 1
        while index != NO_PARENT:
            job = self.nodes[index][3]
            # A node without a name is given one only in the profile.
            mentions = (f"Name:'{job.name}'", f"running {job.operation_type} node. Name:''")
            named = any(mention in message for mention in mentions)
            if chain or named or names.OUTPUT_SHAPES not in job.attributes:
                chain.append(index)
            index = self.nodes[index][4]
        return chain


# Not strict, because the profile writes its numbers as strings.
_decoder: Final = msgspec.json.Decoder(list[Event], strict=False)
_shapes_decoder: Final = msgspec.json.Decoder(list[dict[str, list[int]]] | None, strict=False)


def _escape_name(match: re.Match[bytes]) -> bytes:
    with suppress(ValueError):
        msgspec.json.decode(b'"%b"' % match[2])
        return match[0]
    return match[1] + msgspec.json.encode(match[2].decode(errors="replace"))[1:-1] + match[3]


def decode(content: bytes) -> list[Event]:
    """Raises msgspec.DecodeError."""
    try:
        return _decoder.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # ONNX Runtime up to 1.26 does not escape node names.
        return _decoder.decode(_UNESCAPED_NAME.sub(_escape_name, content))


@functools.lru_cache(maxsize=1024)  # A model's layers repeat them.
def _shapes(raw: bytes) -> str:
    """Such as `float[1,16,384], int64[2]`."""
    tensors = _shapes_decoder.decode(raw) or ()
    return ", ".join(
        f"{kind}[{','.join(map(str, shape))}]"
        for tensor in tensors
        for kind, shape in tensor.items()
    )


def _memory(args: _Args) -> dict[str, int]:
    device = args.provider.removesuffix("ExecutionProvider").lower() or "unknown"
    sizes = {
        names.ALLOCATED_PREFIX + device: int(args.mem_requested_in_use_delta),
        names.PEAK_PREFIX + device: int(args.mem_in_use_peak),
    }
    return {name: size for name, size in sizes.items() if 0 < size < 2**63}


def thread_named(thread_id: int) -> Thread:
    """One of ONNX Runtime's own."""
    return Thread(thread_id, f"onnxruntime {thread_id}")


class ProfileReader:
    """Gives the same `Job` for the same node in each run, so that it is prepared only once."""

    def __init__(self, with_memory: bool = False) -> None:
        self.untyped_nodes = 0
        self._with_memory = with_memory  # which makes a node a new job whenever its figures change
        self._has_subgraphs = False
        self._jobs: dict[tuple[object, ...], Job] = {}

    def _job_of(self, event: Event, args: _Args) -> Job:
        key = (
            event.name,
            args.op_name,
            args.provider,
            args.activation_size,
            args.parameter_size,
            args.output_size,
            bytes(args.input_type_shape),
            bytes(args.output_type_shape),
            self._with_memory and args.mem_requested_in_use_delta,
            self._with_memory and args.mem_in_use_peak,
        )
        return self._jobs.get(key) or self._new_job(key, event.name, args)

    def split(self, events: Sequence[Event]) -> tuple[list[ProfiledRun], list[Node]]:
        """The runs, as yet without nodes, and the nodes."""
        runs: list[ProfiledRun] = []
        nodes: list[Node] = []
        for event in events:
            start, end, args = event.ts * 1000, (event.ts + event.dur) * 1000, event.args
            if event.name.endswith(NODE_SUFFIX):
                if args is None or not args.op_name:
                    args, self.untyped_nodes = args or _NO_ARGS, self.untyped_nodes + 1
                nodes.append((start, end, event.tid, self._job_of(event, args), NO_PARENT))
            elif event.name == "model_run":
                runs.append(ProfiledRun(start, end, event.tid, []))
        return runs, nodes

    def runs(self, events: Sequence[Event]) -> list[ProfiledRun]:
        """In order of their start. The events may be in any order."""
        return self.gather(*self.split(events))[0]

    def gather(
        self, runs: list[ProfiledRun], nodes: list[Node]
    ) -> tuple[list[ProfiledRun], list[Node]]:
        """Give each run its nodes. Also returns the nodes that are in no run."""
        runs.sort(key=lambda run: run.start)
        nodes.sort(key=_START)
        by_thread: dict[int, list[ProfiledRun]] = {}
        for run in runs:
            by_thread.setdefault(run.thread_id, []).append(run)
        if len(by_thread) > 1:
            # Concurrent runs: a node on a run's own thread is that run's.
            groups: dict[int | None, list[Node]] = {}
            for node in nodes:
                groups.setdefault(node[2] if node[2] in by_thread else None, []).append(node)
            nodes = groups.pop(None, [])
            for thread_id, own in groups.items():
                nodes += _deal(own, by_thread[cast(int, thread_id)])
            nodes.sort(key=_START)
        strays = _deal(nodes, runs)
        for run in runs:
            run.nodes = self.nested(
                sorted(run.nodes, key=_START) if len(by_thread) > 1 else run.nodes
            )
        return runs, self.nested(strays)

    def nested(self, nodes: list[Node]) -> list[Node]:
        """Bodies of Loop and If carry no parent's id, so they nest by time, on each thread."""
        if not self._has_subgraphs:
            return nodes
        nested: list[Node] = []
        stacks: dict[int, list[int]] = {}
        ordered = sorted(nodes, key=lambda node: (node[0], not holds_subgraph(node[3]), -node[1]))
        for start, end, thread_id, job, parent in ordered:
            stack = stacks.setdefault(thread_id, [])
            while stack and nested[stack[-1]][1] <= start:
                stack.pop()
            if stack:
                # Rounding down start and duration apart can leave a child 1 µs past its parent.
                parent, end = stack[-1], min(end, nested[stack[-1]][1])
            if holds_subgraph(job):
                stack.append(len(nested))
            nested.append((start, end, thread_id, job, parent))
        return nested

    def _new_job(self, key: tuple[object, ...], name: str, args: _Args) -> Job:
        if len(self._jobs) >= _JOBS_KEPT:
            self._jobs.clear()
        kind = args.op_name or "unknown"
        self._has_subgraphs |= kind in _HAS_SUBGRAPH
        size = int(args.activation_size) + int(args.parameter_size) + int(args.output_size)
        attributes: dict[str, object] = {
            names.INPUT_SHAPES: _shapes(bytes(args.input_type_shape)),
            names.OUTPUT_SHAPES: _shapes(bytes(args.output_type_shape)),
        }
        attributes[names.SIZE_UNKNOWN] = args == _NO_ARGS
        if self._with_memory:
            attributes |= _memory(args)
        name = name.removesuffix(NODE_SUFFIX) or kind
        provider = args.provider or "unknown"
        job = self._jobs[key] = node_job(name, kind, provider, max(size, 0), attributes)
        return job


def _deal(nodes: list[Node], runs: list[ProfiledRun]) -> list[Node]:
    """Give each node to the latest run that began before it, if that had not ended."""
    strays: list[Node] = []
    last = len(nodes)
    for run in reversed(runs):
        first = bisect_left(nodes, run.start, hi=last, key=_START)
        beyond = bisect_left(nodes, run.end + _ROUNDING_NS + 1, first, last, key=_START)
        run.nodes += nodes[first:beyond]
        strays += nodes[beyond:last]
        last = first
    return sorted(strays + nodes[:last], key=_START)


def holds_subgraph(job: Job) -> bool:
    return job.operations[0].type in _HAS_SUBGRAPH
