"""A model of Hugging Face's transformers, from its id or its folder, as a model to profile."""

import inspect
import json
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import torch

from otel_infer._tools.profiling.loading import Declared, Extent, OwnCodeError
from otel_infer._util.errors import ConfigurationError, ModelError, OtelInferError
from otel_infer._util.text import one_line

_USUAL_TOKENS: Final = 128
_USUAL_SAMPLING_RATE: Final = 16_000
_NO_TENSORS: Final = ("output_", "return_", "use_", "past_", "cache_params")

Dimension = int | tuple[str, Extent]
_BATCH: Final = ("batch_size", Extent(1))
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


def inputs_of(model: Any, preprocessor: Mapping[str, Any]) -> list[Declared]:
    """An argument that is not understood has no type, and is fed only as the user says."""
    config, floats = model.config, str(model.dtype).removeprefix("torch.")
    parameters = {
        name: parameter
        for name, parameter in inspect.signature(model.forward).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    main = model.main_input_name
    needed = {name for name, one in parameters.items() if one.default is one.empty}
    needed |= {main} if isinstance(main, str) else set(main)
    if _pairs_text_with_images(config):
        needed |= {"input_ids", "pixel_values"}
    if config.is_encoder_decoder:
        needed.add("decoder_input_ids")
    if not needed & parameters.keys():
        needed |= set(list(parameters)[:1])

    known: dict[str, Declared] = {}
    if "input_ids" in needed:
        text = _part(config, "text_config", "encoder")
        known["input_ids"] = ids = _tokens("input_ids", text, "sequence_length", _USUAL_TOKENS)
        known["attention_mask"] = ids._replace(name="attention_mask", make=None)
    if "decoder_input_ids" in needed:
        name, text = "decoder_input_ids", _part(config, "decoder")
        known[name] = _tokens(name, text, "decoder_sequence_length", 1)
    for name in needed:
        if dimensions := _dimensions_of(name, config, preprocessor):
            known[name] = _declared(name, floats, dimensions)
    return [
        known.get(name) or Declared(name, "", None, optional=name not in needed)
        for name in parameters
        if name in needed or not name.startswith(_NO_TENSORS)
    ]


def _pairs_text_with_images(config: Any) -> bool:
    """As CLIP does. A model that puts images among its tokens also runs on text alone."""
    has_both = hasattr(config, "text_config") and hasattr(config, "vision_config")
    return has_both and _number(config, "image_token_id", "image_token_index") is None


def _part(config: Any, *names: str) -> Any:
    parts = (getattr(config, name, None) for name in names)
    return next((part for part in parts if hasattr(part, "model_type")), config)


def _number(config: Any, *names: str) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if type(value) is int and value >= 0), None)


def _declared(name: str, kind: str, dimensions: Sequence[Dimension]) -> Declared:
    shape = [one if isinstance(one, int) else one[0] for one in (_BATCH, *dimensions)]
    extents = dict(one for one in (_BATCH, *dimensions) if not isinstance(one, int))
    return Declared(name, kind, shape, extents=extents)


def _tokens(name: str, config: Any, length: str, usual: int) -> Declared:
    most = _number(config, "max_position_embeddings", "max_target_positions") or None
    # Some models keep two of their positions for padding.
    usual = usual if most is None else max(1, min(usual, most - 2))
    vocabulary, end = _number(config, "vocab_size") or 2, _number(config, "eos_token_id")

    def make(shape: Sequence[int], generator: Any) -> Any:
        """Varied, since tokens choose rows and experts. Special ones lie at either end."""
        ids = generator.integers(vocabulary // 4, max(vocabulary // 2, 1), shape)
        if end is not None and end < vocabulary:
            ids[..., -1] = end  # A classifier may look for it.
        return ids

    return _declared(name, "int64", [(length, Extent(usual, 1, most))])._replace(make=make)


def _dimensions_of(name: str, config: Any, preprocessor: Mapping[str, Any]) -> list[Dimension]:
    """Those after the batch, of an input of floats. Empty if they cannot be told."""
    if name == "pixel_values":
        return _image(_part(config, "vision_config", "encoder"), preprocessor)
    config = _part(config, "encoder")
    bins = _number(config, "num_mel_bins")
    if name == "input_features" and bins and (places := _number(config, "max_source_positions")):
        return [bins, 2 * places]  # Whisper's encoder halves the frames.
    if name != "input_values":
        return []
    if bins and (frames := _number(config, "max_length")):
        return [frames, bins]  # a spectrogram
    one_second = ("num_samples", Extent(preprocessor.get("sampling_rate", _USUAL_SAMPLING_RATE)))
    if channels := _number(config, "audio_channels"):
        return [channels, one_second]
    return [one_second] if hasattr(config, "conv_kernel") else []


def _image(config: Any, preprocessor: Mapping[str, Any]) -> list[Dimension]:
    of_timm = (getattr(config, "pretrained_cfg", None) or {}).get("input_size") or [3]
    sizes = (
        preprocessor.get("crop_size") if preprocessor.get("do_center_crop", True) else None,
        preprocessor.get("size"),
        getattr(config, "image_size", None),
        of_timm[1:],
    )
    height, width = next(filter(None, map(_height_and_width, sizes)), (None, None))
    frames = _number(config, "num_frames")
    channels = _number(config, "num_channels") or of_timm[0]
    image: list[Dimension] = [channels, ("height", Extent(height)), ("width", Extent(width))]
    return [frames, *image] if frames else image


def _height_and_width(size: Any) -> tuple[int | None, int | None] | None:
    match size:
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            return height, width
        case {"shortest_edge": int(side)} | int(side):
            return side, side
    return None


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
