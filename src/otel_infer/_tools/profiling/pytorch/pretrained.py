"""Loads a transformers model from its id or folder, and infers its inputs from its config."""

import inspect
import json
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import torch

from otel_infer._tools.profiling.loading import DimensionRange, InputSpec, UntrustedCodeError
from otel_infer._util.errors import ConfigurationError, ModelError, OtelInferError
from otel_infer._util.text import one_line

_DEFAULT_TOKENS: Final = 128
_DEFAULT_SAMPLING_RATE: Final = 16_000
_NON_TENSOR_PREFIXES: Final = ("output_", "return_", "use_", "past_", "cache_params")

Dimension = int | tuple[str, DimensionRange]
_BATCH: Final = ("batch_size", DimensionRange(1))
_WEIGHT_FILES: Final = (  # in the order that transformers prefers
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_PREPROCESSOR: Final = "preprocessor_config.json"
# Settings that grant trust, or that name files other than those examined here.
_REDIRECTIONS: Final = ("trust_remote_code", "transformers_weights", "configuration_files")
_MIN_TRANSFORMERS: Final = "4.56"
_MIN_TORCH_FOR_PICKLES: Final = "2.6"  # Before this, a file could get round `weights_only`.

Fetch = Callable[[str], Path | None]  # finds one of the model's files by its name


def _input_specs(model: Any, preprocessor: Mapping[str, Any]) -> list[InputSpec]:
    """Describe the arguments of `forward`. One that is not understood is fed as the user says."""
    config, float_type = model.config, str(model.dtype).removeprefix("torch.")
    parameters = {
        name: parameter
        for name, parameter in inspect.signature(model.forward).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    main = model.main_input_name
    needed = {name for name, arg in parameters.items() if arg.default is arg.empty}
    needed |= {main} if isinstance(main, str) else set(main)
    if _needs_text_and_images(config):
        needed |= {"input_ids", "pixel_values"}
    if config.is_encoder_decoder:
        needed.add("decoder_input_ids")
    if not needed & parameters.keys():
        needed |= set(list(parameters)[:1])

    known: dict[str, InputSpec] = {}
    if "input_ids" in needed:
        text = _subconfig(config, "text_config", "encoder")
        ids = _token_input("input_ids", text, "sequence_length", _DEFAULT_TOKENS)
        known["input_ids"] = ids
        known["attention_mask"] = ids._replace(name="attention_mask", generate=None)
    if "decoder_input_ids" in needed:
        name, text = "decoder_input_ids", _subconfig(config, "decoder")
        known[name] = _token_input(name, text, "decoder_sequence_length", 1)
    for name in needed:
        if dimensions := _float_dimensions(name, config, preprocessor):
            known[name] = _batched_input(name, float_type, dimensions)
    return [
        known.get(name) or InputSpec(name, "", None, optional=name not in needed)
        for name in parameters
        if name in needed or not name.startswith(_NON_TENSOR_PREFIXES)
    ]


def _needs_text_and_images(config: Any) -> bool:
    """Say whether it needs both, as CLIP does. One that has image tokens runs on text alone."""
    has_both = hasattr(config, "text_config") and hasattr(config, "vision_config")
    return has_both and _int_setting(config, "image_token_id", "image_token_index") is None


def _subconfig(config: Any, *names: str) -> Any:
    parts = (getattr(config, name, None) for name in names)
    return next((part for part in parts if hasattr(part, "model_type")), config)


def _int_setting(config: Any, *names: str) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if type(value) is int and value >= 0), None)


def _batched_input(name: str, dtype: str, dimensions: Sequence[Dimension]) -> InputSpec:
    shape = [dim if isinstance(dim, int) else dim[0] for dim in (_BATCH, *dimensions)]
    ranges = dict(dim for dim in (_BATCH, *dimensions) if not isinstance(dim, int))
    return InputSpec(name, dtype, shape, ranges=ranges)


