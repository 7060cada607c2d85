"""Records the metrics of runs, jobs and our own spans, through the OpenTelemetry API."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import add
from typing import Final

from opentelemetry import metrics, trace
from opentelemetry.context import Context

from otel_infer._delivery.channel import Delivery, Exporter, Stats
from otel_infer._model import attributes as names
from otel_infer._model.job_cache import JobCache
from otel_infer._model.jobs import Job, unsized_jobs
from otel_infer._model.records import Record, RunSpec, self_times
from otel_infer._util import forks
from otel_infer._util.interrupts import new_lock
from otel_infer._util.threads import WeakMembers, rest_if_due
from otel_infer._verdict.judge import Judge
from otel_infer._version import __version__

# From 100 µs to a minute. The default buckets are meant for milliseconds, and start at 5.
_BUCKETS: Final = (*(m * 10.0**e for e in range(-4, 1) for m in (1, 2.5, 5)), 10.0, 25.0, 60.0)
# As OpenTelemetry's conventions for generative AI give them.
_FIRST_TOKEN_BUCKETS: Final = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1),
    *(0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0),
)
_TOKEN_BUCKETS: Final = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5)
_MAX_SERIES: Final = 500
_GENERATION_KEYS: Final = (names.GEN_AI_OPERATION, names.GEN_AI_PROVIDER, names.GEN_AI_MODEL)
_OTHER: Final = "_OTHER"
_NO_EXEMPLAR: Final = trace.set_span_in_context(trace.INVALID_SPAN, Context())


class _AttributeSets:
    """Makes each series' attributes once. Past a limit, all new series become `_OTHER`."""

    def __init__(self, *keys: str) -> None:
        self._keys = keys
        self._known: dict[tuple[object, ...], dict[str, str]] = {}

    def of(self, *values: object) -> dict[str, str]:
        if values not in self._known:
            if len(self._known) >= _MAX_SERIES:
                values = tuple(None if value is None else _OTHER for value in values)
            pairs = zip(self._keys, values, strict=True)
            self._known[values] = {key: str(value) for key, value in pairs if value is not None}
        return self._known[values]


def _unless_host(time_kind: str | None) -> str | None:
    """Return the value of `infer.time.kind` for a series. The host's time goes without one."""
    return None if time_kind == names.HOST_TIME else time_kind


def _context_of(exemplar: trace.SpanContext | None) -> Context:
    """Return the context to record in. The SDK would replace an empty one with the current one."""
    if exemplar is None:
        return _NO_EXEMPLAR
    return trace.set_span_in_context(trace.NonRecordingSpan(exemplar), _NO_EXEMPLAR)


_Operation = tuple[str, str, str | None]  # its backend, its type and its kind of time
_Counts = dict[tuple[str, str], int]  # by outcome and destination
# It is given the seconds that a collection has left, if it is to catch up first.
_StatsSource = Callable[[float | None], Mapping[str, Stats]]


def _counts_of(stats: Mapping[str, Stats]) -> _Counts:
    exported = {("exported", name): counts.exported for name, counts in stats.items()}
    return exported | {("dropped", name): counts.dropped for name, counts in stats.items()}


def _merged(first: _Counts, second: _Counts, merge: Callable[[int, int], int]) -> _Counts:
    return {key: merge(first.get(key, 0), second.get(key, 0)) for key in first | second}


