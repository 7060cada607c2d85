"""Jobs and their operations, with the names and attributes of their spans."""

import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import FrozenInstanceError, dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from opentelemetry.attributes import BoundedAttributes

from otel_infer._model import attributes as names
from otel_infer._util.text import encodable, truncate_attribute

_JOB_BYTES, _OPERATION_BYTES, _VALUE_BYTES = 250, 80, 64  # rough, in memory
_TYPE, _SIZE, _QUANTIZED = map(operator.attrgetter, ("type", "size", "quantized"))
_UNSIZED = operator.attrgetter("_unsized")
_MAX_SIZE = 2**63 - 1  # OTLP's integers
_SHAPE_KEYS = names.INPUT_SHAPES, names.OUTPUT_SHAPES, names.PACKED_SHAPES
SIZING_KEYS = *_SHAPE_KEYS, names.SIZE_UNKNOWN, names.OPERATION_SIZE, names.OPERATION_FLOPS


def size_of_values(values: Iterable[object]) -> int:
    """Estimate the bytes that attribute values take in memory."""
    size = 0
    for value in values:
        if isinstance(value, (str, bytes)):
            size += len(value)
        elif isinstance(value, (tuple, list, dict)):
            size += size_of_values(value.values() if isinstance(value, dict) else value)
        size += _VALUE_BYTES
    return size


def checked_name(value: object, what: str) -> str:
    """Return a user's name made encodable, or raise an error that calls it `what`."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    if not value:
        raise ValueError(f"{what} must not be empty")
    return encodable(value)


def checked_count(value: Any, what: str, maximum: float) -> int:
    """Return an integer of any type, NumPy's included, as an int from 0 to `maximum`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}") from None
    if not 0 <= number <= maximum:
        raise ValueError(f"{what} must be between 0 and {maximum}, not {number}")
    return number


@dataclass(frozen=True, slots=True)
class Operation:
    """One operator. `size` is the bytes of its inputs, weights included, and outputs.

    `flops` is its arithmetic if that is known, in which a multiply-add counts as two.
    """

    type: str
    size: int = 0
    quantized: bool = False
    flops: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", checked_name(self.type, "an operation's type"))
        object.__setattr__(self, "size", checked_count(self.size, "an operation's size", _MAX_SIZE))
        object.__setattr__(self, "quantized", bool(self.quantized))
        if self.flops is not None:
            flops = checked_count(self.flops, "an operation's flops", _MAX_SIZE)
            object.__setattr__(self, "flops", flops)


