"""The shapes of a call's tensors, and the sizes that modules' jobs get from those."""

import inspect
import math
import weakref
from collections import UserDict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import Any, Final

import torch

from otel_infer._model.jobs import Job, with_shapes
from otel_infer._model.shapes import NamedShapes
from otel_infer._runtimes.torch.compat import plain_tensors
from otel_infer._util.caches import ShapeCache
from otel_infer._util.interrupts import pass_on_interruption

_MOST_ITEMS: Final = 256  # of one list or dict
_SEQUENCES: Final = (list, tuple)
_MOST_LEVELS: Final = 4
_PLAIN_LENGTHS: Final = frozenset([int])

Tensors = tuple[tuple[Any, tuple[int, ...]], ...]  # the type and the shape of each
# A call's inputs, outputs and own weights, as Python or as native/usual_call.c gives them.
Note = tuple[Tensors | None, ...] | bytes | None
# The job and note of some calls, by their place among all the modules' calls of their run.
Notes = dict[int, tuple[Job, Note]]

_TYPES: Final = {id(one): one for one in vars(torch).values() if type(one) is torch.dtype}


def tensors_in(value: Any) -> Tensors | None:
    """Those in it, and in its lists, tuples and dicts. None if a shape cannot be told."""
    found: list[tuple[Any, tuple[int, ...]]] = []
    try:
        with plain_tensors():
            _collect(value, _MOST_LEVELS, found)
        hash(tensors := tuple(found))  # A symbolic length refuses.
    except Exception:
        pass_on_interruption()
        return None
    return tensors


def _collect(value: Any, levels: int, found: list[tuple[Any, tuple[int, ...]]]) -> None:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        found.append((value.dtype, tuple(value.shape)))
    elif levels and issubclass(kind, _SEQUENCES):
        base: Any = tuple if issubclass(kind, tuple) else list
        for item in islice(base.__iter__(value), _MOST_ITEMS):
            _collect(item, levels - 1, found)
    elif levels:
        for _, item in islice(_items_of(value) or (), _MOST_ITEMS):
            _collect(item, levels - 1, found)


def _items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """By the base class's own method, so that none of the program's code runs."""
    if UserDict in type(value).__mro__:  # as a tokenizer's output is
        value = object.__getattribute__(value, "__dict__").get("data")
    return dict.items(value) if issubclass(type(value), dict) else None


def declared_names(module: Any) -> set[str]:
    """Return the names of the parameters of `forward`, in the module and in those within it."""
    found: set[str] = set()
    for each in {type(one): one for one in reversed(list(module.modules()))}.values():
        with suppress(AttributeError, TypeError, ValueError, RuntimeError):
            if schema := getattr(each.forward, "schema", None):  # TorchScript
                found.update(argument.name for argument in schema.arguments)
            else:
                found.update(inspect.signature(each.forward).parameters)
    return found


def shapes_of(
    args: tuple[Any, ...], kwargs: Mapping[str, Any], declared: Container[str]
) -> NamedShapes | None:
    """Return the shapes of a call's inputs, one level into a list or a dict, or None if unknown.

    A keyword or a key that is not `declared` is the caller's text, and is never exported.
    """
    found: list[tuple[str, Any]] = []
    for name, value in (*zip(repeat(""), args), *kwargs.items()):
        if type(value) is torch.Tensor:
            found.append((name, value))
        elif type(value) in _SEQUENCES:
            found += [(name, item) for item in value[:_MOST_ITEMS]]
        elif (items := _items_of(value)) is not None:
            pairs = islice(items, _MOST_ITEMS)
            found += [(k if type(k) is str and k in declared else name, v) for k, v in pairs]
        else:
            found.append((name, value))
    shapes = []
    try:
        # A subclass or a mode must not see a question that the program never asked.
        with plain_tensors():
            for name, value in found:
                if issubclass(type(value), torch.Tensor) and type(value) is not torch.nn.Parameter:
                    shapes.append((name if name in declared else "", shape := tuple(value.shape)))
                    # Reading a symbolic length would fix it in the graph that is being traced.
                    if not _PLAIN_LENGTHS.issuperset(map(type, shape)):
                        return None
    except Exception:
        pass_on_interruption()
        return None  # as of a nested tensor
    return tuple(shapes)


class Sizes:
    """Those of one model. `modules` has a weak reference to the module of each plain job."""

    def __init__(self, root: Any) -> None:
        self.modules: dict[Job, Callable[[], Any]] = {}
        self._all_modules = [weakref.ref(module) for module in root.modules()]
        self._jobs = ShapeCache[tuple[Job, Note], Job]()
        self._weights: dict[Job, int | None] = {}
        self._own_weights: list[int] = []  # by which a change of any module's weights shows
        self._latest: tuple[Any, Sequence[Job]] = None, ()

    def describe(self, notes: Notes, jobs: Sequence[Job]) -> Sequence[Job]:
        """Return the jobs, with sizes for the calls that have notes."""
        if not notes:
            return jobs
        given, sized = self._latest
        if given != (notes, jobs):
            if not all(map(self._jobs.__contains__, notes.values())):
                self._forget_if_weights_changed()
            found = list(jobs)
            places = (index for index, job in enumerate(jobs) if job in self.modules)
            for place, index in enumerate(places):
                if (noted := notes.get(place)) and noted[0] is jobs[index]:
                    found[index] = self._sized(*noted)
            self._latest = (notes, jobs), (sized := tuple(found))
        return sized

    def _forget_if_weights_changed(self) -> None:
        modules = [module for held in self._all_modules if (module := held()) is not None]
        with plain_tensors():
            own = [
                tensor.numel() * tensor.element_size()
                for module in modules
                for tensor in (*module._parameters.values(), *module._buffers.values())
                if tensor is not None
            ]
        if own != self._own_weights:
            self._own_weights, self._weights, self._latest = own, {}, (None, ())
            self._jobs.clear()

    def _sized(self, job: Job, note: Any) -> Job:
        if known := self._jobs.get(key := (job, note)):
            return known
        if job not in (weights := self._weights):
            weights[job] = _bytes_of_weights(self.modules[job]())
        inputs, outputs = _decode(note) if isinstance(note, bytes) else note[:2]
        if inputs is None or outputs is None or (size := weights[job]) is None:
            return self._jobs.put(key, job)
        size += sum(dtype.itemsize * math.prod(shape) for dtype, shape in inputs + outputs)
        return self._jobs.put(key, with_shapes(job, size, _text(inputs), _text(outputs)))


def _decode(note: bytes) -> tuple[Tensors, Tensors]:
    """Each tensor is its type's address, its rank and its lengths. A 0 ends each side."""
    words = iter(memoryview(note).cast("q"))
    inputs, outputs = (
        tuple((_TYPES[kind], tuple(islice(words, next(words)))) for kind in iter(words.__next__, 0))
        for _ in range(2)
    )
    return inputs, outputs


def _bytes_of_weights(module: Any) -> int | None:
    """Return None where quantising has packed them, or hidden them in a subclass of Tensor."""
    if module is None or any("_packed_params" in vars(each) for each in module.modules()):
        return None
    tensors = list(chain(module.parameters(), module.buffers()))
    if any(type(each) not in (torch.Tensor, torch.nn.Parameter) for each in tensors):
        return None
    with plain_tensors():
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _text(tensors: Tensors) -> str:
    texts = (
        f"{str(dtype).removeprefix('torch.')}[{','.join(map(str, shape))}]"
        for dtype, shape in tensors
    )
    return ", ".join(texts)
