"""Replays job spans through the application's own tracer provider."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Final, NamedTuple

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer, sampling
from opentelemetry.sdk.trace.id_generator import IdGenerator

from otel_infer._delivery.caps import kept_entries
from otel_infer._delivery.channel import Delivery, Exporter
from otel_infer._model import attributes as names
from otel_infer._model.ids import job_span_id, new_trace_id
from otel_infer._model.job_cache import JobCache
from otel_infer._model.jobs import span_attributes
from otel_infer._model.records import NO_PARENT, Annotations, Record
from otel_infer._util import otel_compat, threads
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import warn
from otel_infer._util.otel_compat import batch_queue, nested_processors, processors_in
from otel_infer._version import __version__

_MOST_WRAPPERS: Final = 4
# An eighth of a default BatchSpanProcessor's queue.
_SPANS_BETWEEN_FLUSHES: Final = 256
_POLL_SECONDS: Final = 0.005
_NO_ANNOTATIONS: Final = Annotations()


def _is(thing: object, kind: type) -> bool:
    """Unlike `isinstance`, this is not taken in by a proxy."""
    return issubclass(type(thing), kind)


def _path_to_sdk(tracer: object, depth: int = _MOST_WRAPPERS) -> list[str] | None:
    """The names of the members that lead from a vendor's tracer to the SDK's within it."""
    if _is(tracer, Tracer):
        return []
    members = ["__wrapped__"] if hasattr(tracer, "__wrapped__") else getattr(tracer, "__dict__", ())
    for name in list(members) if depth else ():
        inner = getattr(tracer, name)
        if isinstance(inner, trace.Tracer) and (path := _path_to_sdk(inner, depth - 1)) is not None:
            return [name, *path]
    return None


def sdk_tracer_in(tracer: Any) -> Tracer | None:
    if (path := _path_to_sdk(tracer)) is None:
        return None
    for name in path:
        tracer = getattr(tracer, name)
    return tracer  # type: ignore[no-any-return]


class _GivenIds(IdGenerator):
    next_span_id = 1

    def generate_span_id(self) -> int:
        return self.next_span_id

    def generate_trace_id(self) -> int:
        return new_trace_id()


class JobTracer:
    """The provider's tracer, but with our ids and no sampler. Raises TypeError if it cannot be.

    As it comes, it would draw on the global `random`, and its sampler would leave orphans. A
    vendor's wrappers stay around it, since they may mask attributes or add them.
    """

    def __init__(self, provider: trace.TracerProvider) -> None:
        given, again = (provider.get_tracer(names.SCOPE_NAME, __version__) for _ in range(2))
        if (path := _path_to_sdk(given)) is None:
            raise TypeError("its tracer is not built on the OpenTelemetry SDK's")
        self.ids = _GivenIds()
        self.tracer: trace.Tracer = given
        self._holder: Any = self
        *to_wrappers, self._member = "tracer", *path
        for name, inner in zip(to_wrappers, path, strict=True):
            wrapper = getattr(self._holder, name)
            if (
                wrapper is again
            ):  # The provider gives it to others too, so it is not ours to change.
                setattr(self._holder, name, wrapper := _copy_of(wrapper))
            self._holder, again = wrapper, getattr(again, inner)
        self._original: Any = None
        self._own: Any = None

    def refresh(self) -> Tracer | None:
        """The SDK's tracer that job spans now come from, if there is still one.

        Ask for each run: a wrapper is given another tracer when its provider is configured again.
        """
        found = getattr(self._holder, self._member)
        if found is not self._own:
            if not _is(found, Tracer):
                return None
            self._original, self._own = found, copy.copy(found)
            self._own.sampler, self._own.id_generator = sampling.ALWAYS_ON, self.ids
            setattr(self._holder, self._member, self._own)
        self._own.resource = self._original.resource  # It is replaced after a fork.
        return self._own  # type: ignore[no-any-return]


def _copy_of(wrapper: object) -> Any:
    try:
        copied = copy.copy(wrapper)
    except Exception:
        pass_on_interruption()
        copied = wrapper
    # A proxy may pass the copying on to what it wraps.
    if copied is wrapper or type(copied) is not type(wrapper):
        raise TypeError("its tracer is shared, and cannot be copied")
    return copied


class _Queue(NamedTuple):
    spans: Sized
    most: int  # how far we may fill it
    flush: Callable[[], object] | None


def _batch_queues(processor: object) -> Iterator[_Queue]:
    for queue in filter(None, map(batch_queue, nested_processors(processor))):
        most = max(1, min(max(queue.batch_size, queue.capacity // 4), queue.capacity // 2))
        # Only a whole batch wakes its worker.
        yield _Queue(queue.spans, most, None if most >= queue.batch_size else queue.flush)


class Pacer:
    """Waits on the queues that it can see, and flushes the processors that show none.

    Flushing is the second choice: it lasts until the queue is empty, which under steady traffic
    can be never.
    """

    def __init__(self) -> None:
        self._since_flush = 0
        self._queues: list[_Queue] = []
        self._opaque: list[Any] = []

    def look_at(self, container: object) -> None:
        """Call for each run, since processors can be added and removed at any time."""
        processors = processors_in(container)
        found = [(processor, list(_batch_queues(processor))) for processor in processors]
        self._queues = [queue for _, queues in found for queue in queues]
        self._opaque = [processor for processor, queues in found if not queues]

    def wait_for_room(self, delivery: Delivery) -> None:
        """Call before each span."""
        self._since_flush += 1
        if self._since_flush >= _SPANS_BETWEEN_FLUSHES:
            self._since_flush = 0
            for processor in self._opaque:
                if force_flush := getattr(processor, "force_flush", None):
                    force_flush(30_000)
        for queue, most, flush in self._queues:
            while len(queue) >= most and delivery.pause(_POLL_SECONDS, firm=True):
                if flush is not None:
                    flush()


class ReplayExporter(Exporter):
    """Here "exported" means handed over. Raises TypeError for a provider that cannot take jobs."""

    queue_spans = 30_000  # The SDK needs seconds for these. More would only be stale.

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._jobs = JobTracer(provider)
        self._provider, self._had_exit_handler = provider, otel_compat.has_exit_handler(provider)
        self._attributes = JobCache(span_attributes)
        self._pacer = Pacer()

    def span_count(self, record: Record) -> int:
        return record.job_spans

    def capped_count(self, record: Record) -> int:
        return record.capped_jobs

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        for record in records:
            if (sdk := self._jobs.refresh()) is None:
                warn("provider: job spans are dropped, as the provider has switched our tracer off")
                continue
            self._pacer.look_at(sdk.span_processor)
            processors = otel_compat.nested_processors(sdk.span_processor)
            senders = [each for each in processors if hasattr(each, "span_exporter")]
            self._replay(record, senders, delivery)

    def _has_shut_down(self, senders: list[Any]) -> bool:
        """A provider tells only its processors that it has shut down, but that leaves marks."""
        if self._had_exit_handler and not otel_compat.has_exit_handler(self._provider):
            return True
        return bool(senders) and all(map(otel_compat.has_stopped, senders))

    def _replay(self, record: Record, senders: list[Any], delivery: Delivery) -> None:
        # For a span that a vendor's wrapper left out, this holds its parent: no orphans.
        as_parent = {NO_PARENT: record.span_context}
        of_jobs, within_caps = self._attributes.of(record.jobs), kept_entries(record)
        for index, (start, end, parent, thread) in enumerate(record.unpacked()):
            if within_caps is not None and index not in within_caps:
                continue
            threads.rest_if_due()
            self._pacer.wait_for_room(delivery)
            if delivery.abandoned:
                return
            if self._has_shut_down(senders):
                warn("provider: job spans are dropped, as the tracer provider has shut down")
                return
            own = record.annotations.get(index, _NO_ANNOTATIONS)
            name, outer = own.name or record.jobs[index].name, as_parent[parent]
            self._jobs.ids.next_span_id = job_span_id(record.span_context.span_id, index)
            attributes = {
                **of_jobs[index],
                **own.attributes,
                names.MODEL_NAME: record.model,
                names.THREAD_ID: record.threads[thread].id,
            }
            times = start + record.wall_offset_ns, end + record.wall_offset_ns
            context = trace.set_span_in_context(trace.NonRecordingSpan(outer), record.context)
            made = _start_and_end(self._jobs.tracer, name, context, attributes, own, times)
            as_parent[index] = made or outer
            if made is None:
                warn("provider: its tracer left out job spans of a run that it had kept")
            else:
                delivery.delivered(1)


def _start_and_end(
    tracer: trace.Tracer,
    name: str,
    context: Context,
    attributes: dict[str, Any],
    own: Annotations,
    times: tuple[int, int],
) -> trace.SpanContext | None:
    """None if the span was not sampled."""
    # Processors read the current context, and the worker's own tells them to record nothing.
    token = context_api.attach(context)
    try:
        span = tracer.start_span(
            name, context, attributes=attributes, links=own.links, start_time=times[0]
        )
        kept = span.is_recording() and span.get_span_context().trace_flags.sampled
        for event in own.events:
            span.add_event(event.name, event.attributes, event.time_unix_ns)
        if own.status is not None:
            span.set_status(own.status)
        span.end(times[1])
    finally:
        context_api.detach(token)
    return span.get_span_context() if kept else None