def _token_input(name: str, config: Any, length: str, default: int) -> InputSpec:
    maximum = _int_setting(config, "max_position_embeddings", "max_target_positions") or None
    # Some models keep two of their positions for padding.
    default = default if maximum is None else max(1, min(default, maximum - 2))
    vocabulary, end = _int_setting(config, "vocab_size") or 2, _int_setting(config, "eos_token_id")

    def generate(shape: Sequence[int], generator: Any) -> Any:
        """Draw varied ids, since tokens choose rows and experts. Special ones lie at either end."""
        ids = generator.integers(vocabulary // 4, max(vocabulary // 2, 1), shape)
        if end is not None and end < vocabulary:
            ids[..., -1] = end  # A classifier may look for it.
        return ids

    spec = _batched_input(name, "int64", [(length, DimensionRange(default, 1, maximum))])
    return spec._replace(generate=generate)


def _float_dimensions(name: str, config: Any, preprocessor: Mapping[str, Any]) -> list[Dimension]:
    """Return a float input's dimensions after the batch, or none if they cannot be told."""
    if name == "pixel_values":
        return _image_dimensions(_subconfig(config, "vision_config", "encoder"), preprocessor)
    config = _subconfig(config, "encoder")
    bins = _int_setting(config, "num_mel_bins")
    positions = _int_setting(config, "max_source_positions")
    if name == "input_features" and bins and positions:
        return [bins, 2 * positions]  # Whisper's encoder halves the frames.
    if name != "input_values":
        return []
    if bins and (frames := _int_setting(config, "max_length")):
        return [frames, bins]  # a spectrogram
    rate = preprocessor.get("sampling_rate", _DEFAULT_SAMPLING_RATE)
    one_second = ("num_samples", DimensionRange(rate))
    if channels := _int_setting(config, "audio_channels"):
        return [channels, one_second]
    return [one_second] if hasattr(config, "conv_kernel") else []


def _image_dimensions(config: Any, preprocessor: Mapping[str, Any]) -> list[Dimension]:
    timm_size = (getattr(config, "pretrained_cfg", None) or {}).get("input_size") or [3]
    sizes = (
        preprocessor.get("crop_size") if preprocessor.get("do_center_crop", True) else None,
        preprocessor.get("size"),
        getattr(config, "image_size", None),
        timm_size[1:],
    )
    height, width = next(filter(None, map(_height_and_width, sizes)), (None, None))
    frames = _int_setting(config, "num_frames")
    channels = _int_setting(config, "num_channels") or timm_size[0]
    image = ("height", DimensionRange(height)), ("width", DimensionRange(width))
    return [frames, channels, *image] if frames else [channels, *image]


def _height_and_width(size: Any) -> tuple[int | None, int | None] | None:
    match size:
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            return height, width
        case {"shortest_edge": int(side)} | int(side):
            return side, side
    return None


class PretrainedModel:
    """A model whose files have been fetched and examined. `load` fills in `inputs`."""

    def __init__(self, path: Path, trusted: bool) -> None:
        self.inputs: list[InputSpec] = []
        self.notes: list[str] = []
        self._trusted = trusted
        transformers = _import_transformers(path)
        fetch = _folder_fetcher(path) if path.exists() else _hub_fetcher(path.as_posix())
        if (file := fetch("config.json")) is None:
            raise ConfigurationError(f"{path} has no config.json, so transformers cannot load it")
        settings = json.loads(file.read_bytes())
        weights = _fetch_weights(fetch, path)
        is_built_in = settings.get("model_type") in transformers.CONFIG_MAPPING
        custom_classes = settings.get("auto_map") or {}
        if not trusted:
            if custom_classes and not is_built_in:
                raise UntrustedCodeError("its config.json names classes in its own Python files")
            _refuse_implicit_code(settings, file.parent, weights)
            if custom_classes:
                self.notes.append("Without --trust-model-code, the model's own classes are unused.")
        # Only transformers knows which of a repository's Python files to download.
        self._source = path.as_posix() if trusted and custom_classes else str(file.parent)
        self._config = transformers.AutoConfig.from_pretrained(
            self._source, trust_remote_code=trusted
        )
        self._class = _model_class(transformers, self._config, custom_classes if trusted else {})
        preprocessor = fetch(_PREPROCESSOR)
        self._preprocessor = json.loads(preprocessor.read_bytes()) if preprocessor else {}

    def load(self, device: Any) -> Any:
        try:
            model = self._class.from_pretrained(
                self._source,
                config=self._config,
                dtype="auto",
                trust_remote_code=self._trusted,
                weights_only=True,
            )
        except pickle.UnpicklingError:
            # Trust would not help: transformers 5 unpickles only tensors, whatever it is told.
            raise ModelError(
                f"cannot load {self._source}: its weights are damaged, or are a pickle of more "
                "than tensors, which could run code. Save them as safetensors"
            ) from None
        self._float_type = model.dtype
        self.inputs = _input_specs(model, self._preprocessor)
        caveat = ", with no cached tokens: not a generation" if model.can_generate() else ""
        self.notes.append(f"A run is one forward pass of {type(model).__name__}{caveat}.")
        return model.to(device).eval()

    def arguments(self, tensors: Mapping[str, Any]) -> Any:
        return (), {
            name: tensor.to(self._float_type) if tensor.is_floating_point() else tensor
            for name, tensor in tensors.items()
        }


def _import_transformers(path: Path) -> Any:
    what = path if path.exists() else f"{path} does not exist, and an id on Hugging Face"
    need = f"{what} needs the package transformers, version {_MIN_TRANSFORMERS} or later"
    try:
        import transformers
    except ImportError as error:
        raise OtelInferError(f"{need}: {one_line(error)}") from None
    if torch.torch_version.TorchVersion(transformers.__version__) < _MIN_TRANSFORMERS:
        raise OtelInferError(need)
    return transformers


def _folder_fetcher(folder: Path) -> Fetch:
    return lambda name: folder / name if (folder / name).is_file() else None


def _hub_fetcher(model: str) -> Fetch:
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


def _fetch_weights(fetch: Fetch, path: Path) -> list[str]:
    """Download the weights, and return their files' names."""
    for name in _WEIGHT_FILES:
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
        f"{path} has no PyTorch weights, such as {_WEIGHT_FILES[0]}: "
        "for another runtime, name the model's file"
    )


