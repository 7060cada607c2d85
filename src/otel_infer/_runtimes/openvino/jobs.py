"""Turns what the collector recorded into jobs, with what the runtime model says of each node."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

from otel_infer._adapters import JobSource
from otel_infer._model import attributes as names
from otel_infer._model.flops import Tensor, count, format_tensors
from otel_infer._model.jobs import Job, Operation
from otel_infer._runtimes.openvino.flops import FORMULAS

_PRIMITIVE: Final = "infer.openvino.primitive"
_LAYERS: Final = "infer.openvino.layers"

_UNSIZED: Final = {names.SIZE_UNKNOWN: True}
_UNNAMED: Final = "(unnamed)"
_NESTED: Final = 1  # the bit of an id that marks a node in a body, as in collector.h
_TYPE_SUFFIX: Final = b"::execute"
_QUANTIZED_TYPES: Final = frozenset(("i8", "u8", "i4", "u4", "nf4", "u2", "u1"))
# Booleans and images are bytes too, so bytes mean quantization only for these.
_OPS_WITH_WEIGHTS: Final = frozenset(("Convolution", "Deconvolution", "FullyConnected", "MatMul"))


class _RuntimeNode(NamedTuple):
    """A node of the graph that OpenVINO really executes."""

    name: str
    type: str
    size: int | None
    quantized: bool
    primitive: str
    layers: str
    # Only of a node that has a size, and whose arithmetic may be counted.
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()

    def job(self) -> Job:
        attributes: dict[str, Any] = {_PRIMITIVE: self.primitive}
        if self.layers not in ("", self.name):
            attributes[_LAYERS] = self.layers
        if self.size is None:
            attributes |= _UNSIZED
        taken, given = ([tensor.shape for tensor in side] for side in (self.inputs, self.outputs))
        if (flops := count(FORMULAS.get(self.type), taken, given)) is not None:
            attributes[names.INPUT_SHAPES] = format_tensors(self.inputs)
            attributes[names.OUTPUT_SHAPES] = format_tensors(self.outputs)
        operation = Operation(self.type, self.size or 0, self.quantized, flops)
        return Job(self.name or _UNNAMED, "cpu", [operation], attributes)


def _bytes_of(port: Any) -> int | None:
    """Return the size of a port's tensor, or None if that is not fixed."""
    shape, element_type = port.get_partial_shape(), port.get_element_type()
    if shape.is_dynamic:
        return None
    if not (elements := math.prod(shape.to_shape())):
        return 0  # an input that is left out, which has no type
    if not element_type.is_static() or element_type.get_type_name() == "string":
        return None
    return (elements * int(element_type.bitwidth) + 7) // 8


def _tensors_of(ports: Iterable[Any]) -> tuple[Tensor, ...]:
    """Describe the ports of a static node, but for the inputs that are left out."""
    typed = ((port.get_element_type(), tuple(port.get_shape())) for port in ports)
    return tuple(Tensor(type.get_type_name(), shape) for type, shape in typed if type.is_static())


def _read_node(node: Any) -> _RuntimeNode | None:
    """Describe a node, unless it is a constant."""
    info = node.get_rt_info()
    if (op_type := info["layerType"].astype(str)) == "Const":
        return None
    inputs = node.inputs()
    sizes = [_bytes_of(port) for port in (*inputs, *node.outputs())]
    size = None if None in sizes else sum(filter(None, sizes))
    quantized = op_type == "FakeQuantize" or (
        op_type in _OPS_WITH_WEIGHTS
        and any(port.get_element_type().get_type_name() in _QUANTIZED_TYPES for port in inputs)
    )
    primitive, layers = info["primitiveType"].astype(str), info["originalLayersNames"].astype(str)
    read = _RuntimeNode(node.get_friendly_name(), op_type, size, quantized, primitive, layers)
    if size is None or op_type not in FORMULAS:
        return read
    return read._replace(inputs=_tensors_of(inputs), outputs=_tensors_of(node.outputs()))


class CollectorJobs(dict[int, Job], JobSource):
    """The jobs of one compiled model, by the ids that collector.h describes.

    Each is made when it is first asked for.
    """

    late = True

    def __init__(self, collector: Any, model: Any, texts: Iterable[bytes]) -> None:
        self._collector = collector
        self._texts = texts
        self._texts_by_key: dict[int, set[bytes]] | None = None
        self._outermost: dict[int, set[_RuntimeNode]] = {}
        for node in filter(None, map(_read_node, model.get_runtime_model().get_ops())):
            self._outermost.setdefault(collector.key(node.name.encode()), set()).add(node)

    def jobs(self, ids: Sequence[int], notes: object) -> tuple[Job, ...]:
        return tuple(map(self.__getitem__, ids))

    def __missing__(self, id: int) -> Job:
        job = self._nested_job(id & ~_NESTED) if id & _NESTED else self._outermost_job(id)
        return self.setdefault(id, job or Job(_UNNAMED, attributes=_UNSIZED))

    def _outermost_job(self, key: int) -> Job | None:
        # OpenVINO makes names unique, but two may still have one key.
        if len(nodes := self._outermost.get(key, ())) == 1:
            return next(iter(nodes)).job()
        return _unsized_job({(node.name, node.type) for node in nodes})

    def _nested_job(self, keys: int) -> Job | None:
        """Name a node in a Loop or an If by the collector's texts. The runtime model omits it."""
        key_of = self._collector.key
        if (texts_by_key := self._texts_by_key) is None:
            texts_by_key = {}
            for text in self._texts:
                texts_by_key.setdefault(key_of(text), set()).add(text)
            self._texts_by_key = texts_by_key
        # No types are reported in a kind of body that the collector does not know.
        types = [(0, b""), *((key_of(text), text) for text in self._collector.types())]
        candidates = {
            (_decoded(name), _decoded(op_type.removesuffix(_TYPE_SUFFIX)))
            for type_key, op_type in types
            for name in texts_by_key.get(keys ^ type_key, ())
        }
        return _unsized_job(candidates)


def _unsized_job(candidates: set[tuple[str, str]]) -> Job | None:
    """Make a job from the only candidate name and type, or return None if there is doubt."""
    if len(candidates) != 1:
        return None
    ((name, op_type),) = candidates
    return Job(name or _UNNAMED, "cpu", [Operation(op_type)] if op_type else [], _UNSIZED)


def _decoded(text: bytes) -> str:
    return text.decode(errors="replace")
