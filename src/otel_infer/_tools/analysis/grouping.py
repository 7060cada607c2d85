"""Groups one side of a comparison by job name, by operator type and by kind of work."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import add
from typing import Final

from otel_infer._tools.analysis.device import ON_DEVICE, JobKey, labels
from otel_infer._tools.analysis.generations import generation_times
from otel_infer._tools.analysis.run_log import UNACCOUNTED
from otel_infer._tools.analysis.samples import ModelSamples
from otel_infer._tools.analysis.span_log import LoggedSpan
from otel_infer._tools.importers.totals import LayerTotals

_MIXED: Final = "several kinds in one job"
_OTHER: Final = "other"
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
_LINEAR_METHOD: Final = re.compile(r"QLinear(?=[A-Z])|(?<=uantize)Linear|(?<=upsample_)linear")
# Not a generation's whole time, which depends on how much the model chose to write.
_MEASURES: Final = {"later token": "(each later token)", "first token": "(time to first token)"}
Series = dict[str, list[float]]
_ON_HOST: Final = "(on the host)"
_DIMENSIONS: Final = re.compile(r"\[[\d,]*\]")
_MAX_SHAPE_SHIFT: Final = 0.2  # of the runs
_MAX_NAMED: Final = 3


@lru_cache(maxsize=4096)
def _kind_of_operation(operation: str) -> str:
    text = _LINEAR_METHOD.sub("", operation).replace("qlinear", "linear").replace("qconv", "conv")
    words = " ".join(_WORD.findall(text)).lower()
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(words)), _OTHER)


def kind_of_type(operation_type: str) -> str:
    """Classify a type. A fused job counts as its one heavy part, or as the first to compute."""
    kinds = list(dict.fromkeys(map(_kind_of_operation, operation_type.split("+"))))
    heavy = [kind for kind in kinds if kind in _HEAVY]
    if len(heavy) > 1:
        return _MIXED
    return (heavy or [kind for kind in kinds if kind not in (_OTHER, _MOVEMENT)] or kinds)[0]


def kind_of_layer(name: str) -> str:
    """Classify a TensorRT layer. It has no type, but is named after the ONNX nodes in it."""
    if name.startswith("Reformatting ") or name.endswith(" copy"):
        return _MOVEMENT
    if "ForeignNode[" in name:
        return _MIXED
    # An exported node's path ends with its type.
    return kind_of_type("+".join(node.rpartition("/")[2] for node in re.split(r"[+,|]", name)))


@dataclass(slots=True)
class ComparisonSide:
    """The times before or after. A series has a self time for each run, or totals' one mean."""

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
    setup: dict[str, str] = field(default_factory=dict)
    has_only_slow_runs: bool = False
    has_only_slow_jobs: bool = False
    generations: Series = field(default_factory=dict)
    generation_count: int = 0
    failed_generations: int = 0
    prompts: list[int] = field(default_factory=list)  # the generations' input tokens


def side_of_totals(totals: LayerTotals) -> ComparisonSide:
    side = ComparisonSide(totals.tool, in_jobs=[sum(layer.mean_ns for layer in totals.layers)])
    for layer in totals.layers:
        op_type = layer.operation_type
        kind = kind_of_type(op_type) if op_type else kind_of_layer(layer.name)
        for series, group in ((side.jobs, layer.name), (side.types, op_type), (side.kinds, kind)):
            if group:
                series.setdefault(group, [0])[0] += layer.mean_ns
    return side