def _refuse_implicit_code(settings: Any, folder: Path, weights: list[str]) -> None:
    """Refuse the code that some versions of transformers run without `trust_remote_code`."""
    _check_settings(settings)
    if (folder / "adapter_config.json").exists():
        raise UntrustedCodeError(
            "its adapter_config.json loads another model, which is not examined"
        )
    are_plain = all(name.endswith(".safetensors") for name in weights)
    if not are_plain and torch.__version__ < _MIN_TORCH_FOR_PICKLES:
        raise UntrustedCodeError(
            f"its weights are a pickle, and PyTorch is before {_MIN_TORCH_FOR_PICKLES}"
        )


def _check_settings(settings: Any, within: str = "") -> None:
    if isinstance(settings, dict):
        for key, value in settings.items():
            if key in _REDIRECTIONS and value:
                raise UntrustedCodeError(f"its config.json sets {key}")
            _check_settings(value, f"{within}.{key}")
    elif isinstance(settings, list):
        for value in settings:
            _check_settings(value, within)
    elif isinstance(settings, str) and "_implementation" in within and "/" in settings:
        raise UntrustedCodeError(f"its config.json names kernels to download, {settings[:80]!r}")


def _model_class(transformers: Any, config: Any, custom_classes: Mapping[str, Any]) -> Any:
    """Return the class that saved the weights, so that the model has its head."""
    name = (config.architectures or [""])[0]
    automatic = [key for key in custom_classes if key.startswith("AutoModel")]
    automatic.sort(key=lambda key: not str(custom_classes[key]).endswith(f".{name}"))
    if automatic:
        return getattr(transformers, automatic[0])
    saved = getattr(transformers, name, None) if name else None
    if isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel):
        return saved
    return transformers.AutoModel
