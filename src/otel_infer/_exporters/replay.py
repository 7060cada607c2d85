"""Replays job spans through the application's own tracer provider."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import reduce
from typing import Any, Final, NamedTuple

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer, sampling
from opentelemetry.sdk.trace.id_generator import IdGenerator

from otel_infer._delivery.caps import kept_entries
from otel_infer._delivery.channel import Delivery, Exporter
from otel_infer._model import attributes as names
from otel_infer._model.ids import job_span_id
from otel_infer._model.job_cache import JobCache
from otel_infer._model.jobs import span_attributes
from otel_infer._model.records import NO_PARENT, Annotations, Record
from otel_infer._util import otel_compat, threads
from otel_infer._util.interrupts import reraise_signal_exception
from otel_infer._util.log import warn
from otel_infer._util.otel_compat import batch_queue, nested_processors, processors_in
from otel_infer._version import __version__

_MAX_WRAPPERS: Final = 4
# An eighth of a default BatchSpanProcessor's queue.
_SPANS_BETWEEN_FLUSHES: Final = 256
_POLL_SECONDS: Final = 0.005
_NO_ANNOTATIONS: Final = Annotations()


def _has_type(value: object, expected: type) -> bool:
    """Test a type as `isinstance` does, but without being taken in by a proxy."""
    return issubclass(type(value), expected)


def _path_to_sdk(tracer: object, depth: int = _MAX_WRAPPERS) -> list[str] | None:
    """Return the names of the members that lead from a vendor's tracer to the SDK's within it."""
    if _has_type(tracer, Tracer):
        return []
    if depth == 0:
        return None
    members = ["__wrapped__"] if hasattr(tracer, "__wrapped__") else getattr(tracer, "__dict__", ())
    for name in list(members):
        inner = getattr(tracer, name)
        if isinstance(inner, trace.Tracer) and (path := _path_to_sdk(inner, depth - 1)) is not None:
            return [name, *path]
    return None


def sdk_tracer_in(tracer: Any) -> Tracer | None:
    path = _path_to_sdk(tracer)
    return None if path is None else reduce(getattr, path, tracer)


class _PresetIdGenerator(IdGenerator):
    next_span_id = next_trace_id = 1

    def generate_span_id(self) -> int:
        return self.next_span_id

    def generate_trace_id(self) -> int:
        return self.next_trace_id


class JobTracer:
    """The provider's tracer, but with our ids and no sampler. Raises TypeError if it cannot be.

    As it comes, it would draw on the global `random`, and its sampler would leave orphans. A
    vendor's wrappers stay around it, since they may mask attributes or add them.
    """

    def __init__(self, provider: trace.TracerProvider) -> None:
        ours, second = (provider.get_tracer(names.SCOPE_NAME, __version__) for _ in range(2))
        if (path := _path_to_sdk(ours)) is None:
            raise TypeError("its tracer is not built on the OpenTelemetry SDK's")
        self.ids = _PresetIdGenerator()
        self.tracer: trace.Tracer = ours
        self._holder: Any = self
        *to_wrappers, self._member = "tracer", *path
        for name, inner in zip(to_wrappers, path, strict=True):
            wrapper = getattr(self._holder, name)
            # If the provider gave it twice, it gives it to others too: it is not ours to change.
            if wrapper is second:
                wrapper = _copy_wrapper(wrapper)
                setattr(self._holder, name, wrapper)
            self._holder, second = wrapper, getattr(second, inner)
        self._original: Any = None
        self._copy: Any = None

    def refresh(self) -> Tracer | None:
        """Return the SDK's tracer that job spans now come from, if there is still one.

        Call it for each run: a wrapper gets another tracer when its provider is configured again.
        """
        found = getattr(self._holder, self._member)
        if found is not self._copy:
            if not _has_type(found, Tracer):
                return None
            self._original, self._copy = found, copy.copy(found)
            self._copy.sampler, self._copy.id_generator = sampling.ALWAYS_ON, self.ids
            setattr(self._holder, self._member, self._copy)
        self._copy.resource = self._original.resource  # It is replaced after a fork.
        return self._copy  # type: ignore[no-any-return]


def _copy_wrapper(wrapper: object) -> Any:
    try:
        copied = copy.copy(wrapper)
    except Exception:
        reraise_signal_exception()
        copied = wrapper
    # A proxy may pass the copying on to what it wraps.
    if copied is wrapper or type(copied) is not type(wrapper):
        raise TypeError("its tracer is shared, and cannot be copied")
    return copied


class _ProcessorQueue(NamedTuple):
    spans: Sized
    limit: int  # how far we may fill it
    flush: Callable[[], object] | None


def _batch_queues(processor: object) -> Iterator[_ProcessorQueue]:
    for queue in filter(None, map(batch_queue, nested_processors(processor))):
        # A batch or a quarter of the queue, but never more than half.
        limit = max(1, min(max(queue.batch_size, queue.capacity // 4), queue.capacity // 2))
        # Only a whole batch wakes its worker.
        flush = None if limit >= queue.batch_size else queue.flush
        yield _ProcessorQueue(queue.spans, limit, flush)


class Pacer:
    """Keeps job spans from overflowing the queues of the provider's processors.

    It waits on the queues that it can see, and flushes the processors that show none. Flushing is
    the second choice: it lasts until the queue is empty, which under steady traffic can be never.
    """

    def __init__(self) -> None:
        self._since_flush = 0
        self._queues: list[_ProcessorQueue] = []
        self._opaque: list[Any] = []

    def find_queues(self, container: object) -> None:
        """Look for the queues again. Call it for each run, since processors come and go."""
        processors = processors_in(container)
        found = [(processor, list(_batch_queues(processor))) for processor in processors]
        self._queues = [queue for _, queues in found for queue in queues]
        self._opaque = [processor for processor, queues in found if not queues]

    def wait_for_room(self, delivery: Delivery) -> None:
        """Wait until every queue has room for one more span."""
        self._since_flush += 1
        if self._since_flush >= _SPANS_BETWEEN_FLUSHES:
            self._since_flush = 0
            for processor in self._opaque:
                if force_flush := getattr(processor, "force_flush", None):
                    force_flush(30_000)
        for queue, limit, flush in self._queues:
            while len(queue) >= limit and delivery.pause(_POLL_SECONDS, mandatory=True):
                if flush is not None:
                    flush()


class ReplayExporter(Exporter):
    """Hands jobs to a provider, and counts them as exported. Raises TypeError if it cannot."""

    queue_spans = 30_000  # The SDK needs seconds for these. More would only be stale.
    linger_seconds = 1.5  # The provider's processors add their own delay.

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._job_tracer = JobTracer(provider)
        self._provider, self._had_exit_handler = provider, otel_compat.has_exit_handler(provider)
        self._attributes = JobCache(span_attributes)
        self._pacer = Pacer()

    def span_count(self, record: Record) -> int:
        return record.job_spans + record.owns_run_span

    def capped_count(self, record: Record) -> int:
        return record.capped_jobs

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        for record in records:
            if (sdk_tracer := self._job_tracer.refresh()) is None:
                warn("provider: job spans are dropped, as the provider has switched our tracer off")
                continue
            self._pacer.find_queues(sdk_tracer.span_processor)
            processors = nested_processors(sdk_tracer.span_processor)
            exporting = [each for each in processors if hasattr(each, "span_exporter")]
            self._replay(record, exporting, delivery)

    def _has_shut_down(self, exporting: list[Any]) -> bool:
        """Infer that the provider has shut down. It tells only its processors, but leaves marks."""
        if self._had_exit_handler and not otel_compat.has_exit_handler(self._provider):
            return True
        return bool(exporting) and all(map(otel_compat.has_stopped, exporting))

    def _replay(self, record: Record, exporting: list[Any], delivery: Delivery) -> None:
        # For a span that a vendor's wrapper left out, this holds its parent: no orphans.
        parent_contexts = {NO_PARENT: record.span_context}
        tracer, ids = self._job_tracer.tracer, self._job_tracer.ids
        if record.owns_run_span:  # The sampler dropped it, so the provider has not seen it.
            ids.next_trace_id, ids.next_span_id = record.span_context[:2]
            times = record.start_ns + record.wall_offset_ns, record.end_ns + record.wall_offset_ns
            run, context = record.run, record.context or Context()
            if not _start_and_end(tracer, record.name, context, run.attributes, run, times):
                warn("provider: its tracer left out a slow run that the sampler had dropped")
                return
            delivery.delivered(1)
        job_attributes, kept = self._attributes.of(record.jobs), kept_entries(record)
        for index, (start, end, parent, thread) in enumerate(record.unpacked()):
            if kept is not None and index not in kept:
                continue
            threads.rest_if_due()
            self._pacer.wait_for_room(delivery)
            if delivery.abandoned:
                return
            if self._has_shut_down(exporting):
                warn("provider: job spans are dropped, as the tracer provider has shut down")
                return
            annotations = record.annotations.get(index, _NO_ANNOTATIONS)
            name = annotations.name or record.jobs[index].name
            ids.next_span_id = job_span_id(record.span_context.span_id, index)
            attributes = {
                **job_attributes[index],
                **annotations.attributes,
                names.MODEL_NAME: record.model,
                names.THREAD_ID: record.threads[thread].id,
            }
            times = start + record.wall_offset_ns, end + record.wall_offset_ns
            parent_span = trace.NonRecordingSpan(parent_contexts[parent])
            context = trace.set_span_in_context(parent_span, record.context)
            replayed = _start_and_end(tracer, name, context, attributes, annotations, times)
            parent_contexts[index] = replayed or parent_contexts[parent]
            if replayed is None:
                warn("provider: its tracer left out job spans of a run that it had kept")
            else:
                delivery.delivered(1)


def _start_and_end(
    tracer: trace.Tracer,
    name: str,
    context: Context,
    attributes: dict[str, Any],
    annotations: Annotations,
    times: tuple[int, int],
) -> trace.SpanContext | None:
    """Make one job's span and return its context, or None if the tracer did not sample it."""
    # Processors read the current context, and the worker's own tells them to record nothing.
    token = context_api.attach(context)
    try:
        span = tracer.start_span(
            name, context, attributes=attributes, links=annotations.links, start_time=times[0]
        )
        kept = span.is_recording() and span.get_span_context().trace_flags.sampled
        for event in annotations.events:
            span.add_event(event.name, event.attributes, event.time_unix_ns)
        if annotations.status is not None:
            span.set_status(annotations.status)
        span.end(times[1])
    finally:
        context_api.detach(token)
    return span.get_span_context() if kept else None
