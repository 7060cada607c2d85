"""Every private name of OpenTelemetry's that we rely on. Each has a way to go on without it.

The SDK is imported only where it is needed, since that fails if one of its variables is bad.
"""

import sys
from collections.abc import Callable, Iterator, Sized
from contextvars import ContextVar, Token
from types import MethodType, SimpleNamespace
from typing import Any, Final, NamedTuple

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

# An object, a member's name, and the value that it must still have. See `core.guards_hold`.
Guard = tuple[Any, str, object]
NEVER_HOLDS: Final[Guard] = ({}, "", None)

SUPPRESS_KEY: Final[str] = getattr(
    context_api, "_SUPPRESS_INSTRUMENTATION_KEY", "suppress_instrumentation"
)


def suppress_instrumentation() -> Token[Context]:
    """Attach a context in which instrumented libraries, ours included, make no spans."""
    return context_api.attach(context_api.set_value(SUPPRESS_KEY, True))


def guard_global_provider(signal: str) -> Guard:
    """Return a guard that fails once the global "trace" or "metrics" provider is set.

    Asking the API reads the environment, which would cost each run more.
    """
    module, name = (trace, "_TRACER_PROVIDER")
    if signal == "metrics":
        from opentelemetry import metrics

        module, name = getattr(metrics, "_internal", metrics), "_METER_PROVIDER"
    return (vars(module), name, vars(module)[name]) if name in vars(module) else NEVER_HOLDS


class ContextLayout(NamedTuple):
    """Where the C core finds the current span, and that span's context."""

    variable: ContextVar[Context]
    span_key: str
    span_types: tuple[type, ...]  # of which the first has a start
    span_field: str
    start_field: str


def context_layout() -> ContextLayout | None:
    """Return None if another vendor keeps the context, or spans are laid out in a new way."""
    from opentelemetry.sdk import trace as sdk

    fields = 1, 2, True, trace.TraceFlags(1), trace.TraceState()
    span = trace.NonRecordingSpan(own := trace.SpanContext(*fields))
    context_api.detach(token := context_api.attach(context_api.get_current()))
    if type(token) is not Token or vars(span).get("_context") is not own or own != (*fields, True):
        return None
    (key,) = trace.set_span_in_context(span, Context())
    kinds = getattr(sdk, "_Span", trace.NonRecordingSpan), trace.NonRecordingSpan
    return ContextLayout(token.var, key, kinds, "_context", "_start_time")


def move_start(span: trace.Span, given_ns: int, wanted_ns: int) -> None:
    """Move the start of one of the SDK's spans, which the API cannot do. Others keep theirs."""
    if (state := getattr(span, "__dict__", {})).get("_start_time") == given_ns:
        state["_start_time"] = wanted_ns


def replace_processor(span: trace.Span, expected: object, substitute: object) -> None:
    """Have one of the SDK's spans end in another processor, if it has the expected one."""
    if (state := getattr(span, "__dict__", {})).get("_span_processor") is expected:
        state["_span_processor"] = substitute


def span_limits_of(provider: object) -> Any:
    return getattr(provider, "_span_limits", None)


def enable(provider: Any) -> None:
    """Make a new provider ignore OTEL_SDK_DISABLED."""
    provider._disabled = False


def sampling_bounds(sampler: Any) -> tuple[int | None, ...] | None:
    """Return the highest trace id, by its low 64 bits, that one of the SDK's own samplers keeps.

    There is one for a root, and one for each kind of parent: remote and then local, each sampled
    and then not. None within the result keeps nothing. The result is None for any other sampler.
    """
    from opentelemetry.sdk.trace import sampling

    roles = ["_root"]
    roles += [f"_{at}_parent_{no}sampled" for at in ("remote", "local") for no in ("", "not_")]
    is_parent_based = type(sampler).should_sample is sampling.ParentBased.should_sample
    bounds: list[int | None] = []
    for rule in [getattr(sampler, role, None) if is_parent_based else sampler for role in roles]:
        if not (guard_methods(rule, "should_sample") and guard_methods(sampler, "should_sample")):
            return None
        if isinstance(rule, sampling.TraceIdRatioBased):
            bounds.append(rule.bound - 1 if rule.bound else None)
        elif isinstance(rule, sampling.StaticSampler):
            decision = rule.should_sample(None, 1, "").decision
            if decision is sampling.Decision.RECORD_ONLY:
                return None
            bounds.append(2**64 - 1 if decision is sampling.Decision.RECORD_AND_SAMPLE else None)
        else:
            return None
    return tuple(bounds)


