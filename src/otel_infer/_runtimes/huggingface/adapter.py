"""Instruments the models inside a Hugging Face object, with the adapters of their runtimes."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final

import wrapt

from otel_infer._adapters import Host, Options
from otel_infer._runtimes.huggingface import contents, methods, stages
from otel_infer._runtimes.huggingface.methods import Call, Traced
from otel_infer._util.log import warn

# Where zero-code mode first meets an object: a module, a class in it, and a method.
_ENTRANCES: Final = (
    ("transformers.generation.utils", "GenerationMixin", "generate"),
    ("transformers.models.whisper.generation_whisper", "WhisperGenerationMixin", "generate"),
    ("transformers.pipelines.base", "Pipeline", "__call__"),
    ("sentence_transformers", "SentenceTransformer", "encode"),
    ("sentence_transformers", "CrossEncoder", "predict"),
)


def _runtime(name: str) -> Any:
    """Importing an adapter imports its runtime, which the program may not use."""
    return importlib.import_module(f"otel_infer._runtimes.{name}.adapter")


def accepts(target: object) -> bool:
    holds_models = contents.is_pipeline(target) or contents.sentence_method(target) is not None
    return holds_models or contents.is_optimum(target) or contents.generator_in(target) is not None


def instrument(host: Host, target: Any, options: Options) -> None:
    _instrument(host, target, options, None)


def _instrument(host: Host, target: Any, options: Options, entrance: type | None) -> None:
    """`entrance` is the class through whose method zero-code mode has met the target."""
    model = target.model if contents.is_pipeline(target) else target
    name = options.name or contents.id_of(model)
    if not options.name:
        name = host.names.distinct(contents.identity_of(model), name, contents.place_of(model))
    named = replace(options, name=name)
    if contents.is_pipeline(target):
        _instrument_model(host, model, named, name)
        traced = methods.trace(target, host, name, options.automatic)
        _put(traced, target, "__call__", stages.whole_call("pipeline", False), entrance)
        for method in ("preprocess", "postprocess"):
            _put(traced, target, method, stages.step(method))
    elif verb := contents.sentence_method(target):
        _instrument_sentences(host, target, named, verb, entrance)
    elif options.automatic:  # Its runtime's adapter finds the runs by itself.
        stages.trace_generate(methods.trace(target, host, name, True), entrance)
    else:
        # A module's runs are named after its class, as they are for any other module.
        _instrument_model(host, model, named if contents.is_optimum(model) else options, name)


def _instrument_model(host: Host, model: Any, options: Options, name: str) -> None:
    generator = contents.generator_in(model)
    if contents.is_optimum(model):
        for part, session in contents.sessions_of(model).items():
            own = replace(options, name=f"{name}/{part}" if part else name)
            _runtime("onnxruntime").instrument(host, session, own)
    elif contents.is_module(model):
        parts = {} if generator is None else {"": generator}
        if generator is not None and (encoder := contents.encoder_of(generator)) is not None:
            parts["/encoder"] = encoder
        _runtime("torch").instrument(host, model, options, parts)
    else:
        raise TypeError(f"cannot instrument a pipeline of a {type(model).__qualname__}")
    if generator is not None and not (options.automatic and methods.is_traced_by_hand(generator)):
        traced = methods.trace(generator, host, name, options.automatic)
        stages.trace_generate(traced, methods.owner_of(generator, "generate"))


def _instrument_sentences(
    host: Host, model: Any, options: Options, verb: str, entrance: type | None
) -> None:
    # Before version 6, a CrossEncoder calls the model inside it, and not itself.
    inner = model._modules.get("model")
    _runtime("torch").instrument(host, model, options, {} if inner is None else {"": inner})
    for held in contents.optimum_models_in(model):
        name = f"{options.name}/onnx"
        _instrument_model(host, held, Options(automatic=options.automatic), name)
    traced = methods.trace(model, host, str(options.name), options.automatic)
    _put(traced, model, verb, stages.whole_call(verb, True), entrance)
    _put(traced, model, "forward", _as_a_run)
    tokenizer, method = _tokenizing(model)
    if tokenizer is not model:
        traced = methods.trace(tokenizer, host, traced.name, options.automatic)
    _put(traced, tokenizer, method, stages.step("preprocess", only_within_a_call=True))


def _tokenizing(model: Any) -> tuple[Any, str]:
    """The object that tokenises for a sentence model, and its method."""
    for method in ("preprocess", "tokenize"):
        if hasattr(type(model), method):
            return model, method
    return model.tokenizer, "__call__"


def _as_a_run(traced: Traced, method: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Version 5.1 calls `forward` directly, which is no call of the module."""
    return _runtime("torch").call_as_run(
        args[0], functools.partial(method, args[0]), args[1:], kwargs
    )


def _put(
    traced: Traced, target: Any, name: str, around: methods.Around, owner: type | None = None
) -> None:
    methods.put_around(traced, owner or methods.owner_of(target, name), name, around)


def uninstrument(target: Any) -> None:
    model = target.model if contents.is_pipeline(target) else target
    held = [model]
    if contents.is_module(model):
        _runtime("torch").uninstrument(model)
        held = contents.optimum_models_in(model) if contents.sentence_method(model) else []
    for each in filter(contents.is_optimum, held):
        for session in contents.sessions_of(each).values():
            _runtime("onnxruntime").uninstrument(session)
    tokenizer = _tokenizing(model)[0] if contents.sentence_method(model) else None
    for each in (target, contents.generator_in(model), tokenizer):
        methods.forget(each)


def instrument_all(host: Host) -> Callable[[], None]:
    """Instrument each object as it is first used. Returns the undo."""

    def adopt(target: Any, entrance: type) -> None:
        _instrument(host, target, Options(automatic=True), entrance)

    def undo() -> None:
        if methods.Automatic.adopt is adopt:
            methods.Automatic.adopt = None
            methods.forget_automatic()

    methods.Automatic.adopt = adopt
    for module, kind, method in _ENTRANCES:
        wrapt.register_post_import_hook(functools.partial(_watch, kind, method), module)
    wrapt.register_post_import_hook(lambda _: stages.follow(), "transformers.generation.streamers")
    return undo


def _watch(kind: str, method: str, module: Any) -> None:
    try:
        methods.wrap(getattr(module, kind), method, adopts=True)
    except Exception:
        warn("%s.%s cannot be traced", kind, method, traceback=True)
