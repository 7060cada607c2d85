"""Gives modules' jobs the shapes and sizes that were read in their own run."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import chain, islice
from typing import Any, Final

import torch

from otel_infer._model.jobs import Job, with_shapes
from otel_infer._runtimes.torch.compat import plain_tensors
from otel_infer._runtimes.torch.shapes import Tensors
from otel_infer._util.caches import ShapeCache

# A call's inputs and outputs, as Python or as native/usual_call.c gives them. None if not known.
Note = tuple[Tensors | None, Tensors | None] | bytes | None
# Each call's job and then its note, in the order in which the calls began.
Notes = list[Any]

_TYPES: Final = {id(one): one for one in vars(torch).values() if type(one) is torch.dtype}


class Sizes:
    """Those of one model. `modules` has a weak reference to the module of each plain job."""

    def __init__(self) -> None:
        self.modules: dict[Job, Callable[[], Any]] = {}
        self._jobs = ShapeCache[tuple[Job, Note, Hashable], Job]()
        self._weights: dict[tuple[Job, Hashable], int | None] = {}
        self._latest: tuple[Any, Sequence[Job]] = None, ()

    def describe(self, notes: Notes, precision: Hashable, jobs: Sequence[Job]) -> Sequence[Job]:
        """Return the jobs with their sizes. `precision` changes when the weights' types do."""
        given, sized = self._latest
        if given == (notes, precision, jobs):
            return sized
        calls: dict[Job, list[Job]] = {}
        for job, note in zip(notes[::2], notes[1::2], strict=True):
            calls.setdefault(job, []).append(self._sized(job, note, precision) if note else job)
        counts = Counter(jobs)  # With another count, notes cannot be matched to calls.
        own = {job: iter(found) for job, found in calls.items() if len(found) == counts[job]}
        sized = tuple(next(own[job]) if job in own else job for job in jobs)
        self._latest = (notes, precision, jobs), sized
        return sized

    def _sized(self, job: Job, note: Any, precision: Hashable) -> Job:
        if known := self._jobs.get(key := (job, note, precision)):
            return known
        if (job, precision) not in self._weights:
            self._weights[job, precision] = _bytes_of_weights(self.modules[job]())
        inputs, outputs = _decode(note) if isinstance(note, bytes) else note
        if inputs is None or outputs is None or (size := self._weights[job, precision]) is None:
            return job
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
