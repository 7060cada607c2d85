"""Carries a request's trace context from vLLM's front end to its scheduler, in its headers."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Final

import wrapt
from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_infer._runtimes.vllm import compat
from otel_infer._util.log import warn
from otel_infer._util.otel_compat import SUPPRESS_KEY

_W3C: Final = TraceContextTextMapPropagator()  # vLLM keeps no other headers.
_SUPPRESSED: Final = "otel-infer-suppressed"
# Not the current context, which a forked engine has from whoever started it.
_ROOT: Final = trace.set_span_in_context(trace.INVALID_SPAN, Context())
_NOT_JOINED: Final = "vLLM's requests cannot join their callers' traces"

_withheld: Final[ContextVar[Mapping[str, str] | None]] = ContextVar("headers", default=None)


def context_of(headers: Mapping[str, str] | None) -> Context:
    """Return the context for the span of a request with these headers."""
    if not headers:
        return _ROOT
    if _SUPPRESSED in headers:
        return context_api.set_value(SUPPRESS_KEY, True, _ROOT)
    return _W3C.extract(headers, _ROOT)


def patch_front_end() -> None:
    """Patch each of the front end's classes if it is imported, which a worker has no need to do."""
    for cls, patch in ((compat.INPUTS, _patch_inputs), (compat.ASYNC_ENGINE, _patch_async_engine)):
        wrapt.register_post_import_hook(functools.partial(_apply, cls, patch), cls.module)


def _apply(cls: compat.Class, patch: Callable[[Any, str], None], module: object) -> None:
    try:
        patch(cls.load(), *cls.members)
    except Exception:
        warn(_NOT_JOINED, traceback=True)


def _patch_inputs(cls: Any, method: str) -> None:
    """Give each request its headers, at a point that both engines reach in the caller's context."""

    def with_headers(call: Any, instance: object, args: Any, kwargs: Any) -> Any:
        try:
            request = args[0] if args else kwargs["request"]
            headers = dict(getattr(request, compat.HEADERS) or _withheld.get() or ())
            if not headers:
                _W3C.inject(headers)
            if context_api.get_value(SUPPRESS_KEY):
                headers[_SUPPRESSED] = "true"
            if headers:
                setattr(request, compat.HEADERS, headers)
        except Exception:
            warn(_NOT_JOINED, traceback=True)
        return call(*args, **kwargs)

    wrapt.wrap_function_wrapper(cls, method, with_headers)


def _patch_async_engine(cls: Any, method: str) -> None:
    """Take the headers past the check that drops them, with a warning, if vLLM traces nothing."""
    add_request = getattr(cls, method)
    position = list(inspect.signature(add_request).parameters).index(compat.HEADERS) - 1
    if not inspect.iscoroutinefunction(add_request):
        raise TypeError(f"{method} is no coroutine")

    @functools.wraps(add_request)
    async def withholding_headers(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        headers = None
        try:
            if not compat.has_own_tracing(engine):
                headers = kwargs.pop(compat.HEADERS, None)
                if len(args) > position:
                    headers, args = args[position], (*args[:position], None, *args[position + 1 :])
        except Exception:
            warn(_NOT_JOINED, traceback=True)
        token = _withheld.set(headers)
        try:
            return await add_request(engine, *args, **kwargs)
        finally:
            _withheld.reset(token)

    setattr(cls, method, withholding_headers)
