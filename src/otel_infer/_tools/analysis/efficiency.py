"""Compares the arithmetic of a profile's jobs with the machine's peaks, by the roofline model."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Final, NamedTuple

from otel_infer._model import attributes as names
from otel_infer._model.flops import PRECISIONS, Tensor, format_tensors, parse_tensors, precision_of
from otel_infer._model.job_cache import JobCache
from otel_infer._model.jobs import Job
from otel_infer._model.records import Record

# The peaks are measured briefly, so a job can pass one by this much and merely be at the limit.
_TOLERANCE: Final = 1.25
_MIN_HEAVY_FLOPS: Final = 200_000  # Less takes a core about as long as calling the kernel does.
_HOST_BACKENDS: Final = ("cpu", "xnnpack", "ruy", "dnnl")


class Peaks(NamedTuple):
    """What this machine did on some number of threads."""

    threads: int
    arithmetic: Mapping[str, float]  # FLOP/s, by precision
    bandwidths: Mapping[int, float]  # bytes a second, by the bytes that were read again and again
    is_disturbed: bool = False  # whether those threads waited for cores

    def bandwidth(self, footprint: float) -> float:
        """Return the most bytes a second at which data of this size can be read."""
        floor = max((size for size in self.bandwidths if size <= footprint), default=0)
        return max(rate for size, rate in self.bandwidths.items() if size >= floor)


# Takes a runtime, its threads if they are known, and the precisions that are needed.
MeasurePeaks = Callable[[str, int | None, Collection[str]], Peaks | None]


class Kernel(NamedTuple):
    """What the jobs that do the same arithmetic on the same shapes have in common."""

    operation_type: str
    shapes: str
    flops: int
    size: int | None  # in bytes, with packed weights
    precision: str | None  # None if it is unknown, or if the job ran on another device


class Roof(NamedTuple):
    name: str  # "memory", "cache" or "inner cache"
    bandwidth: float


@dataclass(frozen=True, slots=True)
class KernelEfficiency:
    kernel: Kernel
    names: Sequence[str]  # of its jobs
    calls: float  # in a run
    time_ns: float  # in a run: the median of a call, times `calls`
    limit: str | None = None  # "arithmetic", or the name of a roof
    share: float | None = None  # of that limit

    @property
    def rate(self) -> float:
        """Its FLOP/s."""
        return self.kernel.flops * self.calls * 1e9 / self.time_ns


@dataclass(frozen=True, slots=True)
class ModelEfficiency:
    name: str
    run_ns: float  # the median
    kernels: Sequence[KernelEfficiency]  # the longest first
    peaks: Peaks | None
    roofs: Sequence[Roof]  # the one for all the model's data, and then any faster one that is used

    @property
    def flops(self) -> float:
        """Its known arithmetic in a run."""
        return sum(each.kernel.flops * each.calls for each in self.kernels)


@dataclass(slots=True)
class _Timings:
    jobs: dict[str, None] = field(default_factory=dict)  # their names, in order
    calls: int = 0
    call_ns: list[float] = field(default_factory=list)  # the mean in each run


@dataclass(slots=True)
class _ModelRuns:
    runtime: str
    threads: int | None
    run_ns: list[int] = field(default_factory=list)
    kernels: defaultdict[Kernel, _Timings] = field(default_factory=lambda: defaultdict(_Timings))


class Efficiency:
    """Collects the times of the jobs whose arithmetic is known. Give `add` each run's record."""

    def __init__(self) -> None:
        self._models: dict[str, _ModelRuns] = {}
        self._kernels = JobCache(_kernel_of)

    def add(self, record: Record) -> None:
        if record.is_load or not record.jobs or not record.run.measured:
            return
        if (model := self._models.get(record.model)) is None:
            get = record.run.attributes.get
            model = _ModelRuns(get(names.RUNTIME_NAME, ""), get(names.RUNTIME_THREADS))
            self._models[record.model] = model
        model.run_ns.append(record.end_ns - record.start_ns)
        durations = defaultdict[Kernel, list[int]](list)
        kernels = zip(self._kernels.of(record.jobs), record.unpacked(), strict=True)
        for index, (kernel, (start, end, _, _)) in enumerate(kernels):
            annotations = record.annotations.get(index)
            if kernel is not None and (annotations is None or annotations.measured):
                durations[kernel].append(end - start)
                model.kernels[kernel].jobs[record.jobs[index].name] = None
        for kernel, times in durations.items():
            model.kernels[kernel].calls += len(times)
            model.kernels[kernel].call_ns.append(statistics.fmean(times))

    def assess(self, measure_peaks: MeasurePeaks) -> list[ModelEfficiency]:
        """Rate each model that has a heavy job. Peaks are measured only if they are needed."""
        return [
            _assess(name, model, measure_peaks)
            for name, model in self._models.items()
            if any(kernel.flops >= _MIN_HEAVY_FLOPS for kernel in model.kernels)
        ]


