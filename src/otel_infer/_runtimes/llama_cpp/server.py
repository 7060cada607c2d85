"""Gives a request to llama-cpp-python's own server its caller's trace, and its time of arrival."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Final

import wrapt
from opentelemetry import context as context_api
from opentelemetry import propagate, trace

from otel_infer._runtimes.hooks import Args, Kwargs, Method
from otel_infer._util.log import warn

# A list, since each thread of a request has a copy of its variables.
_arrival: Final = ContextVar[list[int] | None]("otel_infer_arrival", default=None)


def take_arrival_ns() -> int:
    """Return when the server got the current request, or 0. Only its first completion waited."""
    arrival = _arrival.get()
    return arrival.pop() if arrival else 0


class _Middleware:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        arrival, context = _arrival.set([time.monotonic_ns()]), context_api.get_current()
        try:
            # Otherwise FastAPI's own instrumentation has made the request's span.
            if not trace.get_current_span().get_span_context().is_valid:
                pairs = scope.get("headers", ())
                headers = {key.decode("latin-1"): value.decode("latin-1") for key, value in pairs}
                context = propagate.extract(headers, context)
        except Exception:
            warn("a request's trace could not be read from its headers", traceback=True)
        token = context_api.attach(context)
        try:
            await self._app(scope, receive, send)
        finally:
            context_api.detach(token)
            _arrival.reset(arrival)


def instrument_new_servers() -> Callable[[], None]:
    """Add the middleware to each server that is made. Return the function that stops this."""
    is_active = [True]

    def create_app(create: Method, _: Any, args: Args, kwargs: Kwargs) -> Any:
        app = create(*args, **kwargs)
        if is_active:
            app.add_middleware(_Middleware)
        return app

    def on_import(module: Any) -> None:
        if hasattr(module, "create_app"):
            wrapt.wrap_function_wrapper(module, "create_app", create_app)

    wrapt.register_post_import_hook(on_import, "llama_cpp.server.app")
    return is_active.clear
