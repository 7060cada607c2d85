"""What a Hugging Face object is, and which models it holds. It imports none of the packages."""

import sys
from pathlib import PurePath
from typing import Any

from otel_infer._adapters.interface import model_id
from otel_infer._util.text import encodable


def _is(target: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(target), kind)


def is_pipeline(target: object) -> bool:
    return _is(target, "transformers.pipelines.base", "Pipeline")


def is_optimum(target: object) -> bool:
    modules = ("optimum.onnxruntime.modeling", "optimum.onnxruntime.modeling_ort")
    return any(_is(target, module, "ORTModel") for module in modules)


def is_module(target: object) -> bool:
    return _is(target, "torch.nn", "Module")


def sentence_method(target: object) -> str | None:
    """The method by which a model of sentence-transformers is used, if it is one."""
    for name, method in (("SentenceTransformer", "encode"), ("CrossEncoder", "predict")):
        if _is(target, "sentence_transformers", name):
            return method
    return None


def generator_in(target: Any) -> Any:
    """The model whose `generate` does the work, seen through `torch.compile` and PEFT, or None."""
    if is_module(target):
        target = target._modules.get("_orig_mod", target)
    if _is(target, "peft.peft_model", "PeftModel"):
        target = target.get_base_model()
    generates = _is(target, "transformers.generation.utils", "GenerationMixin")
    return target if generates and target.can_generate() else None


def encoder_of(generator: Any) -> Any:
    """The module that `generate` calls by itself, or None."""
    has_one = getattr(generator.config, "is_encoder_decoder", False)
    return generator.get_encoder() if has_one else None


def sessions_of(model: Any) -> dict[str, Any]:
    """An Optimum model's, by the part that each is. A model of one session has no named part."""
    parts = {name: vars(model).get(name) for name in ("encoder", "decoder", "decoder_with_past")}
    return {name: part.session for name, part in parts.items() if part} or {"": model.session}


def optimum_models_in(module: Any) -> list[Any]:
    """Those that sentence-transformers holds with `backend="onnx"`."""
    held = (vars(each).get(name) for each in module.modules() for name in ("auto_model", "model"))
    return list(filter(is_optimum, held))


def _source_of(model: Any) -> str:
    inner = [*model.modules(), *optimum_models_in(model)] if is_module(model) else [model]
    sources = (getattr(vars(each).get("config"), "_name_or_path", None) for each in inner)
    return str(next(filter(None, sources), ""))


def id_of(model: Any) -> str:
    """The id or the folder that it was loaded from, or else its class's name."""
    return model_id(_source_of(model)) or type(model).__name__


def place_of(model: Any) -> str | None:
    """The end of the path that it was loaded from, for when its folder's name is another's too."""
    return encodable("/".join(PurePath(_source_of(model)).parts[-2:]).strip("/")) or None


def identity_of(model: Any) -> tuple[str, str, int]:
    weights = sum(weight.numel() for weight in model.parameters()) if is_module(model) else 0
    return type(model).__qualname__, _source_of(model), weights
