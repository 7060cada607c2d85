"""Makes a call of `generate` one span. It counts tokens from shapes, and reads no value."""

import functools
import math
from contextvars import ContextVar
from typing import Any, Final

from otel_infer._adapters import Generation
from otel_infer._runtimes.huggingface import contents, methods, streamers
from otel_infer._runtimes.huggingface.methods import Call, Traced
from otel_infer._util.log import warn

_PROVIDER: Final = "huggingface.transformers"

# The id of the model that is generating, and its generation.
_under_way: Final[ContextVar[tuple[int, Generation] | None]] = ContextVar(
    "otel_infer.generation", default=None
)


def trace_generate(traced: Traced, outermost: type | None) -> None:
    """A model such as Whisper has its own `generate`, which calls the usual one for each part."""
    from transformers.generation.utils import GenerationMixin

    streamers.follow()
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
    context = streamers.context_of(kwargs)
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
