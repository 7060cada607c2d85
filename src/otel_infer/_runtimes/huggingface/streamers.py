"""A thread does not inherit its request's context, but its streamer was made in the request."""

import functools
import weakref
from typing import Any, Final

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

# By id, since a subclass's `__hash__` and `__eq__` may fail, or take one streamer for another.
# The weak reference removes the entry when its streamer dies.
_made_in: Final[dict[int, tuple[Context, object]]] = {}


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
