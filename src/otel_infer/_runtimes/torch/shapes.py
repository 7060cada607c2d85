"""Reads the shapes of a call's tensors, and works out the sizes of modules' jobs from them."""

import inspect
import math
import weakref
from collections import UserDict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice, repeat
from typing import Any, Final

import torch

from otel_infer._model.flops import count, format_tensors
from otel_infer._model.jobs import Job, SizedJob, Sizing
from otel_infer._model.shapes import NamedShapes
from otel_infer._runtimes.torch.compat import disable_torch_function
from otel_infer._runtimes.torch.flops import layer_formula
from otel_infer._util.caches import ShapeCache
from otel_infer._util.interrupts import reraise_signal_exception
from otel_infer._util.log import warn

_MAX_ITEMS: Final = 256  # of one list or dict
_SEQUENCES: Final = (list, tuple)
_MAX_LEVELS: Final = 4  # of containers within containers
_BYTES_PER_CACHE_ENTRY: Final = 512
_STATIC_LENGTH_TYPES: Final = frozenset([int])

Tensors = tuple[tuple[Any, tuple[int, ...]], ...]  # the type and the shape of each
# A call's inputs, outputs and own weights, as Python or as native/notes.c gives them.
Note = tuple[Tensors | None, ...] | bytes | None
# The job and note of some calls, by their index among all the modules' calls of their run.
Notes = dict[int, tuple[Job, Note]]

_DTYPES: Final = {id(dtype): dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}


def tensors_in(value: Any) -> Tensors | None:
    """Describe the tensors in a value, its lists and its dicts, or return None if that fails."""
    found: list[tuple[Any, tuple[int, ...]]] = []
    try:
        with disable_torch_function():
            _collect(value, _MAX_LEVELS, found)
        hash(tensors := tuple(found))  # This raises for a symbolic length.
    except Exception:
        reraise_signal_exception()
        return None
    return tensors


def _collect(value: Any, levels: int, found: list[tuple[Any, tuple[int, ...]]]) -> None:
    cls = type(value)
    if issubclass(cls, torch.Tensor):
        found.append((value.dtype, tuple(value.shape)))
    elif levels and issubclass(cls, _SEQUENCES):
        base: Any = tuple if issubclass(cls, tuple) else list
        for item in islice(base.__iter__(value), _MAX_ITEMS):
            _collect(item, levels - 1, found)
    elif levels:
        for _, item in islice(items_of(value) or (), _MAX_ITEMS):
            _collect(item, levels - 1, found)