def _kernel_of(job: Job) -> Kernel | None:
    """Describe a job's work, or return None if its arithmetic or its time is unknown."""
    if not job.flops or job.attributes.get(names.TIME_KIND) == names.LAUNCH_TIME:
        return None
    inputs, packed, outputs = (
        parse_tensors(job.attributes.get(key, ""))
        for key in (names.INPUT_SHAPES, names.PACKED_SHAPES, names.OUTPUT_SHAPES)
    )
    # Biases, scales and zero points would only crowd the table.
    operands = inputs[:1] + [tensor for tensor in inputs[1:] + packed if len(tensor.shape) > 1]
    if "conv" in job.operation_type.lower():
        del operands[2:]  # as would a sum that is fused in
    sides = (format_tensors(("", t.shape) for t in side) for side in (operands, outputs[:1]))
    # Without its hook, ONNX Runtime does not say what weights a kernel has packed.
    lacks_weights = job.backend.endswith("ExecutionProvider") and len(operands) < 2
    is_sized = job.size and not lacks_weights and all(map(_bits, packed))
    packed_bits = sum(prod(tensor.shape) * _bits(tensor) for tensor in packed)
    return Kernel(
        job.operation_type,
        " → ".join(filter(None, sides)),
        job.flops,
        job.size + packed_bits // 8 if is_sized else None,
        _precision(job, inputs[:1] + outputs[:1]),
    )


def _tensor_precision(tensor: Tensor) -> str | None:
    return precision_of(tensor.type or "float32")  # LiteRT and onert give no types.


def _bits(tensor: Tensor) -> int:
    """Return the size of a tensor's elements, or 0 if it is unknown."""
    return PRECISIONS[name][0] if (name := _tensor_precision(tensor)) else 0


def _precision(job: Job, tensors: Sequence[Tensor]) -> str | None:
    """Return the narrowest of these tensors' precisions, which is what a job on the host used."""
    if job.backend.lower().removesuffix("executionprovider") not in _HOST_BACKENDS:
        return None
    used = {"int8"} if job.quantized else set(map(_tensor_precision, tensors))
    return next((name for name in PRECISIONS if name in used), None)


def _assess(name: str, model: _ModelRuns, measure_peaks: MeasurePeaks) -> ModelEfficiency:
    timed = []
    for kernel, timings in model.kernels.items():
        calls = timings.calls / len(model.run_ns)
        time_ns = max(1.0, statistics.median(timings.call_ns)) * calls
        timed.append(KernelEfficiency(kernel, list(timings.jobs), calls, time_ns))
    timed.sort(key=lambda each: -each.time_ns)
    run_ns = statistics.median(model.run_ns)
    precisions = {kernel.precision for kernel in model.kernels if kernel.size and kernel.precision}
    peaks = measure_peaks(model.runtime, model.threads, precisions) if precisions else None
    if peaks is None:
        return ModelEfficiency(name, run_ns, timed, None, ())
    # Weights stay in the cache from one run to the next only if all of them fit in it.
    footprint = sum((each.kernel.size or 0) * each.calls for each in timed)
    roofs = _roofs(peaks, footprint)
    rated = [_rated(each, peaks, roofs) for each in timed]
    used = [roof for roof in roofs[1:] if any(_is_above(each, roofs[0]) for each in timed)]
    return ModelEfficiency(name, run_ns, rated, peaks, [roofs[0], *used])


def _roofs(peaks: Peaks, footprint: float) -> list[Roof]:
    """Return the bandwidth for all of a model's data, and then that of a cache which is faster."""
    memory, whole, fastest = map(peaks.bandwidth, (max(peaks.bandwidths), footprint, 0))
    if whole > memory * _TOLERANCE:
        return [Roof("cache", whole), *([Roof("inner cache", fastest)] * (fastest > whole))]
    return [Roof("memory", whole), *([Roof("cache", fastest)] * (fastest > whole))]


def _is_above(each: KernelEfficiency, roof: Roof) -> bool:
    return (each.kernel.size or 0) * each.rate / each.kernel.flops > roof.bandwidth * _TOLERANCE


def _rated(each: KernelEfficiency, peaks: Peaks, roofs: Sequence[Roof]) -> KernelEfficiency:
    """Add the limit that binds a kernel. One that is far above every limit gets none.

    A kernel that reads faster than a roof allows must have found its data in a nearer cache.
    """
    kernel = each.kernel
    roof = next((roof for roof in roofs if not _is_above(each, roof)), None)
    peak = peaks.arithmetic.get(kernel.precision or "")
    if not (kernel.size and roof and peak) or each.rate > peak * _TOLERANCE:
        return each
    most, limit = min(
        (peak, "arithmetic"), (roof.bandwidth * kernel.flops / kernel.size, roof.name)
    )
    share = min(1.0, each.rate / most)
    return KernelEfficiency(kernel, each.names, each.calls, each.time_ns, limit, share)
