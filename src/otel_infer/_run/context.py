"""Makes a run and its span current, and sees to it that they do not stay so by accident."""

import weakref
from contextvars import ContextVar, Token
from typing import Any, Final

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

current_run: Final[ContextVar[Any]] = ContextVar("otel_infer.run", default=None)
current_stage: Final[ContextVar[Any]] = ContextVar("otel_infer.stage", default=None)

# Contexts that were repaired. Each may now name a span that is left behind next.
# These references have no callback, in which a signal handler's exception would be lost.
_repaired: Final[list["weakref.ref[Context]"]] = []


class ContextAttachment:
    """Makes a span current, from `enter` until `leave`.

    `leave` may be repeated, and may follow an `enter` that a signal handler cut short.
    """

    __slots__ = ("_inner_context", "_outer_context", "_token")

    def __init__(self, span: trace.Span, outer: Context, base: Context | None = None) -> None:
        """The new context is `base`, or else `outer`, with the span in it."""
        self._outer_context = outer
        base = outer if base is None else base
        self._inner_context: Context | None = trace.set_span_in_context(span, base)
        self._token: Any = None

    def enter(self) -> None:
        self._token = context_api.attach(self._inner_context)  # type: ignore[arg-type]

    def leave(self) -> None:
        inner, token, self._token = self._inner_context, self._token, None
        if inner is None:
            return
        if token is not None and type(token) is not Token:
            context_api.detach(token)  # Another vendor keeps the context in its own way.
        else:
            was_innermost = context_api.get_current() is inner
            if not (reset_variable(token) and was_innermost):
                repair_context(inner, self._outer_context)
        self._inner_context = None


def repair_context(inner: Context, outer: Context | None) -> None:
    """Change `inner` in place, so that it names the span that is current in `outer`.

    A generator that is closed by another task, or out of turn, leaves `inner` current somewhere
    that we cannot reach.
    """
    span = trace.get_current_span(inner)
    replacement = trace.set_span_in_context(trace.get_current_span(outer or Context()), Context())
    _repaired[:] = [weakref.ref(inner), *(ref for ref in _repaired.copy() if ref() is not None)]
    for reference in _repaired.copy():
        if (stale := reference()) is not None and trace.get_current_span(stale) is span:
            dict.update(stale, replacement)


def reset_variable(token: Token[Any] | None) -> bool:
    """Reset a token's variable. Return False if there is no token, or it is another context's.

    This replaces `context.detach`, which would swallow a signal handler's exception.
    """
    try:
        if token is not None:
            token.var.reset(token)
    except ValueError as error:
        if "different Context" not in str(error):
            raise
        return False
    return token is not None
