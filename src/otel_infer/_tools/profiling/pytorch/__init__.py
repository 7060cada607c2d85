"""The loader for PyTorch, which takes Hugging Face's models and `torch.export`'s programs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

import torch

from otel_infer._runtimes.torch import compat
from otel_infer._runtimes.torch.operator_shapes import learning_operators
from otel_infer._tools.profiling.loading import LoadedModel, LoadOptions, model_errors
from otel_infer._tools.profiling.pytorch.exported import ExportedModel
from otel_infer._tools.profiling.pytorch.pretrained import PretrainedModel
from otel_infer._util.errors import ConfigurationError, ModelError
from otel_infer._util.text import one_line

_GPU_NOTE: Final = "Each module waits for the GPU, which adds time, and operators are not timed."
_prepared: Final[dict[Path, ExportedModel | PretrainedModel]] = {}  # by `check`, for `load`


def check(options: LoadOptions) -> None:
    """Download and examine the model beforehand, so that neither counts as loading."""
    _device(options.providers)
    with suppress(ModelError):  # `load` raises it again, where it is recorded.
        _prepared[options.path] = _prepare(options)


def load(options: LoadOptions) -> LoadedModel:
    device = _device(options.providers)
    source = _prepared.pop(options.path, None) or _prepare(options)
    if options.threads:
        torch.set_num_threads(options.threads)
    with model_errors(f"cannot load {options.path}"):
        module = source.load(device)
    types = {spec.name: getattr(torch, spec.type, None) for spec in source.inputs}

    def bind(feeds: Mapping[str, Any]) -> Callable[[], object]:
        tensors = {
            name: torch.tensor(array, dtype=types[name], device=device)
            for name, array in feeds.items()
        }
        args, kwargs = source.arguments(tensors)

        def run() -> object:
            with torch.inference_mode():
                return module(*args, **kwargs)

        return learning_operators(module, run)

    if device.type == "cpu":
        return LoadedModel(module, source.inputs, bind, source.notes, {"operators": True})
    return LoadedModel(
        module, source.inputs, bind, [*source.notes, _GPU_NOTE], {"synchronize": True}
    )


def _prepare(options: LoadOptions) -> ExportedModel | PretrainedModel:
    custom_operators = frozenset[str]().union(*map(_load_library, options.libraries))
    with model_errors(f"cannot load {options.path}"):
        if options.path.is_file():
            return ExportedModel(options.path, options.trusted, custom_operators)
        return PretrainedModel(options.path, options.trusted)


@functools.cache
def _load_library(path: Path) -> frozenset[str]:
    """Load a library of custom operators, and return their names."""
    before = frozenset(compat.operator_names())
    try:
        torch.ops.load_library(str(path.absolute()))
    except (OSError, RuntimeError) as error:
        cause = one_line(error.__cause__ or error)
        raise ConfigurationError(f"--custom-ops: cannot load {path}: {cause}") from None
    return frozenset(compat.operator_names()) - before


def _device(providers: Sequence[str]) -> Any:
    """Return the first of these devices that the machine has."""
    names = [name.lower() for name in providers] or ["cpu"]
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if gpus else [])]
    for name in names:
        if name != "cpu" and name.partition(":")[0] != "cuda":
            raise ConfigurationError(f"--provider {name}: PyTorch takes cpu, cuda or cuda:N")
    for name in names:
        if name in present:
            return torch.device(name)
    raise ConfigurationError(f"--provider {names[0]}: PyTorch finds only {', '.join(present)} here")
