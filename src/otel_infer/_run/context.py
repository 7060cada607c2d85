"""Makes a run and its span current, and sees to it that they do not stay so by accident."""

import weakref
from contextvars import ContextVar, Token
from typing import Any, Final

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

current_run: Final[ContextVar[Any]] = ContextVar("otel_infer.run", default=None)
current_stage: Final[ContextVar[Any]] = ContextVar("otel_infer.stage", default=None)

# Contexts that were left behind and mended. Each may name a span that is left behind next.
# These references have no callback, in which a signal handler's exception would be lost.
_mended: Final[list["weakref.ref[Context]"]] = []


class ContextAttachment:
    """`enter`, then `leave`. That may be repeated, and may follow an `enter` that was cut short."""

    __slots__ = ("_inside", "_outside", "_token")

    def __init__(self, span: trace.Span, outside: Context, base: Context | None = None) -> None:
        """All but the span is as in `base`, or else as it is `outside`."""
        self._outside = outside
        base = outside if base is None else base
        self._inside: Context | None = trace.set_span_in_context(span, base)
        self._token: Any = None

    def enter(self) -> None:
        self._token = context_api.attach(self._inside)  # type: ignore[arg-type]

    def leave(self) -> None:
        inside, token, self._token = self._inside, self._token, None
        if inside is None:
            return
        if token is not None and type(token) is not Token:
            context_api.detach(token)  # Another vendor keeps the context in its own way.
        else:
            was_innermost = context_api.get_current() is inside
            if not (restore(token) and was_innermost):
                mend(inside, self._outside)
        self._inside = None


def mend(inside: Context, outside: Context | None) -> None:
    """Change a context in place, so that it names the span that is current outside it.

    A generator that is closed by another task, or out of turn, leaves it current where we cannot
    reach.
    """
    span = trace.get_current_span(inside)
    outer = trace.set_span_in_context(trace.get_current_span(outside or Context()), Context())
    _mended[:] = [weakref.ref(inside), *(each for each in _mended.copy() if each() is not None)]
    for reference in _mended.copy():
        if (stale := reference()) is not None and trace.get_current_span(stale) is span:
            dict.update(stale, outer)


def restore(token: Token[Any] | None) -> bool:
    """False if it is of another context. `context.detach` would swallow a handler's exception."""
    try:
        if token is not None:
            token.var.reset(token)
    except ValueError as error:
        if "different Context" not in str(error):
            raise
        return False
    return token is not None
