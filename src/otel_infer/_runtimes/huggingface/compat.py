"""The private names of transformers' continuous batching. No other module of ours knows them.

A manager has a queue of new requests, a router for their outputs, and a processor. The processor
has the scheduler, and the buffers that hold each batch. A request's tokens are only ever counted.
"""

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, NamedTuple

PACKAGE: Final = "transformers.generation.continuous_batching"
MANAGER: Final = "ContinuousBatchingManager"
FIRST_USES: Final = ("warmup", "start", "add_request")  # One of these comes before any work.
_CHILD: Final = "{}__child#{}"  # the id of a request's further sequence

# The methods that are wrapped, by the part that has them and then by what they do.
_METHODS: Final[dict[str, dict[str, tuple[str, ...]]]] = {
    "manager": {
        "make_processor": ("_get_batch_processor",),
        "step": ("_generation_step",),
        "exit": ("_fail_all_remaining_requests",),
        "stop": ("stop", "destroy"),
    },
    "router": {"deliver": ("deliver_batch",), "fail": ("fail_and_deliver",)},
    "processor": {"set_up": ("warmup",), "schedule": ("prepare_next_batch",)},
    "scheduler": {"enqueue": ("add_waiting_request",), "cancel": ("clear_cancelled_requests",)},
    "buffers": {"collect": ("prepare_batch_update",)},
}
# Where each class is, the part that it plays, and what else is read from it.
_CLASSES: Final = (
    ("continuous_api", MANAGER, "manager", ("is_running",)),
    ("continuous_api", "OutputRouter", "router", ()),
    ("continuous_api", "ContinuousBatchProcessor", "processor", ()),
    ("scheduler", "Scheduler", "scheduler", ()),
    ("input_outputs", "ContinuousBatchingAsyncIOs", "buffers", ()),
    ("requests", "FutureRequestState", "", ("state", "query_length")),
    ("requests", "GenerationOutput", "", ("is_finished", "generated_tokens")),
    ("requests", "RequestState", "", ("num_children", "position_offset", "max_new_tokens")),
    ("requests", "RequestState", "", ("initial_tokens", "remaining_prefill_tokens")),
)


@functools.cache
def is_recognised() -> bool:
    """Say whether this version has every class, method and field that is named here."""
    for module, name, part, others in _CLASSES:
        try:
            cls = getattr(importlib.import_module(f"{PACKAGE}.{module}"), name)
        except (ImportError, AttributeError):
            return False
        methods = (method for methods in _METHODS.get(part, {}).values() for method in methods)
        if not {*dir(cls), *getattr(cls, "__dataclass_fields__", ())} >= {*methods, *others}:
            return False
    return True


def methods_of(part: str) -> Iterator[tuple[str, str]]:
    """Yield each method to wrap, with the word for what it does."""
    return ((method, verb) for verb, methods in _METHODS[part].items() for method in methods)


def parts_of_manager(manager: Any) -> dict[str, Any]:
    parts, processor = (
        {"manager": manager, "router": manager.output_router},
        manager.batch_processor,
    )
    return parts if processor is None else parts | parts_of_processor(processor)


def parts_of_processor(processor: Any) -> dict[str, Any]:
    parts = {"processor": processor, "scheduler": processor.scheduler}
    return parts | (
        {"buffers": processor.inputs_and_outputs} if processor.use_async_batching else {}
    )


def wrap_submission(manager: Any, wrapper: Callable[..., None]) -> None:
    """Wrap the call that hands a new request, which by then has its id, to the engine's thread."""
    queue = manager.input_queue
    queue.put = functools.partial(wrapper, queue.put)


def is_pipelined(manager: Any) -> bool:
    """Say whether it launches each step before it collects the one before."""
    return bool(manager.continuous_batching_config.use_async_batching)


def can_step(manager: Any) -> bool:
    """Say whether it still has its processor, which a `stop` that does not block takes away."""
    return manager.batch_processor is not None


def waits_in_step(manager: Any) -> bool:
    """Say whether a step that is not pipelined waits for the device, as it does not for MPS."""
    return manager.batch_processor.inputs_and_outputs.compute_stream is not None


class Submission(NamedTuple):
    ids: list[str]  # of its sequences. The first is the request's own.
    prompt_tokens: int
    max_new_tokens: int | None


def submission(state: Any) -> Submission:
    children = [_CHILD.format(state.request_id, number) for number in range(state.num_children)]
    return Submission(
        [state.request_id, *children], len(state.initial_tokens), state.max_new_tokens
    )


def id_of(state: Any) -> str:
    return state.request_id  # type: ignore[no-any-return]


def length_of(state: Any) -> int:
    """Count a sequence's tokens. After a preemption, its prompt includes what it had written."""
    return len(state.initial_tokens) + len(state.generated_tokens)


def finished(outputs: Iterable[Any]) -> Iterator[tuple[str, int]]:
    """Yield the id of each sequence that is complete, and how many tokens it has written."""
    return ((one.request_id, len(one.generated_tokens)) for one in outputs if one.is_finished())


def batch_of(manager: Any) -> Iterator[tuple[str, int, int, int]]:
    """Describe each sequence in the batch that is about to run.

    That is its id, and how many of its tokens are cached, are computed now, and are left for later.
    """
    buffers = manager.batch_processor.inputs_and_outputs
    if is_pipelined(manager):
        buffers = buffers.io_pairs[buffers.current_pair].host_io
    for entry in buffers.requests_in_batch:
        state, count = entry.state, entry.query_length
        left = len(state.remaining_prefill_tokens)
        yield state.request_id, state.position_offset - count, count, left