def guard_methods(owner: object, *names: str) -> list[Guard]:
    """Return guards that fail once one of these methods is patched, or none if one already is."""
    guards: list[Guard] = []
    for name in names:
        found = getattr(owner, name, None)
        function = found.__func__ if type(found) is MethodType else found
        # A wrapper can copy all but the globals, and a proxy all but the type.
        is_function = type(function) is type(guard_methods)
        home = getattr(function, "__globals__", {}).get("__name__", "") if is_function else ""
        if not home.startswith(("opentelemetry.sdk.", "opentelemetry.exporter.")):
            return []
        guards.append((owner, name, function))
    return guards


def guard_processors(tracer: object) -> list[Guard]:
    """Return a guard that fails once the processors of one of the SDK's tracers change."""
    holder = getattr(tracer, "span_processor", None)
    listed = getattr(holder, "_span_processors", None)
    return [] if listed is None else [(holder, "_span_processors", listed)]


def processors_in(holder: object) -> tuple[Any, ...]:
    """Return the processors within a provider's multi-processor, or else the processor itself."""
    return tuple(getattr(holder, "_span_processors", (holder,)))


def guard_tracer(tracer: Any) -> list[Guard]:
    """Return guards for all that stands between a tracer and its processors, if it is the SDK's."""
    from opentelemetry.sdk import trace as sdk

    parts = [
        guard_methods(tracer, "start_span"),
        guard_methods(tracer.span_processor, "on_start", "_on_ending", "on_end"),
        guard_methods(getattr(sdk, "_Span", sdk.Span), "start", "end"),
    ]
    if (config := getattr(tracer, "_tracer_config", None)) is not None:
        is_enabled = getattr(config, "is_enabled", False)
        parts.append([(tracer, "_tracer_config", config)] if is_enabled else [])
    return _all_or_none(parts)


def _guard_value(owner: object, name: str, value: object) -> list[Guard]:
    return [(owner, name, value)] if getattr(owner, name, None) is value else []


def _all_or_none(parts: list[list[Guard]]) -> list[Guard]:
    return [guard for part in parts for guard in part] if all(parts) else []


def exporter_of(processor: object) -> Any:
    return getattr(processor, "span_exporter", None)


def guard_batching(processor: Any) -> list[Guard]:
    """Return guards for a BatchSpanProcessor and its exporter, if they run unpatched."""
    batching, exporter = getattr(processor, "_batch_processor", None), exporter_of(processor)
    parts: list[list[Guard]] = [
        guard_methods(processor, "on_start", "_on_ending", "on_end"),
        guard_methods(batching, "emit"),
        guard_methods(exporter, "export"),
        _guard_value(batching, "_exporter", exporter),
        _guard_value(exporter, "_shutdown", False),
    ]
    return _all_or_none(parts)


class HttpTarget(NamedTuple):
    url: str
    headers: dict[str, str]
    seconds: float
    compression: str
    verify: bool | str
    identity: str | tuple[str, str] | None
    max_bytes: int | None


