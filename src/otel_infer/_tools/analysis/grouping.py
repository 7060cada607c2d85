"""One side of a comparison: its times by name, by operator type and by kind of work."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from operator import add
from typing import Final

from otel_infer._tools.analysis.device import ON_DEVICE, JobKey, labels
from otel_infer._tools.analysis.runs import UNACCOUNTED
from otel_infer._tools.analysis.samples import ModelSamples
from otel_infer._tools.importers.totals import LayerTotals

MIXED: Final = "several kinds in one job"
OTHER: Final = "other"
_MOVEMENT: Final = "data movement"
# Words of a type, in lower case. The first kind that has one wins.
_WORDS: Final = {
    "attention": "attention|attn|sdpa|mha",
    "convolution": "conv|convolution|deconv|deconvolution",
    "matrix multiplication": "mat mul|matmul|gemm|gemv|mm|bmm|addmm|baddbmm|linear|dense|einsum"
    "|fully connected|dot",
    "recurrence": "lstm|gru|rnn",
    "normalisation": "norm|normalization|normalize|layernorm|batchnorm|mvn|lrn|rms",
    "quantisation and casts": "quantize|dequantize|requantize|quant|dequant|qparams|cast|convert",
    "activation": "relu|re lu|prelu|gelu|silu|si lu|elu|selu|swish|hswish|hardswish|mish|sigmoid"
    "|hardsigmoid|logistic|tanh|hardtanh|softmax|softplus|erf|clip|clamp|activation",
    "pooling and reduction": "pool|pooling|reduce|mean|sum|arg max|argmax|top k|topk",
    "resizing": "resize|upsample|interpolate",
    _MOVEMENT: "reshape|transpose|permute|reorder|concat|concatenation|cat|split|slice|gather"
    "|scatter|embedding|squeeze|unsqueeze|flatten|expand|broadcast|tile|pad|shape|view|copy"
    "|memcpy|memset|clone|contiguous|select|pack|unpack|strided|identity",
    "arithmetic": "add|sub|subtract|mul|multiply|div|divide|pow|power|sqrt|rsqrt|exp|log|neg|abs"
    "|min|max|minimum|maximum|where|equal|less|greater|eltwise|sin|cos",
}
_KINDS: Final = {kind: re.compile(rf"\b({words})\b") for kind, words in _WORDS.items()}
_HEAVY: Final = tuple(_WORDS)[:4]
_WORD: Final = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# In these, "linear" is the way of quantising, and no layer.
_LINEARLY: Final = re.compile(r"QLinear(?=[A-Z])|(?<=uantize)Linear|(?<=upsample_)linear")
Series = dict[str, list[float]]
BESIDE_THE_DEVICE: Final = "(on the host)"
_DIMENSIONS: Final = re.compile(r"\[[\d,]*\]")
_ANOTHER_MIX: Final = 0.2  # of the runs
_SHAPES_NAMED: Final = 3


@lru_cache(maxsize=4096)
def _kind_of_one(operation: str) -> str:
    spelt = _LINEARLY.sub("", operation).replace("qlinear", "linear").replace("qconv", "conv")
    words = " ".join(_WORD.findall(spelt)).lower()
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(words)), OTHER)


def kind_of_type(operation_type: str) -> str:
    """A fused job counts as its one heavy operation, or else as the first that computes."""
    kinds = list(dict.fromkeys(map(_kind_of_one, operation_type.split("+"))))
    heavy = [kind for kind in kinds if kind in _HEAVY]
    if len(heavy) > 1:
        return MIXED
    return (heavy or [kind for kind in kinds if kind not in (OTHER, _MOVEMENT)] or kinds)[0]


def kind_of_layer(name: str) -> str:
    """A guess for TensorRT, which names a layer after the ONNX nodes in it, and gives no type."""
    if name.startswith("Reformatting ") or name.endswith(" copy"):
        return _MOVEMENT
    if "ForeignNode[" in name:
        return MIXED
    # An exported node's path ends with its type.
    return kind_of_type("+".join(node.rpartition("/")[2] for node in re.split(r"[+,|]", name)))


@dataclass(slots=True)
class Side:
    """A series has a self time for each run with jobs. Totals have only their one mean."""

    tool: str = ""  # that wrote it, if it has only totals
    runs: int = 0
    failures: int = 0
    durations: list[float] = field(default_factory=list)
    in_jobs: list[float] = field(default_factory=list)
    jobs: Series = field(default_factory=dict)
    types: Series = field(default_factory=dict)
    kinds: Series = field(default_factory=dict)
    shapes: Counter[str] = field(default_factory=Counter)
    job_shapes: dict[JobKey, set[str]] = field(default_factory=dict)
    rules: list[str] = field(default_factory=list)


def side_of_totals(totals: LayerTotals) -> Side:
    side = Side(totals.tool, in_jobs=[sum(layer.mean_ns for layer in totals.layers)])
    for layer in totals.layers:
        kind = kind_of_type(of) if (of := layer.operation_type) else kind_of_layer(layer.name)
        for series, group in ((side.jobs, layer.name), (side.types, of), (side.kinds, kind)):
            if group:
                series.setdefault(group, [0])[0] += layer.mean_ns
    return side


def side_of_runs(model: ModelSamples) -> Side:
    """Jobs go by name alone, so that one that moved to another backend is still the same job."""
    log, keys = model.log, model.keys
    side = Side(
        runs=len(model.durations),
        failures=model.failures.total(),
        durations=list(model.durations),
        in_jobs=[model.durations[run] - ns for run, ns in model.unaccounted.items()],
        shapes=Counter(k.input_shapes for run, k in enumerate(log.kinds) if run not in log.errors),
        job_shapes=model.job_shapes,
        rules=sorted({rule for rule in log.rules if rule}),
    )
    names, places = labels(keys), {run: place for place, run in enumerate(model.unaccounted)}
    kinds = {of: kind_of_type(of) for of in {key.operation_type for key in keys}}
    for (numbers, _), rows in model.layouts.items():
        launchers = rows.launches.launchers if rows.launches else {}
        sums: tuple[Series, ...] = {}, {}, {}
        for position, number in enumerate(numbers):
            of = keys[number].operation_type
            # Every kernel has much the same type, so its launcher's says more.
            if position in launchers:
                of = launchers[position].operation_type or of
                groups = names[number], of + ON_DEVICE, kinds[of]
            else:
                groups = names[number], of, BESIDE_THE_DEVICE if model.device else kinds[of]
            times = rows.self_times[position :: len(numbers)]
            for of_layout, group in zip(sums, groups, strict=True):
                so_far = of_layout.get(group)
                of_layout[group] = list(times if so_far is None else map(add, so_far, times))
        for series, of_layout in zip((side.jobs, side.types, side.kinds), sums, strict=True):
            for group, summed in of_layout.items():
                in_each_run = series.get(group) or series.setdefault(group, [0] * len(places))
                for run, time in zip(rows.runs, summed, strict=True):
                    in_each_run[places[run]] = time
    for series in (side.jobs, side.types, side.kinds):
        if series:
            series[UNACCOUNTED] = list(model.unaccounted.values())
    return side


def _mix(shapes: Counter[str]) -> dict[tuple[str, ...], float]:
    """Runtimes and exporters name and order the same inputs in their own ways."""
    known = Counter[tuple[str, ...]]()
    for text, runs in shapes.items():
        if text:
            known[tuple(sorted(_DIMENSIONS.findall(text))) or (text,)] += runs
    total = known.total()
    return {dimensions: runs / total for dimensions, runs in known.items()}


def _described(shapes: Counter[str]) -> str:
    if len(shapes) == 1:
        return next(iter(shapes))
    total = shapes.total()
    named = [f"{s or 'unknown'} ({n / total:.0%})" for s, n in shapes.most_common(_SHAPES_NAMED)]
    return " or ".join(named + [f"{len(shapes) - len(named)} more"] * (len(shapes) > len(named)))


def unlike_inputs(old: Side, new: Side) -> Iterator[str]:
    before, after = _mix(old.shapes), _mix(new.shapes)
    if before and after:
        moved = sum(max(0, share - after.get(shape, 0)) for shape, share in before.items())
        if before.keys() != after.keys() or moved > _ANOTHER_MIX:
            yield (
                f"the input shapes differ, so the times may too: {_described(old.shapes)} before, "
                f"and {_described(new.shapes)} after"
            )
        return
    # Other tools' profiles give only the shapes of their jobs' inputs.
    for key in filter(new.job_shapes.__contains__, old.job_shapes):
        firsts = [
            " or ".join(
                sorted({m[0] for s in side.job_shapes[key] if (m := _DIMENSIONS.search(s))})
            )
            for side in (old, new)
        ]
        if all(firsts) and firsts[0] != firsts[1]:
            yield (
                f"the input shapes differ, so the times may too: {key.name[:80]} takes "
                f"{firsts[0][:80]} before, and {firsts[1][:80]} after"
            )
            return
    if before or after:
        yield f"the input shapes are unknown {'after' if before else 'before'}, so they may differ"
