"""What the readers of OTLP, Jaeger's JSON and the console's output share."""

from collections import Counter
from string import hexdigits
from typing import Any, Final

from opentelemetry.sdk.resources import Resource

from otel_infer._model import attributes as names
from otel_infer._model.records import Annotations
from otel_infer._tools.importers.spans import Span, to_trees
from otel_infer._tools.importers.tree import EARLIEST_UNIX_NS, Node, Tree
from otel_infer._util.text import encodable
from otel_infer._util.threads import Thread

_KINDS: Final = ("UNSPECIFIED", "INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER")


def enum(value: Any, words: tuple[str, ...]) -> int:
    """Given as a number, or as a word with any prefix."""
    name = str(value).replace(".", "_").rpartition("_")[2].upper()
    for number, word in enumerate(words):
        if name in (word, str(number)) or value == number:
            return number
    raise ValueError(f"{value!r} is none of {', '.join(words)}")


def span_kind(value: Any) -> int | None:
    return kind if (kind := enum(value, _KINDS)) > 1 else None


def hex_id(text: Any, size: int) -> int:
    """Jaeger and Tempo may leave out its leading zeros."""
    digits = str(text).removeprefix("0x")
    if not isinstance(text, str) or len(digits) > 2 * size or digits.strip(hexdigits):
        raise ValueError(f"{str(text)[:40]!r} is not an id of {size} bytes")
    return int(digits or "0", 16)


def node(name: Any, start: int, end: int, own: Annotations, start_field: str) -> Node:
    if not start and end >= EARLIEST_UNIX_NS:
        raise ValueError(f"it has no {start_field}")
    if end < start:
        raise ValueError("it ends before it starts")
    number = own.attributes.get(names.THREAD_ID)
    thread = Thread(number, f"thread {number}") if isinstance(number, int) else Thread(0, "spans")
    return Node(encodable(str(name)), start, end, thread, own)


class SpanList:
    """A file's spans, in its order."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.left_out: Counter[str] = Counter()
        self._resources: dict[str, Resource] = {}

    def resource(self, attributes: dict[str, Any]) -> Resource:
        """One object for all that are alike."""
        if (key := repr(sorted(attributes.items()))) not in self._resources:
            self._resources[key] = Resource(attributes)
        return self._resources[key]

    def add(self, span: Span) -> None:
        if not span.trace_id or not span.span_id:
            raise ValueError("it has no id")
        self.spans.append(span)

    def trees(self, run: str | None, only_runs: bool) -> list[Tree]:
        """It adds to `left_out`."""
        kept: dict[tuple[int, int], Span] = {}
        for span in self.spans:
            if _lost_its_parent(span):
                self.left_out["job spans that name no parent"] += 1
                continue
            if (other := kept.get(span.key)) and _outline(other.node) != _outline(span.node):
                self.left_out["spans whose ids a different span has too"] += 1
            kept[span.key] = span
        trees = to_trees(kept.values(), run=run)
        others = Counter(tree.root.name for tree in trees if only_runs and not tree.model)
        if others:
            some = ", ".join(repr(name[:60]) for name, _ in others.most_common(3))
            self.left_out[f"spans that are neither runs nor jobs, such as {some}"] = others.total()
        return trees


def _outline(node: Node) -> tuple[str, int, int]:
    return node.name, node.start, node.end


def _lost_its_parent(span: Span) -> bool:
    """As where a tool has dropped the field. It would pass for a run of its model."""
    attributes = span.node.own.attributes
    is_job = names.OPERATION_TYPE in attributes and names.MODEL_NAME in attributes
    return (
        is_job and not span.parent_id and span.node.name != f"infer {attributes[names.MODEL_NAME]}"
    )
