"""A model of Hugging Face's transformers, from its id or its folder, as a model to profile."""

import json
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final

import torch

from otel_infer._runtimes.model_files import Declared
from otel_infer._runtimes.torch.own_code import OwnCodeError
from otel_infer._runtimes.torch.pretrained_inputs import inputs_of
from otel_infer._util.errors import ConfigurationError, ModelError, OtelInferError
from otel_infer._util.text import one_line

_WEIGHTS: Final = (  # in the order that transformers prefers
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_PREPROCESSOR: Final = "preprocessor_config.json"
# Settings that grant trust, or that name files other than those examined here.
_REDIRECTIONS: Final = ("trust_remote_code", "transformers_weights", "configuration_files")
_OLDEST_TRANSFORMERS: Final = "4.56"
_SAFE_UNPICKLING: Final = "2.6"  # Before this, a file could get round `weights_only`.

Fetch = Callable[[str], Path | None]


class Pretrained:
    def __init__(self, path: Path, trusted: bool) -> None:
        self.inputs: list[Declared] = []
        self.notes: list[str] = []
        self._trusted = trusted
        transformers = _transformers(path)
        fetch = _in_folder(path) if path.exists() else _on_the_hub(path.as_posix())
        if (file := fetch("config.json")) is None:
            raise ConfigurationError(f"{path} has no config.json, so transformers cannot load it")
        settings = json.loads(file.read_bytes())
        weights = _weights(fetch, path)
        is_built_in = settings.get("model_type") in transformers.CONFIG_MAPPING
        own_classes = settings.get("auto_map") or {}
        if not trusted:
            if own_classes and not is_built_in:
                raise OwnCodeError("its config.json names classes in its own Python files")
            _refuse_other_code(settings, file.parent, weights)
            if own_classes:
                self.notes.append("Without --trust-model-code, the model's own classes are unused.")
        # Only transformers knows which of a repository's Python files to download.
        self._place = path.as_posix() if trusted and own_classes else str(file.parent)
        self._config = transformers.AutoConfig.from_pretrained(
            self._place, trust_remote_code=trusted
        )
        self._class = _class_of(transformers, self._config, own_classes if trusted else {})
        found = fetch(_PREPROCESSOR)
        self._preprocessor = json.loads(found.read_bytes()) if found else {}

    def load(self, device: Any) -> Any:
        try:
            model = self._class.from_pretrained(
                self._place,
                config=self._config,
                dtype="auto",
                trust_remote_code=self._trusted,
                weights_only=True,
            )
        except pickle.UnpicklingError:
            # Trust would not help: transformers 5 unpickles only tensors, whatever it is told.
            raise ModelError(
                f"cannot load {self._place}: its weights are damaged, or are a pickle of more than "
                "tensors, which could run code. Save them as safetensors"
            ) from None
        self._float = model.dtype
        self.inputs = inputs_of(model, self._preprocessor)
        note = f"A run is one forward pass of {type(model).__name__}"
        generates = model.can_generate()
        self.notes.append(
            note + (", with no cached tokens: not a generation." if generates else ".")
        )
        return model.to(device).eval()

    def arguments(self, tensors: Mapping[str, Any]) -> Any:
        return (), {
            name: tensor.to(self._float) if tensor.is_floating_point() else tensor
            for name, tensor in tensors.items()
        }


def _transformers(path: Path) -> Any:
    what = path if path.exists() else f"{path} does not exist, and an id on Hugging Face"
    need = f"{what} needs the package transformers, version {_OLDEST_TRANSFORMERS} or later"
    try:
        import transformers
    except ImportError as error:
        raise OtelInferError(f"{need}: {one_line(error)}") from None
    if torch.torch_version.TorchVersion(transformers.__version__) < _OLDEST_TRANSFORMERS:
        raise OtelInferError(need)
    return transformers


def _in_folder(folder: Path) -> Fetch:
    return lambda name: folder / name if (folder / name).is_file() else None


def _on_the_hub(model: str) -> Fetch:
    from huggingface_hub import errors, hf_hub_download

    def fetch(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(model, name))
        except Exception as error:
            # Offline, a file that is not in the cache may well not be on the hub either.
            is_absent = isinstance(error, errors.EntryNotFoundError)
            if is_absent and name != "config.json":
                return None
            raise ConfigurationError(
                f"{model} does not exist here, and its {name} cannot be had from Hugging Face: "
                f"{one_line(error)}"
            ) from None

    return fetch


def _weights(fetch: Fetch, path: Path) -> list[str]:
    """Downloads them, and gives their files' names."""
    for name in _WEIGHTS:
        if (file := fetch(name)) is None:
            continue
        if file.suffix != ".json":
            return [name]
        shards = sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
        for shard in shards:
            if fetch(shard) is None:
                raise ModelError(f"cannot load {path}: it lacks {shard}")
        return shards
    raise ConfigurationError(
        f"{path} has no PyTorch weights, such as {_WEIGHTS[0]}: "
        "for another runtime, name the model's file"
    )


def _refuse_other_code(settings: Any, folder: Path, weights: list[str]) -> None:
    """Some versions of transformers would run these without `trust_remote_code`."""
    _check_settings(settings)
    if (folder / "adapter_config.json").exists():
        raise OwnCodeError("its adapter_config.json loads another model, which is not examined")
    are_plain = all(name.endswith(".safetensors") for name in weights)
    if not are_plain and torch.__version__ < _SAFE_UNPICKLING:
        raise OwnCodeError(f"its weights are a pickle, and PyTorch is before {_SAFE_UNPICKLING}")


def _check_settings(settings: Any, within: str = "") -> None:
    if isinstance(settings, dict):
        for key, value in settings.items():
            if key in _REDIRECTIONS and value:
                raise OwnCodeError(f"its config.json sets {key}")
            _check_settings(value, f"{within}.{key}")
    elif isinstance(settings, list):
        for value in settings:
            _check_settings(value, within)
    elif isinstance(settings, str) and "_implementation" in within and "/" in settings:
        raise OwnCodeError(f"its config.json names kernels to download, {settings[:80]!r}")


def _class_of(transformers: Any, config: Any, own_classes: Mapping[str, Any]) -> Any:
    """The class that saved the weights, so that the model has its head."""
    name = (config.architectures or [""])[0]
    automatic = [key for key in own_classes if key.startswith("AutoModel")]
    automatic.sort(key=lambda key: not str(own_classes[key]).endswith(f".{name}"))
    if automatic:
        return getattr(transformers, automatic[0])
    saved = getattr(transformers, name, None) if name else None
    if isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel):
        return saved
    return transformers.AutoModel
