"""Instruments the models inside a Hugging Face object, with the adapters of their runtimes."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final

import wrapt

from otel_infer._adapters import Host, Options
from otel_infer._runtimes.huggingface import batching, introspection, patching, stages
from otel_infer._runtimes.huggingface.introspection import is_module, is_optimum, is_pipeline
from otel_infer._runtimes.huggingface.patching import Args, Call, Kwargs, TracedObject
from otel_infer._util.log import warn

# Where zero-code mode first meets an object: a module, a class in it, and a method.
_ENTRY_METHODS: Final = (
    ("transformers.generation.utils", "GenerationMixin", "generate"),
    ("transformers.models.whisper.generation_whisper", "WhisperGenerationMixin", "generate"),
    ("transformers.pipelines.base", "Pipeline", "__call__"),
    ("sentence_transformers", "SentenceTransformer", "encode"),
    ("sentence_transformers", "CrossEncoder", "predict"),
)


@functools.cache
def _adapter(runtime: str) -> Any:
    """Import an adapter only when it is needed, since that imports its runtime."""
    return importlib.import_module(f"otel_infer._runtimes.{runtime}.adapter")


def accepts(target: object) -> bool:
    if is_pipeline(target) or introspection.sentence_method(target) or is_optimum(target):
        return True
    return introspection.generator_in(target) is not None


def instrument(host: Host, target: Any, options: Options, entry_class: type | None = None) -> None:
    """Trace the target. `entry_class` owns the method in which zero-code mode has met it."""
    model = target.model if is_pipeline(target) else target
    name = options.name or introspection.default_name(model, host.names)
    name = name or _adapter("torch").distinct_name(host, model)  # which its runs have too
    named = replace(options, name=name)
    if is_pipeline(target):
        _instrument_model(host, model, named, name)
        traced = TracedObject(target, host, name, options.automatic)
        traced.wrap("__call__", stages.call_wrapper("pipeline"), entry_class)
        for method in ("preprocess", "postprocess"):
            traced.wrap(method, stages.processing_wrapper(method))
    elif verb := introspection.sentence_method(target):
        _instrument_sentence_model(host, target, named, verb, entry_class)
    elif options.automatic:  # Its runtime's adapter finds the runs by itself.
        stages.wrap_generate(TracedObject(target, host, name, automatic=True), entry_class)
    else:
        # A module's runs are named after its class, as they are for any other module.
        _instrument_model(host, model, named if is_optimum(model) else options, name)


def _instrument_model(host: Host, model: Any, options: Options, name: str) -> None:
    generator = introspection.generator_in(model)
    if is_optimum(model):
        for part, session in introspection.sessions_of(model).items():
            part_options = replace(options, name=f"{name}/{part}" if part else name)
            _adapter("onnxruntime").instrument(host, session, part_options)
    elif is_module(model):
        parts = {} if generator is None else {"": generator}
        if generator is not None and (encoder := introspection.encoder_of(generator)) is not None:
            parts["/encoder"] = encoder
        _adapter("torch").instrument(host, model, options, parts)
    else:
        raise TypeError(f"cannot instrument a pipeline of a {type(model).__qualname__}")
    if generator is not None and not (options.automatic and patching.is_traced_manually(generator)):
        traced = TracedObject(generator, host, name, options.automatic, options.version)
        stages.wrap_generate(traced)
        batching.patch_managers()


def _instrument_sentence_model(
    host: Host, model: Any, options: Options, verb: str, entry_class: type | None
) -> None:
    # Before version 6, a CrossEncoder calls the model inside it, and not itself.
    inner = model._modules.get("model")
    _adapter("torch").instrument(host, model, options, {} if inner is None else {"": inner})
    for onnx_model in introspection.optimum_models_in(model):
        name = f"{options.name}/onnx"
        _instrument_model(
            host, onnx_model, Options(automatic=options.automatic, version=options.version), name
        )
    traced = TracedObject(model, host, str(options.name), options.automatic)
    traced.wrap(verb, stages.call_wrapper(verb, ends_in_postprocessing=True), entry_class)
    traced.wrap("forward", _forward_as_run)
    tokenizer, method = introspection.tokenizer_of(model)
    if tokenizer is not model:
        traced = TracedObject(tokenizer, host, traced.name, options.automatic)
    traced.wrap(method, stages.processing_wrapper("preprocess", only_within_a_call=True))


def _forward_as_run(traced: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
    """Make a run of `forward`, which version 5.1 calls directly and not through the module."""
    forward = functools.partial(method, args[0])
    return _adapter("torch").call_as_run(args[0], forward, args[1:], kwargs)


def uninstrument(target: Any) -> None:
    model = target.model if is_pipeline(target) else target
    optimum_models = [model] if is_optimum(model) else []
    if is_module(model):
        _adapter("torch").uninstrument(model)
    if introspection.sentence_method(model):
        optimum_models = introspection.optimum_models_in(model)
        patching.unregister(introspection.tokenizer_of(model)[0])
    for optimum_model in optimum_models:
        for session in introspection.sessions_of(optimum_model).values():
            _adapter("onnxruntime").uninstrument(session)
    patching.unregister(target)
    patching.unregister(introspection.generator_in(model))


def instrument_all(host: Host) -> Callable[[], None]:
    """Instrument each object as it is first used, and return a function that undoes this."""

    def auto_instrument(target: Any, entry_class: type | None) -> None:
        instrument(host, target, Options(automatic=True), entry_class)

    def undo() -> None:
        if patching.auto_instrument is auto_instrument:
            patching.auto_instrument = None
            patching.unregister_automatic()

    patching.auto_instrument = auto_instrument
    for module, class_name, method in _ENTRY_METHODS:
        wrapt.register_post_import_hook(functools.partial(_patch_entry, class_name, method), module)
    streamers = "transformers.generation.streamers"
    wrapt.register_post_import_hook(lambda _: stages.patch_streamers(), streamers)
    batching.patch_managers()
    return undo


def _patch_entry(class_name: str, method: str, module: Any) -> None:
    try:
        patching.patch_entry_method(getattr(module, class_name), method)
    except Exception:
        warn("%s.%s cannot be traced", class_name, method, traceback=True)
