"""Turns the collector's ids into jobs, with what OpenVINO's runtime model says of each node."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

from otel_infer._adapters import JobSource
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, Operation

PRIMITIVE: Final = "infer.openvino.primitive"
LAYERS: Final = "infer.openvino.layers"

_UNSIZED: Final = {names.SIZE_UNKNOWN: True}
_UNNAMED: Final = "(unnamed)"
_NESTED: Final = 1  # as in collector.h
_TYPE_SUFFIX: Final = b"::execute"
_SMALL_TYPES: Final = frozenset(("i8", "u8", "i4", "u4", "nf4", "u2", "u1"))
# Booleans and images are bytes too, so bytes mean quantization only for these.
_WEIGHTED: Final = frozenset(("Convolution", "Deconvolution", "FullyConnected", "MatMul"))


class _Node(NamedTuple):
    name: str
    type: str
    size: int | None
    quantized: bool
    primitive: str
    layers: str

    def job(self) -> Job:
        attributes: dict[str, Any] = {PRIMITIVE: self.primitive}
        if self.layers not in ("", self.name):
            attributes[LAYERS] = self.layers
        operation = Operation(self.type, self.size or 0, self.quantized)
        attributes |= _UNSIZED if self.size is None else {}
        return Job(self.name or _UNNAMED, "cpu", [operation], attributes)


def _bytes_of(port: Any) -> int | None:
    shape, kind = port.get_partial_shape(), port.get_element_type()
    if shape.is_dynamic:
        return None
    if not (count := math.prod(shape.to_shape())):
        return 0  # an input that is left out, which has no type
    is_sized = kind.is_static() and kind.get_type_name() != "string"
    return -(-count * int(kind.bitwidth) // 8) if is_sized else None


def _described(node: Any) -> _Node | None:
    facts = node.get_rt_info()
    if (kind := facts["layerType"].astype(str)) == "Const":
        return None
    inputs = node.inputs()
    sizes = [_bytes_of(port) for port in (*inputs, *node.outputs())]
    size = None if None in sizes else sum(filter(None, sizes))
    quantized = kind == "FakeQuantize" or (
        kind in _WEIGHTED
        and any(port.get_element_type().get_type_name() in _SMALL_TYPES for port in inputs)
    )
    primitive, layers = (facts[key].astype(str) for key in ("primitiveType", "originalLayersNames"))
    return _Node(node.get_friendly_name(), kind, size, quantized, primitive, layers)


class CompiledNodes(dict[int, Job], JobSource):
    """The jobs of one compiled model, by their ids. Each is made when it is first asked for."""

    late = True

    def __init__(self, collector: Any, model: Any, texts: Iterable[bytes]) -> None:
        self._collector = collector
        self._texts = texts
        self._in_bodies: dict[int, set[bytes]] | None = None
        self._outermost: dict[int, set[_Node]] = {}
        for node in filter(None, map(_described, model.get_runtime_model().get_ops())):
            self._outermost.setdefault(collector.key(node.name.encode()), set()).add(node)

    def jobs(self, ids: Sequence[int], notes: object) -> tuple[Job, ...]:
        return tuple(map(self.__getitem__, ids))

    def __missing__(self, id: int) -> Job:
        # For each type that the node might have, the key that its name would then have.
        keys = {
            (id & ~_NESTED) ^ self._collector.key(text): _decoded(text.removesuffix(_TYPE_SUFFIX))
            for text in self._collector.types()
        }
        job = self._nested_job(keys) if id & _NESTED else self._outermost_job(keys)
        return self.setdefault(id, job or Job(_UNNAMED, attributes=_UNSIZED))

    def _outermost_job(self, keys: dict[int, str]) -> Job | None:
        found = [
            (node, kind) for key, kind in keys.items() for node in self._outermost.get(key, ())
        ]
        # OpenVINO makes names unique, but two may still have one key.
        nodes = [node for node, kind in found if len(found) == 1 or node.type == kind]
        if len(nodes) == 1:
            return nodes[0].job()
        return _unsized_job({(node.name, node.type) for node in nodes})

    def _nested_job(self, keys: dict[int, str]) -> Job | None:
        """The runtime model leaves out the bodies of Loop and If."""
        if (known := self._in_bodies) is None:
            known = {}
            for text in self._texts:
                known.setdefault(self._collector.key(text), set()).add(text)
            self._in_bodies = known
        return _unsized_job(
            {(_decoded(name), kind) for key, kind in keys.items() for name in known.get(key, ())}
        )


def _unsized_job(candidates: set[tuple[str, str]]) -> Job | None:
    if len(candidates) != 1:
        return None
    ((name, kind),) = candidates
    return Job(name or _UNNAMED, "cpu", [Operation(kind)], _UNSIZED)


def _decoded(text: bytes) -> str:
    return text.decode(errors="replace")