def side_of_runs(model: ModelSamples) -> ComparisonSide:
    """Group jobs by name alone, so that one that moved to another backend is still the same.

    What was exported only for being slow is left out, unless there is nothing else.
    """
    log, keys, kept = model.log, model.keys, model.kept_runs
    succeeded = [run for run in range(len(log)) if run not in log.errors]
    fair = [run for run in range(len(succeeded)) if run not in kept]
    runs = fair or range(len(succeeded))
    left_out = model.kept_jobs if fair else set()
    unaccounted = {run: ns for run, ns in model.unaccounted.items() if run not in left_out}
    side = ComparisonSide(
        runs=len(runs),
        failures=model.failures.total(),
        durations=[model.durations[run] for run in runs],
        has_only_slow_runs=bool(kept) and not fair,
        has_only_slow_jobs=bool(model.unaccounted) and not unaccounted,
        in_jobs=[model.durations[run] - ns for run, ns in unaccounted.items()],
        shapes=Counter(log.peer_groups[succeeded[run]].input_shapes for run in runs),
        job_shapes=model.job_shapes,
        rules=sorted({rule for rule in log.rules if rule}),
        setup=model.setup.facts(),
    )
    names, indexes = labels(keys), {run: index for index, run in enumerate(unaccounted)}
    kinds = {op_type: kind_of_type(op_type) for op_type in {key.operation_type for key in keys}}
    for (numbers, _), rows in model.layouts.items():
        if left_out.issuperset(rows.runs):
            continue
        launchers = rows.launches.launchers if rows.launches else {}
        sums: tuple[Series, ...] = {}, {}, {}
        for position, number in enumerate(numbers):
            op_type = keys[number].operation_type
            # Every kernel has much the same type, so its launcher's says more.
            if position in launchers:
                op_type = launchers[position].operation_type or op_type
                groups = names[number], op_type + ON_DEVICE, kinds[op_type]
            else:
                groups = names[number], op_type, _ON_HOST if model.device else kinds[op_type]
            times = rows.self_times[position :: len(numbers)]
            for layout_sums, group in zip(sums, groups, strict=True):
                so_far = layout_sums.get(group)
                layout_sums[group] = list(times if so_far is None else map(add, so_far, times))
        for series, layout_sums in zip((side.jobs, side.types, side.kinds), sums, strict=True):
            for group, summed in layout_sums.items():
                in_each_run = series.get(group) or series.setdefault(group, [0] * len(indexes))
                for run, time in zip(rows.runs, summed, strict=True):
                    if run in indexes:
                        in_each_run[indexes[run]] = time
    for series in (side.jobs, side.types, side.kinds):
        if series:
            series[UNACCOUNTED] = list(unaccounted.values())
    return side


def add_generations(side: ComparisonSide, calls: Sequence[LoggedSpan]) -> None:
    times = generation_times(calls)
    side.generations = {
        label: list(times[measure]) for measure, label in _MEASURES.items() if measure in times
    }
    failed = [bool(call.error) for call in calls if call.kind == "generate"]
    side.generation_count, side.failed_generations = len(failed), sum(failed)
    side.prompts = [call.input_tokens for call in calls if call.input_tokens]


def _shape_shares(shapes: Counter[str]) -> dict[tuple[str, ...], float]:
    """Return the runs' shares by dimensions alone, since tools differ in how they name inputs."""
    known = Counter[tuple[str, ...]]()
    for text, runs in shapes.items():
        if text:
            known[tuple(sorted(_DIMENSIONS.findall(text))) or (text,)] += runs
    total = known.total()
    return {dimensions: runs / total for dimensions, runs in known.items()}


def _describe(shapes: Counter[str]) -> str:
    if len(shapes) == 1:
        return next(iter(shapes))
    total = shapes.total()
    named = [f"{s or 'unknown'} ({n / total:.0%})" for s, n in shapes.most_common(_MAX_NAMED)]
    if len(shapes) > len(named):
        named.append(f"{len(shapes) - len(named)} more")
    return " or ".join(named)


def _first_dimensions(shapes: set[str]) -> str:
    return " or ".join(sorted({match[0] for s in shapes if (match := _DIMENSIONS.search(s))}))


def input_shape_warnings(old: ComparisonSide, new: ComparisonSide) -> Iterator[str]:
    before, after = _shape_shares(old.shapes), _shape_shares(new.shapes)
    if before and after:
        moved = sum(max(0, share - after.get(shape, 0)) for shape, share in before.items())
        if before.keys() != after.keys() or moved > _MAX_SHAPE_SHIFT:
            yield (
                f"the input shapes differ, so the times may too: {_describe(old.shapes)} before, "
                f"and {_describe(new.shapes)} after"
            )
        return
    # Other tools' profiles give only the shapes of their jobs' inputs.
    for key in filter(new.job_shapes.__contains__, old.job_shapes):
        firsts = [_first_dimensions(side.job_shapes[key]) for side in (old, new)]
        if all(firsts) and firsts[0] != firsts[1]:
            yield (
                f"the input shapes differ, so the times may too: {key.name[:80]} takes "
                f"{firsts[0][:80]} before, and {firsts[1][:80]} after"
            )
            return
    if before or after:
        yield f"the input shapes are unknown {'after' if before else 'before'}, so they may differ"
