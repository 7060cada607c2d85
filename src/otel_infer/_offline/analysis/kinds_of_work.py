"""Sorts operators by what they do, since runtimes and quantisers give the same work other types."""

import re
from functools import lru_cache
from typing import Final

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
