"""Wrappers that make the spans around runs: a generation, a pipeline's call, its processing."""

import functools
import math
import time
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from types import GeneratorType
from typing import Any, Final

import wrapt
from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

from otel_infer._adapters import Generation, Stage, record_stage
from otel_infer._runtimes.huggingface import compat, introspection
from otel_infer._runtimes.huggingface.patching import Args, Call, Kwargs, TracedObject, Wrapper
from otel_infer._util.log import warn

PROVIDER: Final = "huggingface.transformers"

# The context in which each streamer was made, and a weak reference that removes the entry.
# By id, since a subclass's `__hash__` and `__eq__` may fail, or take one streamer for another.
_streamer_contexts: Final[dict[int, tuple[Context, object]]] = {}
# The id of the model that is generating, and its generation.
_current_generation: Final[ContextVar[tuple[int, Generation] | None]] = ContextVar(
    "otel_infer.generation", default=None
)
_within_a_call: Final[ContextVar[bool]] = ContextVar("otel_infer.huggingface", default=False)


@functools.cache
def patch_streamers() -> None:
    """Have streamers save their context, since the thread that feeds one inherits no trace."""
    from transformers.generation.streamers import TextStreamer

    wrapt.wrap_function_wrapper(TextStreamer, "__init__", _init_and_save_context)


def _init_and_save_context(init: Call, streamer: Any, args: Args, kwargs: Kwargs) -> None:
    init(*args, **kwargs)
    finalizer = weakref.ref(streamer, functools.partial(_streamer_contexts.pop, id(streamer)))
    _streamer_contexts[id(streamer)] = context_api.get_current(), finalizer


def _streamer_context(kwargs: Kwargs) -> Context | None:
    """Return the saved context of a call's streamer, or None if the call is already in a trace."""
    nested = kwargs.get("generate_kwargs")
    streamer = kwargs.get("streamer", nested.get("streamer") if type(nested) is dict else None)
    # Only once, since a streamer that is used again may serve another request.
    saved, _ = _streamer_contexts.pop(id(streamer), (None, None))
    return None if saved is None or trace.get_current_span().get_span_context().is_valid else saved


def wrap_generate(traced: TracedObject, entry_class: type | None = None) -> None:
    """Wrap a model's `generate` as a generation, and `GenerationMixin`'s to count its tokens.

    They differ for a model such as Whisper, whose own method calls the mixin's for each part.
    """
    from transformers.generation.utils import GenerationMixin

    patch_streamers()
    traced.wrap("generate", _generate, entry_class)
    traced.wrap("generate", _generate_and_decode, GenerationMixin)


