"""The shapes and sizes of a model's modules, measured in a few runs and reused in the rest."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Final

import torch

from otel_infer._model.jobs import Job, with_shapes
from otel_infer._runtimes.torch.compat import plain_tensors
from otel_infer._runtimes.torch.shapes import Tensors

_MOST_SIGNATURES: Final = 256
_MOST_JOBS: Final = 16384
_ANY: Final = object()

# A call's job, module, inputs and outputs. The last two are None where they are not known.
Measured = list[Any]
# For each job without a size, the sized one of each of its calls. None if their number varies.
_Calls = dict[Job, list[Job] | None]


@dataclass(slots=True)
class _Signature:
    calls: _Calls | None = None
    detailed_runs: int = 0
    latest: tuple[list[Job], Sequence[Job]] = field(default_factory=lambda: ([], ()))


class Sizes:
    """It takes no lock: a race between threads makes a run be measured needlessly."""

    def __init__(self) -> None:
        self.wanted: set[Hashable] = {_ANY}  # the signatures whose next run is to be measured
        self._signatures: dict[Hashable, _Signature] = {}
        self._jobs: dict[tuple[Job, Tensors, Tensors, int], Job] = {}
        self._weights: dict[tuple[Job, Hashable], int | None] = {}

    def should_measure(self, signature: Hashable, detailed: bool) -> bool:
        """Measuring again, ever more rarely, finds the shapes that depend on values."""
        if not detailed:
            return _ANY in self.wanted or signature in self.wanted
        known = self._of(signature)
        known.detailed_runs += 1
        return signature is None or signature in self.wanted or known.detailed_runs.bit_count() == 1

    def describe(self, signature: Hashable | None, jobs: Sequence[Job]) -> Sequence[Job]:
        """Return a run's jobs, with sizes in so far as it made the calls that were measured."""
        if not jobs or signature is None:
            return jobs
        known = self._of(signature)
        if known.calls is None:
            self.wanted.add(signature)
            return jobs
        plain, sized = known.latest
        if plain != jobs:
            known.latest = _, sized = list(jobs), _with_sizes(jobs, known.calls)
        return sized

    def learn(
        self, signature: Hashable, precision: Hashable, measured: list[Measured]
    ) -> Callable[[Sequence[Job]], Sequence[Job]]:
        """Take in a measured run, and return what gives that very run's jobs their sizes."""
        own: dict[Job, list[Job]] = {}
        for call in measured:
            own.setdefault(call[0], []).append(self._sized(precision, *call))
        known = self._of(signature)
        self.wanted -= {signature, _ANY}
        if all(call[3] is not None for call in measured):  # A failure tells nothing of other runs.
            before = known.calls or {}
            calls = {job: _agreed(job, sized, before.get(job, sized)) for job, sized in own.items()}
            known.calls, known.latest = before | calls, ([], ())
        return lambda jobs: _with_sizes(jobs, dict(own))

    def _of(self, signature: Hashable) -> _Signature:
        if signature not in self._signatures and len(self._signatures) >= _MOST_SIGNATURES:
            self._signatures, self.wanted = {}, set()
        return self._signatures.setdefault(signature, _Signature())

    def _sized(
        self,
        precision: Hashable,
        job: Job,
        module: Any,
        inputs: Tensors | None,
        outputs: Tensors | None,
    ) -> Job:
        if inputs is None or outputs is None:
            return job
        if (job, precision) not in self._weights:
            self._weights[job, precision] = _bytes_of_weights(module)
        if (weights := self._weights[job, precision]) is None:
            return job
        if (sized := self._jobs.get(key := (job, inputs, outputs, weights))) is None:
            if len(self._jobs) >= _MOST_JOBS:
                self._jobs, self._signatures, self.wanted = {}, {}, set()
            size = sum(dtype.itemsize * math.prod(shape) for dtype, shape in inputs + outputs)
            sized = with_shapes(job, weights + size, _text(inputs), _text(outputs))
            self._jobs[key] = sized
        return sized


def _agreed(plain: Job, now: list[Job], before: list[Job] | None) -> list[Job] | None:
    if before is None or len(before) != len(now):
        return None
    return [one if one is other else plain for one, other in zip(now, before, strict=True)]


def _with_sizes(jobs: Sequence[Job], calls: _Calls) -> list[Job]:
    counts = Counter(jobs)
    sized = {job: iter(own) for job, own in calls.items() if own and len(own) == counts[job]}
    return [next(sized[job]) if job in sized else job for job in jobs]


def _bytes_of_weights(module: Any) -> int | None:
    """None where quantising has packed them, or hidden them in a subclass of Tensor."""
    tensors = list(chain(module.parameters(), module.buffers()))
    is_packed = any("_packed_params" in vars(each) for each in module.modules())
    if is_packed or any(type(each) not in (torch.Tensor, torch.nn.Parameter) for each in tensors):
        return None
    with plain_tensors():
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _text(tensors: Tensors) -> str:
    texts = (
        f"{str(dtype).removeprefix('torch.')}[{','.join(map(str, shape))}]"
        for dtype, shape in tensors
    )
    return ", ".join(texts)