class SpanTotals:
    """Sums the stats of `Telemetry` objects, and keeps none alive. The sums never fall."""

    def __init__(self) -> None:
        self._latest: dict[weakref.WeakMethod[_StatsSource], _Counts] = {}
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        """Count from nothing, as a child's channels do."""
        self._lock = new_lock()
        self._of_freed: _Counts = {}
        self._latest = {source: {} for source in self._latest}

    def follow(self, method: _StatsSource) -> None:
        self._latest[weakref.WeakMethod(method)] = {}

    def read(self, seconds: float | None = None) -> _Counts:
        """Return the sums. A source that has been freed counts for what it last showed."""
        # Outside our lock, since these take the channels' locks.
        fresh = {
            source: _counts_of(stats(seconds))
            for source in list(self._latest)
            if (stats := source())
        }
        with self._lock:
            for source, counts in list(self._latest.items()):
                self._latest[source] = _merged(counts, fresh.get(source, {}), max)
                if source() is None:
                    self._of_freed = _merged(self._of_freed, self._latest.pop(source), add)
            totals = self._of_freed
            for counts in list(self._latest.values()):
                totals = _merged(totals, counts, add)
            return totals


class Instruments:
    """One meter provider's instruments, which all `Telemetry` objects share."""

    def __init__(self, provider: metrics.MeterProvider) -> None:
        # A provider that can be configured again moves only the meters and instruments still held.
        self._meter = meter = provider.get_meter(names.SCOPE_NAME, __version__)
        self.span_totals = SpanTotals()
        self._runs = _AttributeSets(
            names.MODEL_NAME, names.RUNTIME_NAME, names.STEP_KIND, names.ERROR_TYPE, names.TIME_KIND
        )
        self._operations = _AttributeSets(
            names.MODEL_NAME, names.BACKEND, names.OPERATION_TYPE, names.TIME_KIND
        )
        self._duration = meter.create_histogram(
            "infer.run.duration",
            "s",
            "How long runs took.",
            explicit_bucket_boundaries_advisory=[round(edge, 6) for edge in _BUCKETS],
        )
        self._failures = meter.create_counter("infer.run.failures", "{run}", "Runs that failed.")
        self._causes = _AttributeSets(names.MODEL_NAME, names.SLOW_CAUSE, names.TIME_KIND)
        self._slow = meter.create_counter("infer.run.slow", "{run}", "Runs that were slow.")
        self._time = meter.create_counter(
            "infer.operation.time", "s", "Self time of jobs in detailed runs."
        )
        self._count = meter.create_counter(
            "infer.operation.count", "{job}", "Jobs in detailed runs."
        )
        self._generations = _AttributeSets(*_GENERATION_KEYS)
        self._first_token = meter.create_histogram(
            "gen_ai.server.time_to_first_token",
            "s",
            "How long successful generations took to give their first token.",
            explicit_bucket_boundaries_advisory=_FIRST_TOKEN_BUCKETS,
        )
        self._token = meter.create_histogram(
            "gen_ai.server.time_per_output_token",
            "s",
            "How long successful generations took for each token after the first.",
            explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS,
        )
        self.judges = WeakMembers[Judge]()
        self._finding_series = _AttributeSets(names.MODEL_NAME, names.FINDING_KIND)
        self._findings = meter.create_observable_gauge(
            "infer.finding.active",
            [self._observe_findings],
            "{finding}",
            "1 while a finding holds.",
        )
        self._exported = meter.create_observable_counter(
            "infer.spans.exported",
            [lambda options: self._observe("exported", options.timeout_millis / 1000)],
            "{span}",
        )
        self._dropped = meter.create_observable_counter(
            "infer.spans.dropped", [lambda _: self._observe("dropped", None)], "{span}"
        )

    def measure_runs(
        self,
        spec: RunSpec,
        step: str | None,
        durations_ns: Sequence[int],
        error_type: str | None,
        cause: str | None,
        exemplar: trace.SpanContext,
        time_kind: str | None,
    ) -> None:
        """Record runs that differ only in their durations. `exemplar` is the longest one's span."""
        time_kind = _unless_host(time_kind)
        runtime = spec.initial_annotations.attributes.get(names.RUNTIME_NAME)
        attributes = self._runs.of(spec.model, runtime, step, error_type, time_kind)
        *others, longest_ns = sorted(durations_ns)
        for duration_ns in others:
            rest_if_due()
            self._duration.record(duration_ns / 1e9, attributes, _NO_EXEMPLAR)
        self._duration.record(longest_ns / 1e9, attributes, context := _context_of(exemplar))
        if error_type is not None:
            self._failures.add(1, attributes, context)
        if cause is not None:
            self.count_slow(spec.model, cause, exemplar, time_kind)

    def count_slow(
        self,
        model: str,
        cause: str,
        exemplar: trace.SpanContext | None,
        time_kind: str | None = None,
    ) -> None:
        self._slow.add(1, self._causes.of(model, cause, time_kind), _context_of(exemplar))

    def measure_generation(
        self, described: Mapping[str, str], first_token_ns: int, token_ns: float | None
    ) -> None:
        attributes = self._generations.of(*(described[key] for key in _GENERATION_KEYS))
        self._first_token.record(first_token_ns / 1e9, attributes)
        if token_ns is not None:
            self._token.record(token_ns / 1e9, attributes)

    def measure_jobs(self, series: tuple[str | None, ...], count: int, nanoseconds: int) -> None:
        attributes = self._operations.of(*series)
        self._count.add(count, attributes)
        self._time.add(nanoseconds / 1e9, attributes)

    def _observe_findings(self, _: object) -> Iterator[metrics.Observation]:
        """Yield 0 for a finding that has ended, since a backend would go on showing its last 1."""
        active: dict[tuple[str, ...], bool] = {}
        for judge in self.judges:
            for model, monitor in list(judge.monitors.items()):
                for kind in monitor.kinds_seen:
                    series = tuple(self._finding_series.of(model, kind).values())
                    active[series] = active.get(series, False) or kind in monitor.kinds
        for series, holds in active.items():
            yield metrics.Observation(int(holds), self._finding_series.of(*series))

    def _observe(self, outcome: str, seconds: float | None) -> Iterator[metrics.Observation]:
        for (counted_as, name), total in self.span_totals.read(seconds).items():
            if counted_as == outcome:
                yield metrics.Observation(total, {names.DESTINATION: name})