def _generate(traced: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
    """Make the call within a new generation, unless its model is already generating."""
    before = _current_generation.get()
    if before is not None and before[0] == id(args[0]):
        return method(*args, **kwargs)
    try:
        generation = _new_generation(traced, args[0], kwargs)
    except Exception:
        warn("a generation of %r could not be traced", traced.name, traceback=True)
        generation = None
    if generation is None:
        return method(*args, **kwargs)
    try:
        _current_generation.set((id(args[0]), generation))
        with generation:
            return method(*args, **kwargs)
    finally:
        _current_generation.set(before)


def _new_generation(traced: TracedObject, model: Any, kwargs: Kwargs) -> Generation | None:
    if introspection.is_optimum(model):
        decoders = introspection.sessions_of(model)
        encoder = decoders.pop("encoder", None)
    else:
        from otel_infer._runtimes.torch.calls import is_within_a_call

        # Within a module's call the steps are that run's jobs.
        if is_within_a_call():
            return None
        if kwargs.get("cache_implementation") == "paged" and compat.is_recognised():
            return None  # Each of its prompts is a request to the engine, with a span of its own.
        decoders, encoder = {"": model}, introspection.encoder_of(model)
    context = _streamer_context(kwargs)
    encoder_ids = [] if encoder is None else [id(encoder)]
    decoder_ids = list(map(id, decoders.values()))
    return Generation(traced.name, PROVIDER, traced.host.route, context, encoder_ids, decoder_ids)


def _generate_and_decode(traced: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
    return _generate(traced, functools.partial(_decode, method), args, kwargs)


def _decode(method: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Make the call as a decoding phase of the current generation, and count its tokens."""
    current = _current_generation.get()
    if current is None or current[0] != id(args[0]) or current[1].is_decoding:
        return method(*args, **kwargs)
    generation, echoed = current[1], None
    try:
        try:
            generation.begin_decoding(1)
            echoed = _count_prompt(generation, args, kwargs)
        except Exception:
            warn("the tokens of a generation could not be counted", traceback=True)
        output = method(*args, **kwargs)
    finally:
        generation.end_decoding()
    if echoed is None:
        return output
    if args[0].config.is_encoder_decoder:
        # It puts a start token before a prompt that lacks one, which shows in the prefill's shape.
        shapes = generation.prefill_shapes
        if (shapes.get("decoder_input_ids") or shapes.get("input_ids") or (0,))[-1] == echoed + 1:
            echoed += 1
    shape = _shape_of(getattr(output, "sequences", output))
    if len(shape) == 2 and shape[1] >= echoed:
        generation.count_output(shape[0], shape[1] - echoed)
    return output


def _count_prompt(generation: Generation, args: Args, kwargs: Kwargs) -> int:
    """Count the input tokens, and return how many tokens of each output only echo the prompt."""
    model = args[0]
    inputs = args[1] if len(args) > 1 else kwargs.get("inputs")
    takes_tokens = model.main_input_name == "input_ids"
    tokens = _shape_of(inputs if takes_tokens and inputs is not None else kwargs.get("input_ids"))
    if len(prompt := tokens or _shape_of(kwargs.get("inputs_embeds"))) >= 2:
        generation.count_input(prompt[0], prompt[1])
    if model.config.is_encoder_decoder:
        return (_shape_of(kwargs.get("decoder_input_ids")) or (1,))[-1]
    config = args[2] if len(args) > 2 else kwargs.get("generation_config")
    default_chunk = getattr(config or model.generation_config, "prefill_chunk_size", None)
    if (chunk := kwargs.get("prefill_chunk_size", default_chunk)) and tokens:
        generation.begin_decoding(math.ceil(tokens[-1] / chunk))
    return tokens[-1] if tokens else int(not prompt)  # With no prompt, it starts from one token.


def _shape_of(value: Any) -> tuple[int, ...]:
    shape = getattr(value, "shape", ())
    return tuple(shape) if isinstance(shape, tuple) else ()


def call_wrapper(verb: str, ends_in_postprocessing: bool = False) -> Wrapper:
    """Return a wrapper that makes a stage of a call, and perhaps one of what follows its runs."""

    def wrapper(traced: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
        stage = Stage(
            f"{verb} {traced.name}", traced.host.route, _streamer_context(kwargs), traced.name
        )
        before = _within_a_call.get()
        try:
            _within_a_call.set(True)
            with stage:
                output = method(*args, **kwargs)
                if ends_in_postprocessing and stage.last_run_end_ns:
                    _record(traced, "postprocess", stage.last_run_end_ns)
                return output
        finally:
            _within_a_call.set(before)

    return wrapper


def processing_wrapper(verb: str, only_within_a_call: bool = False) -> Wrapper:
    """Return a wrapper that times a method that has no runs in it, such as `preprocess`."""

    def wrapper(traced: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
        if only_within_a_call and not _within_a_call.get():
            return method(*args, **kwargs)
        start_ns = time.monotonic_ns()
        try:
            output = method(*args, **kwargs)
        except BaseException as error:
            _record(traced, verb, start_ns, error)
            raise
        if type(output) is GeneratorType:  # A pipeline that cuts its input into chunks
            return _time_each_chunk(traced, verb, output)
        _record(traced, verb, start_ns)
        return output

    return wrapper


def _time_each_chunk(traced: TracedObject, verb: str, chunks: Iterator[Any]) -> Iterator[Any]:
    while True:
        start_ns = time.monotonic_ns()
        try:
            chunk = next(chunks)
        except StopIteration:
            return
        except BaseException as error:
            _record(traced, verb, start_ns, error)
            raise
        _record(traced, verb, start_ns)
        yield chunk


def _record(
    traced: TracedObject, verb: str, start_ns: int, error: BaseException | None = None
) -> None:
    end_ns = time.monotonic_ns()
    name = f"{verb} {traced.name}"
    record_stage(name, traced.host.route, start_ns, end_ns, error, verb == "preprocess")
