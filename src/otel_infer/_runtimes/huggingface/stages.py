"""The spans around a model's runs: a generation, a pipeline's call, and their processing."""

import functools
import math
import time
import weakref
from collections.abc import Generator, Iterator
from contextvars import ContextVar
from types import GeneratorType
from typing import Any, Final

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

from otel_infer._adapters import Generation, Stage
from otel_infer._runtimes.huggingface import contents, methods
from otel_infer._runtimes.huggingface.methods import Around, Call, Traced
from otel_infer._util.log import warn

# By id, since a subclass's `__hash__` and `__eq__` may fail, or take one streamer for another.
# The weak reference removes the entry when its streamer dies.
_made_in: Final[dict[int, tuple[Context, object]]] = {}
_PROVIDER: Final = "huggingface.transformers"

# The id of the model that is generating, and its generation.
_under_way: Final[ContextVar[tuple[int, Generation] | None]] = ContextVar(
    "otel_infer.generation", default=None
)
_within_a_call: Final[ContextVar[bool]] = ContextVar("otel_infer.huggingface", default=False)


@functools.cache
def follow() -> None:
    from transformers.generation.streamers import TextStreamer

    make = TextStreamer.__init__

    @functools.wraps(make)
    def make_and_note(streamer: Any, *args: Any, **kwargs: Any) -> None:
        make(streamer, *args, **kwargs)
        watch = weakref.ref(streamer, functools.partial(_made_in.pop, id(streamer)))
        _made_in[id(streamer)] = context_api.get_current(), watch

    TextStreamer.__init__ = make_and_note


def context_of(keywords: dict[str, Any]) -> Context | None:
    """That of the streamer among a call's arguments, unless the call is in a trace of its own."""
    passed_on = keywords.get("generate_kwargs")
    streamer = keywords.get(
        "streamer", passed_on.get("streamer") if type(passed_on) is dict else None
    )
    # Only once, since a streamer that is used again may serve another request.
    noted, _ = _made_in.pop(id(streamer), (None, None))
    return None if trace.get_current_span().get_span_context().is_valid else noted


def trace_generate(traced: Traced, outermost: type | None) -> None:
    """A model such as Whisper has its own `generate`, which calls the usual one for each part."""
    from transformers.generation.utils import GenerationMixin

    follow()
    methods.put_around(traced, outermost, "generate", _generate)
    methods.put_around(traced, GenerationMixin, "generate", _generate_and_decode)


def _generate(traced: Traced, method: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    before = _under_way.get()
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
        _under_way.set((id(args[0]), generation))
        with generation:
            return method(*args, **kwargs)
    finally:
        _under_way.set(before)


def _new_generation(traced: Traced, model: Any, kwargs: dict[str, Any]) -> Generation | None:
    if contents.is_optimum(model):
        decoders = contents.sessions_of(model)
        encoder = decoders.pop("encoder", None)
    else:
        from otel_infer._runtimes.torch.calls import is_within_a_call

        # Within a module's call the steps are that run's jobs.
        if is_within_a_call():
            return None
        decoders, encoder = {"": model}, contents.encoder_of(model)
    context = context_of(kwargs)
    encoders, ids = [] if encoder is None else [id(encoder)], list(map(id, decoders.values()))
    return Generation(traced.name, _PROVIDER, traced.host.route, context, encoders, ids)


def _generate_and_decode(
    traced: Traced, method: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    return _generate(traced, functools.partial(_decode, method), args, kwargs)


def _decode(method: Call, /, *args: Any, **kwargs: Any) -> Any:
    under_way = _under_way.get()
    if under_way is None or under_way[0] != id(args[0]) or under_way[1].is_decoding:
        return method(*args, **kwargs)
    generation, echoed = under_way[1], None
    try:
        try:
            generation.begin_decoding(1)
            echoed = _read_prompt(generation, args, kwargs)
        except Exception:
            warn("the tokens of a generation could not be counted", traceback=True)
        output = method(*args, **kwargs)
    finally:
        generation.end_decoding()
    if echoed is not None and args[0].config.is_encoder_decoder:
        # It puts a start token before a prompt that lacks one, which shows in the prefill's shape.
        fed = generation.prefill_shapes
        echoed += (fed.get("decoder_input_ids") or fed.get("input_ids") or (0,))[-1] == echoed + 1
    shape = _shape_of(getattr(output, "sequences", output))
    if echoed is not None and len(shape) == 2 and shape[1] >= echoed:
        generation.count_output(shape[0], shape[1] - echoed)
    return output


def _read_prompt(generation: Generation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Returns how many tokens of each output are not generated, but echo what was given."""
    model, *given = args
    first = given[0] if given else kwargs.get("inputs")
    takes_tokens = model.main_input_name == "input_ids"
    tokens = _shape_of(first if takes_tokens and first is not None else kwargs.get("input_ids"))
    if len(prompt := tokens or _shape_of(kwargs.get("inputs_embeds"))) >= 2:
        generation.count_input(prompt[0], prompt[1])
    if model.config.is_encoder_decoder:
        return (_shape_of(kwargs.get("decoder_input_ids")) or (1,))[-1]
    config = (given[1] if len(given) > 1 else kwargs.get("generation_config")) or (
        model.generation_config
    )
    chunk = kwargs.get("prefill_chunk_size", getattr(config, "prefill_chunk_size", None))
    if chunk and tokens:
        generation.begin_decoding(math.ceil(tokens[-1] / chunk))
    return tokens[-1] if tokens else int(not prompt)  # With no prompt, it starts from one token.


def _shape_of(value: Any) -> tuple[int, ...]:
    shape = getattr(value, "shape", ())
    return tuple(shape) if isinstance(shape, tuple) else ()


def whole_call(verb: str, ends_by_postprocessing: bool) -> Around:
    """With `ends_by_postprocessing`, that is what the time after the last run is taken for."""

    def around(traced: Traced, method: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stage = Stage(f"{verb} {traced.name}", traced.host.route, context_of(kwargs))
        before = _within_a_call.get()
        try:
            _within_a_call.set(True)
            with stage:
                output = method(*args, **kwargs)
                if ends_by_postprocessing and stage.last_run_end_ns:
                    _record(traced, "postprocess", stage.last_run_end_ns)
                return output
        finally:
            _within_a_call.set(before)

    return around


def step(verb: str, only_within_a_call: bool = False) -> Around:
    def around(traced: Traced, method: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if only_within_a_call and not _within_a_call.get():
            return method(*args, **kwargs)
        start_ns = time.monotonic_ns()
        try:
            output = method(*args, **kwargs)
        except BaseException as error:
            _record(traced, verb, start_ns, error)
            raise
        if type(output) is GeneratorType:  # A pipeline that cuts its input into chunks
            return _timing_each(traced, verb, output)
        _record(traced, verb, start_ns)
        return output

    return around


def _timing_each(traced: Traced, verb: str, chunks: Generator[Any, None, None]) -> Iterator[Any]:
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


def _record(traced: Traced, verb: str, start_ns: int, error: BaseException | None = None) -> None:
    end_ns = time.monotonic_ns()
    Stage(f"{verb} {traced.name}", traced.host.route).record(start_ns, end_ns, error)