def items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return a dict's items without running a subclass's code, or None if it is no dict."""
    if UserDict in type(value).__mro__:  # as a tokenizer's output is
        value = object.__getattribute__(value, "__dict__").get("data")
    return dict.items(value) if issubclass(type(value), dict) else None


def declared_names(module: Any) -> set[str]:
    """Return the names of the parameters of `forward`, in the module and in those within it."""
    found: set[str] = set()
    first_of_each_class = {type(sub): sub for sub in reversed(list(module.modules()))}
    for sub in first_of_each_class.values():
        with suppress(AttributeError, TypeError, ValueError, RuntimeError):
            if schema := getattr(sub.forward, "schema", None):  # TorchScript
                found.update(argument.name for argument in schema.arguments)
            else:
                found.update(inspect.signature(sub.forward).parameters)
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
            found += [(name, item) for item in value[:_MAX_ITEMS]]
        elif (items := items_of(value)) is not None:
            pairs = islice(items, _MAX_ITEMS)
            found += [
                (key if type(key) is str and key in declared else name, v) for key, v in pairs
            ]
        else:
            found.append((name, value))
    shapes = []
    try:
        # A subclass or a mode must not see a read that the program never made.
        with disable_torch_function():
            for name, value in found:
                if issubclass(type(value), torch.Tensor) and type(value) is not torch.nn.Parameter:
                    shapes.append((name if name in declared else "", shape := tuple(value.shape)))
                    # Reading a symbolic length would fix it in the graph that is being traced.
                    if not _STATIC_LENGTH_TYPES.issuperset(map(type, shape)):
                        return None
    except Exception:
        reraise_signal_exception()
        return None  # as of a nested tensor
    return tuple(shapes)


class JobSizer:
    """Gives the jobs of one model's modules their shapes and sizes, from each run's notes."""

    def __init__(self, root: Any) -> None:
        self.modules: dict[Job, Callable[[], Any]] = {}  # a weak reference to each job's module
        self._all_modules = [weakref.ref(module) for module in root.modules()]
        self._sized_jobs = ShapeCache[tuple[Job, Note], Job]()
        self._counts_layers = True
        self._weight_bytes: dict[Job, int | None] = {}
        self._tensor_bytes: list[int] = []  # of every weight, to show when one is replaced
        # The other arguments and the result of `describe`, by the key of its log.
        self._described = ShapeCache[bytes, tuple[object, Sequence[Job]]]()

    def count_layers(self, counts: bool) -> None:
        """Set whether layers get their flops. They must not while their operators have them."""
        if counts != self._counts_layers:
            self._counts_layers = counts
            self._clear()

    def _clear(self) -> None:
        self._sized_jobs.clear()
        self._described.clear()

    def describe(self, notes: Notes, log: Any, jobs: Sequence[Job]) -> Sequence[Job]:
        """Return the jobs, with sizes for the calls that have notes. It never raises.

        Python's notes are in `notes`, and the C code's in `log`, which is a `NoteLog` or None.
        """
        try:
            key = b"" if log is None else log.key()
            if not (notes or key):
                return jobs
            arguments, result = self._described.get(key, (None, ()))
            if arguments != (notes, jobs):
                result = self._with_sizes(notes | dict(log.notes() if key else ()), jobs)
                weight = 1 + len(notes) + (len(key) + 16 * len(jobs)) // _BYTES_PER_CACHE_ENTRY
                self._described.put(key, ((notes, jobs), result), weight)
        except Exception:
            warn("the sizes of a run's modules could not be worked out", traceback=True)
            return jobs
        return result

    def _with_sizes(self, notes: Notes, jobs: Sequence[Job]) -> Sequence[Job]:
        if not all(map(self._sized_jobs.__contains__, notes.values())):
            self._clear_if_weights_changed()
        result = list(jobs)
        module_calls = (index for index, job in enumerate(jobs) if job in self.modules)
        for call_index, index in enumerate(module_calls):
            if (job_and_note := notes.get(call_index)) and job_and_note[0] is jobs[index]:
                result[index] = self._sized_job(*job_and_note)
        return tuple(result)

    def _clear_if_weights_changed(self) -> None:
        modules = [module for ref in self._all_modules if (module := ref()) is not None]
        with disable_torch_function():
            tensor_bytes = [
                tensor.numel() * tensor.element_size()
                for module in modules
                for tensor in (*module._parameters.values(), *module._buffers.values())
                if tensor is not None
            ]
        if tensor_bytes != self._tensor_bytes:
            self._tensor_bytes, self._weight_bytes = tensor_bytes, {}
            self._clear()

    def _sized_job(self, job: Job, note: Any) -> Job:
        if cached := self._sized_jobs.get(key := (job, note)):
            return cached
        if job not in (weight_bytes := self._weight_bytes):
            weight_bytes[job] = _bytes_of_weights(self.modules[job]())
        inputs, outputs = _decode(note) if isinstance(note, bytes) else note[:2]
        if inputs is None or outputs is None:
            return self._sized_jobs.put(key, job)
        formula = layer_formula(self.modules[job]()) if self._counts_layers else None
        flops = formula and count(formula, [t[1] for t in inputs], [t[1] for t in outputs])
        return self._sized_jobs.put(key, sized_job(job, inputs, outputs, weight_bytes[job], flops))


def sized_job(
    job: Job, inputs: Tensors, outputs: Tensors, weight_bytes: int | None, flops: int | None
) -> Job:
    """Return a job with these tensors. If its weights are hidden, it has no size."""
    if weight_bytes is None:
        return job if flops is None else SizedJob(job, Sizing(None, flops))
    return SizedJob(job, _sizing(inputs, outputs, weight_bytes, flops))


@lru_cache(maxsize=256)  # A model's layers repeat them.
def _sizing(inputs: Tensors, outputs: Tensors, weight_bytes: int, flops: int | None) -> Sizing:
    size = weight_bytes + sum(type.itemsize * math.prod(shape) for type, shape in inputs + outputs)
    return Sizing(size, flops, _format(inputs), _format(outputs))


@lru_cache(maxsize=256)
def _decode(note: bytes) -> tuple[Tensors, Tensors]:
    """Unpack the inputs and outputs of a note that C made. A 0 ends each, and the weight before.

    Each tensor is the address of its dtype, its rank, and then its lengths.
    """
    words = iter(memoryview(note).cast("q"))
    sides: list[list[Any]] = [[], [], []]
    for side in sides:
        while address := next(words):
            side.append((_DTYPES[address], tuple(islice(words, next(words)))))
    return tuple(sides[1]), tuple(sides[2])


def _bytes_of_weights(module: Any) -> int | None:
    """Return the size of a module's weights, or None if quantising has packed or hidden them."""
    if module is None or any("_packed_params" in vars(sub) for sub in module.modules()):
        return None
    tensors = [*module.parameters(), *module.buffers()]
    if any(type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in tensors):
        return None
    with disable_torch_function():
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _format(tensors: Tensors) -> str:
    return format_tensors((str(dtype).removeprefix("torch."), shape) for dtype, shape in tensors)
