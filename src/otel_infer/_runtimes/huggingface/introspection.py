"""Tells what a Hugging Face object is and which models it holds, without importing the packages."""

import sys
from pathlib import PurePath
from typing import Any

from otel_infer._adapters.interface import ModelNames, model_id


def _is_instance(target: object, module: str, class_name: str) -> bool:
    cls = getattr(sys.modules.get(module), class_name, None)
    return isinstance(cls, type) and issubclass(type(target), cls)


def is_pipeline(target: object) -> bool:
    return _is_instance(target, "transformers.pipelines.base", "Pipeline")


def is_optimum(target: object) -> bool:
    modules = ("optimum.onnxruntime.modeling", "optimum.onnxruntime.modeling_ort")
    return any(_is_instance(target, module, "ORTModel") for module in modules)


def is_module(target: object) -> bool:
    return _is_instance(target, "torch.nn", "Module")


def sentence_method(target: object) -> str | None:
    """Return the name of a sentence-transformers model's main method, or None for other objects."""
    for class_name, method in (("SentenceTransformer", "encode"), ("CrossEncoder", "predict")):
        if _is_instance(target, "sentence_transformers", class_name):
            return method
    return None


def tokenizer_of(sentence_model: Any) -> tuple[Any, str]:
    """Return the object that tokenises for a sentence model, and the name of its method."""
    for method in ("preprocess", "tokenize"):
        if hasattr(type(sentence_model), method):
            return sentence_model, method
    return sentence_model.tokenizer, "__call__"


def generator_in(target: Any) -> Any:
    """Return the model that does the generating, within `torch.compile` and PEFT, or None."""
    if is_module(target):
        target = target._modules.get("_orig_mod", target)
    if _is_instance(target, "peft.peft_model", "PeftModel"):
        target = target.get_base_model()
    generates = _is_instance(target, "transformers.generation.utils", "GenerationMixin")
    return target if generates and target.can_generate() else None


def encoder_of(generator: Any) -> Any:
    """Return the encoder that `generate` calls directly, or None."""
    has_encoder = getattr(generator.config, "is_encoder_decoder", False)
    return generator.get_encoder() if has_encoder else None


def sessions_of(model: Any) -> dict[str, Any]:
    """Return an Optimum model's sessions by the name of their part, which is "" for a lone one."""
    parts = {name: vars(model).get(name) for name in ("encoder", "decoder", "decoder_with_past")}
    return {name: part.session for name, part in parts.items() if part} or {"": model.session}


def optimum_models_in(module: Any) -> list[Any]:
    """Return the Optimum models that a sentence model holds with `backend="onnx"`."""
    members = (vars(sub).get(name) for sub in module.modules() for name in ("auto_model", "model"))
    return list(filter(is_optimum, members))


def default_name(model: Any, names: ModelNames) -> str | None:
    """Name a model by the id or folder that it was loaded from. A module with neither gets None."""
    parts, weights = [model], 0
    if is_module(model):
        parts = [*model.modules(), *optimum_models_in(model)]
        weights = sum(weight.numel() for weight in model.parameters())
    sources = (getattr(vars(part).get("config"), "_name_or_path", None) for part in parts)
    source = str(next(filter(None, sources), ""))
    if is_module(model) and not model_id(source):
        return None
    with_parent_folder = "/".join(PurePath(source).parts[-2:]).strip("/")
    identity = type(model).__qualname__, source, weights
    return names.distinct(identity, model_id(source) or type(model).__name__, with_parent_folder)
