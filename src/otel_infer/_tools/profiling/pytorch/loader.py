"""Loads a PyTorch model for `otel-infer profile`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

import torch

from otel_infer._runtimes.torch import compat
from otel_infer._tools.profiling.loading import Loaded, LoadOptions
from otel_infer._tools.profiling.pytorch.exported import Exported
from otel_infer._tools.profiling.pytorch.pretrained import Pretrained
from otel_infer._util.errors import ConfigurationError, ModelError, OtelInferError
from otel_infer._util.text import one_line

_ON_A_GPU: Final = "Each module waits for the GPU, which adds time, and operators are not timed."
_prepared: Final[dict[Path, Exported | Pretrained]] = {}  # by `check`, for `load`


def check(options: LoadOptions) -> None:
    """Downloads and examines the model beforehand, so that neither counts as loading."""
    _device(options.providers)
    with suppress(ModelError):  # `load` raises it again, where it is recorded.
        _prepared[options.path] = _prepare(options)


def load(options: LoadOptions) -> Loaded:
    device = _device(options.providers)
    source = _prepared.pop(options.path, None) or _prepare(options)
    if options.threads:
        torch.set_num_threads(options.threads)
    try:
        module = source.load(device)
    except OtelInferError:
        raise
    except Exception as error:
        raise ModelError(f"cannot load {options.path}: {one_line(error)}") from error
    types = {one.name: getattr(torch, one.type, None) for one in source.inputs}

    def bind(feeds: Mapping[str, Any]) -> Callable[[], object]:
        args, kwargs = source.arguments(
            {
                name: torch.tensor(array, dtype=types[name], device=device)
                for name, array in feeds.items()
            }
        )

        def run() -> object:
            with torch.inference_mode():
                return module(*args, **kwargs)

        return run

    if device.type == "cpu":
        return Loaded(module, source.inputs, bind, source.notes, {"operators": True})
    return Loaded(module, source.inputs, bind, [*source.notes, _ON_A_GPU], {"synchronize": True})


def _prepare(options: LoadOptions) -> Exported | Pretrained:
    added = frozenset[str]().union(*map(_load_library, options.libraries))
    try:
        if options.path.is_file():
            return Exported(options.path, options.trusted, added)
        return Pretrained(options.path, options.trusted)
    except OtelInferError:
        raise
    except Exception as error:
        raise ModelError(f"cannot load {options.path}: {one_line(error)}") from error


@functools.cache
def _load_library(path: Path) -> frozenset[str]:
    """The operators that it adds."""
    before = frozenset(compat.operator_names())
    try:
        torch.ops.load_library(str(path.absolute()))
    except (OSError, RuntimeError) as error:
        cause = one_line(error.__cause__ or error)
        raise ConfigurationError(f"--custom-ops: cannot load {path}: {cause}") from None
    return frozenset(compat.operator_names()) - before


def _device(providers: Sequence[str]) -> Any:
    """The first that is there."""
    words = [name.lower() for name in providers] or ["cpu"]
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if gpus else [])]
    for word in words:
        if word != "cpu" and word.partition(":")[0] != "cuda":
            raise ConfigurationError(f"--provider {word}: PyTorch takes cpu, cuda or cuda:N")
    for word in words:
        if word in present:
            return torch.device(word)
    raise ConfigurationError(f"--provider {words[0]}: PyTorch finds only {', '.join(present)} here")
