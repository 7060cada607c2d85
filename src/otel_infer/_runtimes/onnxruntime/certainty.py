"""Tells which nodes have the same shapes in every run with the same signature and the same nodes.

Those are all the nodes before the first whose shapes may depend on the inputs' values. A profile
has no edges, so a tensor counts as derived from the values if any that is has its shape and kind.
That can only err toward doubt.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Final

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job
from otel_infer._model.records import NO_PARENT, Entry
from otel_infer._runtimes.onnxruntime.profile import holds_subgraph

Tensor = tuple[bool, str]  # whether it is of int64, as shapes are; and its dimensions: "1,16"

_TENSOR: Final = re.compile(r"(\w+)\[([^\]]*)\]")
# The values of any input decide the output's shape.
_SHAPED_BY_ALL: Final = re.compile(
    r"NonZero|Unique|Compress|NonMaxSuppression|Range|ConstantOfShape|String(Split|Normalizer)"
    r"|Tokenizer|ImageDecoder|\w+Window|MelWeightMatrix|DynamicTimeWarping"
    r"|(Remove|Restore)Padding"
)
# Those of any but the first do.
_SHAPED_BY_LATER: Final = re.compile(
    r"Reshape|Expand(Dims)?|(Dynamic)?Slice|Tile|Pad|Resize|Upsample|TopK|OneHot|Split|Squeeze"
    r"|Unsqueeze|Reduce\w+|Col2Im|CenterCropPad|AffineGrid|MaxUnpool|DFT|STFT|CropAndResize"
    r"|ConvTransposeWithDynamicPads|(GroupQuery|Sparse|Paged)Attention"
)
# Tensors pass through these unseen. An underscore marks a subgraph that a provider compiled.
_OPAQUE: Final = re.compile(r"^Sequence|Sequence$|Optional|^Scan$|Search$|^Sampling$|_")
_RANDOM: Final = re.compile(r"Random\w+|Multinomial|Bernoulli")


def _tensors(job: Job, key: str) -> list[Tensor]:
    return [(kind == "int64", dims) for kind, dims in _TENSOR.findall(job.attributes.get(key, ""))]


def certain_nodes(
    jobs: Sequence[Job], entries: Sequence[Entry], varying: Iterable[Tensor]
) -> set[int]:
    """Their indexes. `varying` are the inputs whose values may differ from run to run."""
    derived, certain = set(varying), set[int]()
    opaque: list[bool] = []  # whether each node is, or lies within one that is
    for job, (_, _, parent, _) in zip(jobs, entries, strict=True):
        opaque.append(
            bool(_OPAQUE.search(job.operation_type)) or (parent != NO_PARENT and opaque[parent])
        )
    parents = {entry[2] for entry in entries}
    for index in sorted(range(len(jobs)), key=lambda index: (entries[index][1], -index)):
        job = jobs[index]
        kind, inputs = job.operation_type, _tensors(job, names.INPUT_SHAPES)
        deciding = inputs[1:] if _SHAPED_BY_LATER.fullmatch(kind) else []
        deciding = inputs if _SHAPED_BY_ALL.fullmatch(kind) else deciding
        # Which branch was taken, or how many turns, shows only in the nodes of a body.
        is_hidden = opaque[index] or (holds_subgraph(job) and index not in parents)
        if (derived and is_hidden) or not derived.isdisjoint(deciding):
            break
        certain.add(index)
        # A body reads tensors that its node does not list.
        reads_values = bool(derived) if holds_subgraph(job) else not derived.isdisjoint(inputs)
        if (reads_values and kind not in ("Shape", "Size")) or _RANDOM.fullmatch(kind):
            derived.update(_tensors(job, names.OUTPUT_SHAPES))
    return certain
