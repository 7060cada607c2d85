"""What a run is in the trace of `torch.profiler`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from otel_infer._offline.importers import runs
from otel_infer._offline.importers.runs import Found, everything_in, outermost
from otel_infer._offline.importers.tree import Node
from otel_infer._util.threads import Thread


@dataclass(slots=True)
class Kinds:
    """The host's nodes. Those in none of these are the user's annotations."""

    operators: set[Node] = field(default_factory=set)
    launches: set[Node] = field(default_factory=set)  # all calls of an accelerator's runtime
    frames: set[Node] = field(default_factory=set)


def is_step(node: Node) -> bool:
    return node.name.startswith("ProfilerStep#")


def has_work(nodes: Sequence[Node], kinds: Kinds) -> bool:
    """The profiler's own stopping shows as frames, and as a call that waits for the device."""
    return any(n not in kinds.frames and n not in kinds.launches for n in everything_in(nodes))


def without_idle_frames(roots: list[Node], kinds: Kinds) -> list[Node]:
    """A thread that only waits would count the same time again."""
    return [n for n in roots if n not in kinds.frames or has_work([n], kinds)] or roots


def without_closing_steps(calls: Sequence[Node], kinds: Kinds) -> Sequence[Node]:
    """The last `step()` opens one more step, which lasts until the profiler stops."""
    last = {call.thread: call for call in calls}.values()
    closing = {call for call in last if is_step(call) and not has_work(call.children, kinds)}
    return [call for call in calls if call not in closing] or calls


def find(roots: list[Node], kinds: Kinds, warn: Callable[[str], None]) -> tuple[Found, list[Node]]:
    """The runs, and the outermost nodes, which are new if the runs had to be made up."""
    if steps := outermost(roots, is_step):
        return Found(steps, "each ProfilerStep"), roots
    tops = outermost(roots, lambda n: n not in kinds.frames or n.name.startswith("nn.Module: "))
    work = [n for n in tops if n not in kinds.launches and not runs.is_on_device(n)]
    marked = runs.repeated(work, lambda node: node not in kinds.operators)
    if marked.runs:
        return marked, roots
    calls = _repeats(work)
    if not calls:
        return Found(), roots
    length = len(calls[0].children)
    warn(
        f"nothing marks its calls, so each of the {len(calls)} repeats of the same {length} "
        f"outermost slices is taken as a run; if they are one call, say --run {runs.WHOLE_FILE}"
    )
    taken = {child for call in calls for child in call.children}
    rest = _adopt_between(calls, [node for node in tops if node not in taken])
    return Found(calls, "each repeat of the same operators"), calls + rest


def _signature(node: Node) -> tuple[object, ...]:
    return node.name, *(node.job.attributes.values() if node.job else ())


def _period(items: Sequence[object]) -> int:
    """The length of the shortest part of which they are whole repeats."""
    count = len(items)
    return next(
        length
        for length in range(1, count + 1)
        if count % length == 0 and items[length:] == items[: count - length]
    )


def _repeats(work: list[Node]) -> list[Node]:
    """A node for each repeat, if all that the busiest thread did is one sequence repeated."""
    threads: dict[Thread, list[Node]] = {}
    for node in work:
        threads.setdefault(node.thread, []).append(node)
    signatures = {thread: list(map(_signature, nodes)) for thread, nodes in threads.items()}
    busiest = max(signatures.values(), key=len, default=[])
    if not busiest or (length := _period(busiest)) == len(busiest):
        return []
    calls = []
    for thread, nodes in threads.items():
        if signatures[thread] == busiest[:length] * (len(nodes) // length):
            for first in range(0, len(nodes), length):
                part = nodes[first : first + length]
                calls.append(Node("", part[0].start, part[-1].end, thread, children=part))
    return calls


def _adopt_between(calls: list[Node], others: list[Node]) -> list[Node]:
    """Give each made-up run what its thread did between its operators. Returns the rest."""
    rest = []
    latest: dict[Thread, Node] = {}
    made_up = set(calls)
    for node in sorted(calls + others, key=lambda node: node.start):
        if node in made_up:
            latest[node.thread] = node
        elif (call := latest.get(node.thread)) and node.end <= call.end:
            call.children.append(node)
        else:
            rest.append(node)
    return rest
