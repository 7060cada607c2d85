"""A thread does not inherit its request's context, but its streamer was made in the request."""

import functools
import weakref
from collections.abc import Hashable
from typing import Any, Final

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

_made_in: Final[weakref.WeakKeyDictionary[Any, Context]] = weakref.WeakKeyDictionary()


@functools.cache
def follow() -> None:
    from transformers.generation.streamers import TextStreamer

    make = TextStreamer.__init__

    @functools.wraps(make)
    def make_and_note(streamer: Any, *args: Any, **kwargs: Any) -> None:
        make(streamer, *args, **kwargs)
        if isinstance(streamer, Hashable):
            _made_in[streamer] = context_api.get_current()

    TextStreamer.__init__ = make_and_note


def context_of(keywords: dict[str, Any]) -> Context | None:
    """That of the streamer among a call's arguments, unless the call is in a trace of its own."""
    passed_on = keywords.get("generate_kwargs")
    streamer = keywords.get(
        "streamer", passed_on.get("streamer") if type(passed_on) is dict else None
    )
    # Only once, since a streamer that is used again may serve another request.
    is_known = isinstance(streamer, Hashable) and streamer in _made_in
    noted = _made_in.pop(streamer, None) if is_known else None
    return None if trace.get_current_span().get_span_context().is_valid else noted