def http_target(exporter: Any) -> HttpTarget | None:
    """Read where the SDK's HTTP exporter sends. None if it has a session of the program's."""
    import requests

    try:
        if (client := getattr(exporter, "_client", None)) is None:  # as in SDK 1.40
            client = holder = exporter
            verify, identity = exporter._certificate_file, exporter._client_cert
            is_patched = not guard_methods(exporter, "_export")
        else:
            holder = client._transport
            verify, identity = holder._session.verify, holder._session.cert
            is_patched = not (guard_methods(client, "export") and guard_methods(holder, "request"))
        # Whoever else refers to the session may change it at any time.
        plain = SimpleNamespace(_session=requests.Session())
        if is_patched or sys.getrefcount(holder._session) > sys.getrefcount(plain._session):
            return None
        headers = {name.lower(): value for name, value in client._headers.items()}
        if not _is_default_session(holder._session, plain._session, {*headers, "content-type"}):
            return None
        sending = client._endpoint, headers, client._timeout, client._compression.value
        return HttpTarget(*sending, verify, identity, getattr(exporter, "_max_request_size", None))
    except AttributeError:
        return None


def _is_default_session(session: Any, plain: Any, own_headers: set[str]) -> bool:
    """Say whether a `requests` session differs from a new one only in what the exporter set."""

    def described(one: Any) -> tuple[object, ...]:
        ignored = {*own_headers, "user-agent", "content-encoding"}
        headers = {name: value for name, value in one.headers.lower_items() if name not in ignored}
        adapters = {prefix: type(adapter) for prefix, adapter in one.adapters.items()}
        rest = vars(one) | dict.fromkeys(("headers", "adapters", "verify", "cert"))
        return type(one), headers, adapters, rest

    return described(session) == described(plain)


class GrpcTarget(NamedTuple):
    address: str
    headers: tuple[tuple[str, str], ...]
    seconds: float
    compression: Any
    credentials: Any  # None for no TLS
    options: tuple[tuple[str, Any], ...]


def grpc_target(exporter: Any) -> GrpcTarget | None:
    """Read where the SDK's gRPC exporter sends. None if the program has replaced its channel."""
    try:
        is_plain = type(exporter._channel).__module__ == "grpc._channel"
        if not (is_plain and guard_methods(exporter, "_export", "_translate_data")):
            return None
        credentials = None if exporter._insecure else exporter._credentials
        sending = exporter._endpoint, tuple(exporter._headers), exporter._timeout
        options = tuple(exporter._channel_options or ())
        return GrpcTarget(*sending, exporter._compression, credentials, options)
    except AttributeError:
        return None


def nested_processors(processor: object) -> Iterator[Any]:
    """Yield a processor and all that it holds, as one that redacts holds another."""
    from opentelemetry.sdk.trace import SpanProcessor

    seen, waiting = {id(processor)}, [processor]
    while waiting:
        yield (outer := waiting.pop())
        for member in list(getattr(outer, "__dict__", {}).values()):
            for inner in member if isinstance(member, list | tuple) else (member,):
                if isinstance(inner, SpanProcessor) and id(inner) not in seen:
                    seen.add(id(inner))
                    waiting.append(inner)


class BatchQueue(NamedTuple):
    spans: Sized
    capacity: int
    batch_size: int
    flush: Callable[[], object]


def batch_queue(processor: Any) -> BatchQueue | None:
    """Return a BatchSpanProcessor's queue, or None if it is laid out in a new way."""
    try:
        batching = processor._batch_processor
        queue, size = batching._queue, batching._max_export_batch_size
        return BatchQueue(queue, int(queue.maxlen), size, batching.force_flush)
    except (AttributeError, TypeError):
        return None


def batch_delay(processor: Any) -> float:
    """Return the seconds for which a BatchSpanProcessor lets a span wait."""
    return float(getattr(getattr(processor, "_batch_processor", None), "_schedule_delay", 5))


def has_exit_handler(provider: object) -> bool:
    return getattr(provider, "_atexit_handler", None) is not None


def has_stopped(processor: Any) -> bool:
    """Say whether a processor that exports is known to have shut down."""
    parts = processor, getattr(processor, "_batch_processor", None), processor.span_exporter
    marks = (getattr(part, name, None) for part in parts for name in ("_shutdown", "_stopped"))
    return any(mark is True for mark in marks)
