"""Reads a module's version and its calls' symptoms, with no operator for the program to see."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, Final

import torch

from otel_infer._model.symptoms import MASK_NAME, TRAINING_MODE, Symptoms
from otel_infer._runtimes import versions
from otel_infer._runtimes.torch.compat import disable_torch_function
from otel_infer._runtimes.torch.shapes import items_of
from otel_infer._util.interrupts import reraise_signal_exception
from otel_infer._util.log import warn

_PLAIN_TENSORS: Final = (torch.Tensor, torch.nn.Parameter)
_MASK_TYPES: Final = (torch.int64, torch.int32, torch.bool, torch.uint8)
_MAX_OUTPUTS: Final = 8
# Training changes every value of a weight, so a few of them tell one checkpoint from another.
_SAMPLES: Final = 8
_SAMPLE_BYTES: Final = 64


def storage_of(tensor: Any) -> Any:
    """Return a tensor's storage, if its values lie in one block of the host's memory, or None."""
    is_plain = type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided
    if not (is_plain and tensor.is_cpu and not tensor.is_nested and tensor.is_contiguous()):
        return None
    storage = tensor.untyped_storage()  # A sharding library may have emptied it.
    is_whole = storage.nbytes() >= tensor.storage_offset() * tensor.element_size() + tensor.nbytes
    return storage if is_whole and storage.data_ptr() else None


def _read(tensor: Any, storage: Any, at: int, size: int) -> bytes:
    start = min(tensor.storage_offset() * tensor.element_size() + at, storage.nbytes())
    return ctypes.string_at(storage.data_ptr() + start, min(size, storage.nbytes() - start))


def _sample(tensor: Any) -> Iterator[bytes]:
    size = 0 if (storage := storage_of(tensor)) is None else tensor.nbytes
    for at in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
        yield _read(tensor, storage, at, min(_SAMPLE_BYTES, size - at))
    is_dense = type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided
    if not size and is_dense and not tensor.is_meta and tensor.numel() and tensor.dim():
        corner = tensor.detach()[(0,) * (tensor.dim() - 1)][:_SAMPLE_BYTES]
        yield repr(corner.tolist()).encode()


def version_of(module: Any) -> str | None:
    """Hash a module's layers and a sample of each weight. Return None if they cannot be read."""

    def parts() -> Iterator[bytes]:
        yield repr([type(sub).__name__ for sub in module.modules()]).encode()
        for name, tensor in chain(module.named_parameters(), module.named_buffers()):
            if not torch.nn.parameter.is_lazy(tensor):
                yield repr((name, tensor.dtype, tuple(tensor.shape))).encode()
                yield from _sample(tensor)

    try:
        # A frozen or quantised model keeps its weights elsewhere, and a copy would void a capture.
        subs = module.modules()
        is_hidden = not any(True for _ in module.parameters()) or any(
            hasattr(s, "_packed_params") for s in subs
        )
        if is_hidden or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return None
        with disable_torch_function():
            return versions.of_parts(parts())
    except Exception:
        reraise_signal_exception()
        return None


def first_mode_dependent(module: Any) -> Callable[[], Any]:
    """Return a weak reference to a submodule that does more work in training mode, if any does."""
    for sub in module.modules():
        is_scripted = isinstance(sub, torch.jit.ScriptModule)
        kind = getattr(sub, "original_name", "") if is_scripted else type(sub).__name__
        if ("Dropout" in kind and getattr(sub, "p", None) != 0) or "BatchNorm" in kind:
            return weakref.ref(sub) if hasattr(sub, "training") else type(None)
    return type(None)


def _has_graph(value: Any, levels: int = 3) -> bool:
    if isinstance(value, torch.Tensor):
        return value.grad_fn is not None
    items = value if type(value) in (list, tuple) else [item for _, item in items_of(value) or ()]
    return levels > 0 and any(_has_graph(item, levels - 1) for item in items[:_MAX_OUTPUTS])


def note_training(symptoms: Symptoms, layer: Any, output: Any) -> None:
    """Note a call that had such a layer in training mode, or that built an autograd graph."""
    try:
        is_training = layer is not None and bool(layer.training)
        with disable_torch_function():
            keeps_graph = _has_graph(output)
    except Exception:
        warn("the output of a module could not be read", traceback=True)
        return
    if is_training or keeps_graph:
        symptoms.note(TRAINING_MODE, (is_training, keeps_graph))


def note_mask(symptoms: Symptoms, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """Count the real tokens in a call's attention mask, if that is on the host."""
    inputs = kwargs
    if MASK_NAME not in inputs:  # A sentence model takes all its inputs in one dict.
        inputs = {k: v for k, v in items_of(args[0] if args else None) or () if type(k) is str}
    mask: Any = inputs.get(MASK_NAME)
    tokens: Any = inputs.get("input_ids")
    if type(mask) is not torch.Tensor:
        return
    with disable_torch_function():
        # A decode's mask covers the tokens that are in the cache, and those cost little.
        is_whole = type(tokens) is not torch.Tensor or tokens.shape == mask.shape
        if is_whole and mask.dtype in _MASK_TYPES and (storage := storage_of(mask)) is not None:
            symptoms.note_mask(mask.shape, lambda: _read(mask, storage, 0, mask.nbytes).count(1))
