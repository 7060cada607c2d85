"""Makes a span the current one, and sees to it that it does not stay so by accident."""

import weakref
from contextvars import Token
from typing import Any, Final

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

# Contexts that were left behind and mended. Each may name a span that is left behind next.
# These references have no callback, in which a signal handler's exception would be lost.
_mended: Final[list["weakref.ref[Context]"]] = []


class Presence:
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
                self._mend(inside)
        self._inside = None

    def _mend(self, inside: Context) -> None:
        """A generator that is closed by another task, or out of turn, leaves `inside` current where
        we cannot reach. So it is changed in place, to name the span that is current outside it.
        """
        span = trace.get_current_span(inside)
        outer = trace.set_span_in_context(trace.get_current_span(self._outside), Context())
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