# Shared, since a provider ignores the callbacks of a second instrument of one name.
# The key is its id, since a provider may be unhashable, or equal to another.
_instruments: dict[int, tuple[object, Instruments]] = {}


def instruments_of(provider: metrics.MeterProvider) -> Instruments:
    key = id(provider)
    if key not in _instruments:
        try:
            holder: object = weakref.ref(provider, lambda _, pop=_instruments.pop: pop(key, None))  # type: ignore[misc]
        except TypeError:
            holder = provider  # Kept, so that no other gets its id.
        _instruments[key] = holder, Instruments(provider)
    return _instruments[key][1]


def _operation_of(job: Job) -> _Operation:
    return job.backend, job.operation_type, _unless_host(job.attributes.get(names.TIME_KIND))


class MetricsExporter(Exporter):
    """Measures jobs. It adds up each batch first: the SDK's counters cost more than a job does."""

    def __init__(self, instruments: Instruments) -> None:
        self.instruments = instruments
        self._operations = JobCache(_operation_of)

    def span_count(self, record: Record) -> int:
        return len(record.jobs)

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        totals: dict[str, dict[_Operation, list[int]]] = {}
        for record in records:
            of_model = totals.setdefault(record.model, {})
            operations = list(self._operations.of(unsized_jobs(record.jobs)))
            for index, annotations in record.annotations.items():
                if time_kind := annotations.attributes.get(names.TIME_KIND):
                    operations[index] = *operations[index][:2], _unless_host(str(time_kind))
            for operation, nanoseconds in zip(operations, self_times(record), strict=False):
                total = of_model.get(operation) or of_model.setdefault(operation, [0, 0])
                total[0] += 1
                total[1] += nanoseconds
        for model, of_model in totals.items():
            for operation, (count, nanoseconds) in of_model.items():
                self.instruments.measure_jobs((model, *operation), count, nanoseconds)
                delivery.delivered(count)
