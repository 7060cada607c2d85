"""Tells a Hugging Face model's inputs from its `forward` and its configuration."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Final

from otel_infer._runtimes.model_files import Declared, Extent

_USUAL_TOKENS: Final = 128
_USUAL_SAMPLING_RATE: Final = 16_000
_NO_TENSORS: Final = ("output_", "return_", "use_", "past_", "cache_params")

Dimension = int | tuple[str, Extent]
_BATCH: Final = ("batch_size", Extent(1))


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