# Compared by identity, so that the hot path and the exporters' caches never hash its contents.
@dataclass(frozen=True, slots=True, eq=False, init=False)
class Job:
    """A subgraph of one or more operations on one backend. Make it once and use it in every run.

    Without `operations`, it is one operation whose type is the job's name.
    """

    name: str
    backend: str
    operations: tuple[Operation, ...]
    attributes: Mapping[str, Any]
    _size_in_memory: int = field(repr=False)
    _instance_count: ClassVar[int] = 0  # how many jobs this process has made

    def __init__(
        self,
        name: str,
        backend: str = "cpu",
        operations: Iterable[Operation] = (),
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        object.__setattr__(self, "name", checked_name(name, "a job's name"))
        object.__setattr__(self, "backend", checked_name(backend, "a job's backend"))
        object.__setattr__(self, "operations", tuple(operations) or (Operation(name),))
        for operation in self.operations:
            if not isinstance(operation, Operation):
                raise TypeError(f"job {name!r}: {operation!r} is not an Operation")
        checked_count(self.size, "a job's size", _MAX_SIZE)
        checked_count(self.flops or 0, "a job's flops", _MAX_SIZE)
        cleaned = dict(BoundedAttributes(attributes=attributes)) if attributes else {}
        object.__setattr__(self, "attributes", MappingProxyType(cleaned))
        texts = (name, *(operation.type for operation in self.operations), *cleaned.values())
        size = _JOB_BYTES + _OPERATION_BYTES * len(self.operations) + size_of_values(texts)
        object.__setattr__(self, "_size_in_memory", size)
        Job._instance_count += 1

    def __reduce__(self) -> tuple[type["Job"], tuple[object, ...]]:
        return Job, (self.name, self.backend, self.operations, dict(self.attributes))

    @property
    def _unsized(self) -> "Job":
        return self

    @staticmethod
    def transfer(source: str, destination: str, size: int, quantized: bool = False) -> "Job":
        """Make a copy between backends, which the exec-time table stores as onert does."""
        operation = Operation(destination, size, quantized)
        return Job(f"{source} to {destination}", source, [operation])

    @property
    def operation_type(self) -> str:
        """The types of its operations, joined: `Conv2D+ReLU`."""
        return "+".join(map(_TYPE, self.operations))

    @property
    def size(self) -> int:
        """The sum of its operations' sizes."""
        return sum(map(_SIZE, self.operations))

    @property
    def flops(self) -> int | None:
        """The sum of its operations' known flops, or None if none is known."""
        known = [operation.flops for operation in self.operations if operation.flops is not None]
        return sum(known) if known else None

    @property
    def quantized(self) -> bool:
        """Whether any of its operations is quantized."""
        return any(map(_QUANTIZED, self.operations))


class Sizing(NamedTuple):
    """The shapes of one execution of an operation, and what they imply. Like layers share it."""

    size: int | None
    flops: int | None
    inputs: str = ""
    outputs: str = ""
    packed: str = ""

    def job_attributes(self) -> dict[str, Any]:
        shapes = zip(_SHAPE_KEYS, (self.inputs, self.outputs, self.packed), strict=True)
        attributes = {key: truncate_attribute(text) for key, text in shapes if text}
        return {names.SIZE_UNKNOWN: True, **attributes} if self.size is None else attributes

    def span_attributes(self) -> dict[str, Any]:
        """Return those of the `SIZING_KEYS` that a span gets."""
        size = self.size and min(self.size, _MAX_SIZE)
        counts = {names.OPERATION_SIZE: size, names.OPERATION_FLOPS: self.flops}
        return self.job_attributes() | {key: one for key, one in counts.items() if one is not None}


class SizedJob(Job):
    """A job of one operation, with the sizing that an input has given it.

    A model needs hundreds for each new input, and keeps them. Each is therefore a single object,
    or they would bring on a full garbage collection.
    """

    __slots__ = ("_unsized", "sizing")
    _unsized: Job
    sizing: Sizing

    def __init__(self, unsized: Job, sizing: Sizing) -> None:
        object.__setattr__(self, "_unsized", unsized)
        object.__setattr__(self, "sizing", sizing)
        Job._instance_count += 1

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    @property
    def name(self) -> str:
        return self._unsized.name

    @property
    def backend(self) -> str:
        return self._unsized.backend

    @property
    def operations(self) -> tuple[Operation, ...]:
        return (Operation(self.operation_type, self.size, self.quantized, self.flops),)

    @property
    def attributes(self) -> Mapping[str, Any]:
        own = {key: one for key, one in self._unsized.attributes.items() if key not in SIZING_KEYS}
        return MappingProxyType(own | self.sizing.job_attributes())

    @property
    def _size_in_memory(self) -> int:
        texts = len(self.sizing.inputs) + len(self.sizing.outputs)
        return self._unsized._size_in_memory + _VALUE_BYTES + texts

    @property
    def operation_type(self) -> str:
        return self._unsized.operations[0].type

    @property
    def size(self) -> int:
        return min(self.sizing.size or 0, _MAX_SIZE)

    @property
    def flops(self) -> int | None:
        return self.sizing.flops

    @property
    def quantized(self) -> bool:
        return self._unsized.quantized


def unsized_jobs(jobs: Iterable[Job]) -> tuple[Job, ...]:
    """Return the jobs without their sizings, which are then the same for every input."""
    return tuple(map(_UNSIZED, jobs))


def span_attributes(job: Job, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the attributes of a job's span, with the `overrides` of one execution on top."""
    attributes: dict[str, Any] = {
        names.TIME_KIND: names.HOST_TIME,
        **job.attributes,
        names.BACKEND: job.backend,
        names.OPERATION_TYPE: truncate_attribute(job.operation_type),
        names.OPERATION_SIZE: job.size,
    }
    if (flops := job.flops) is not None:
        attributes[names.OPERATION_FLOPS] = flops
    if job.quantized:
        attributes[names.OPERATION_QUANTIZED] = True
    if len(job.operations) > 1:
        attributes[names.OPERATION_TYPES] = tuple(op.type for op in job.operations)
        attributes[names.OPERATION_SIZES] = tuple(op.size for op in job.operations)
    attributes.update(overrides or {})
    if names.SIZE_UNKNOWN in attributes:
        del attributes[names.OPERATION_SIZE]
    # Each destination adds these for the run, and a key must not occur twice.
    attributes.pop(names.MODEL_NAME, None)
    attributes.pop(names.THREAD_ID, None)
    return attributes


def short_name(name: str, operation_type: str) -> str:
    """Shorten a name to its type, innermost numbered part and end: `Linear layer.0/query`."""
    if name == operation_type:
        return name
    # A number belongs with the word before it.
    parts = re.findall(r"[^./]+(?:\.\d+(?![^./]))*", name)
    if len(parts) > 1 and re.fullmatch(rf"{re.escape(operation_type)}(_\d+)?", parts[-1]):
        parts.pop()  # An ONNX node ends with its type.
    numbered = [part for part in parts[:-1] if re.search(r"(^|\.)\d+$", part)]
    return f"{operation_type} {'/'.join([*numbered[-1:], *parts[-1:]])}".rstrip()


def with_short_name(job: Job) -> Job:
    """Return the job under its short name. An attribute keeps the full one, for reports."""
    short = short_name(job.name, job.operation_type)
    if short == job.name:
        return job
    return Job(short, job.backend, job.operations, {**job.attributes, names.JOB_NAME: job.name})
