"""Metrics, through the OpenTelemetry API."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Final

from opentelemetry import metrics

from otel_infer._delivery.channel import Stats
from otel_infer._delivery.exporter import Delivery, Exporter
from otel_infer._exporters.prepared import Prepared
from otel_infer._model import attributes as names
from otel_infer._model.records import Record
from otel_infer._model.request import RunRequest
from otel_infer._model.self_time import self_times
from otel_infer._version import __version__

# From 100 µs to a minute. The default buckets are meant for milliseconds, and start at 5.
_BUCKETS: Final = (*(m * 10.0**e for e in range(-4, 1) for m in (1, 2.5, 5)), 10.0, 25.0, 60.0)
_MOST_SERIES: Final = 500
_OTHER: Final = "_OTHER"


class _Series:
    """Attribute sets, of which those past a limit all become one."""

    def __init__(self, *keys: str) -> None:
        self._keys = keys
        self._known: dict[tuple[object, ...], dict[str, str]] = {}

    def of(self, *values: object) -> dict[str, str]:
        if values not in self._known:
            if len(self._known) >= _MOST_SERIES:
                values = tuple(None if value is None else _OTHER for value in values)
            pairs = zip(self._keys, values, strict=True)
            self._known[values] = {key: str(value) for key, value in pairs if value is not None}
        return self._known[values]


class Instruments:
    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter(names.SCOPE_NAME, __version__)
        self.stats_sources: list[Callable[[], Mapping[str, Stats]]] = []
        self._runs = _Series(names.MODEL_NAME, names.RUNTIME_NAME, names.ERROR_TYPE)
        self._operations = _Series(names.MODEL_NAME, names.BACKEND, names.OPERATION_TYPE)
        self._duration = meter.create_histogram(
            "infer.run.duration",
            "s",
            "How long runs took.",
            explicit_bucket_boundaries_advisory=[round(edge, 6) for edge in _BUCKETS],
        )
        self._failures = meter.create_counter("infer.run.failures", "{run}", "Runs that failed.")
        self._time = meter.create_counter(
            "infer.operation.time", "s", "Self time of jobs in detailed runs."
        )
        self._count = meter.create_counter(
            "infer.operation.count", "{job}", "Jobs in detailed runs."
        )
        meter.create_observable_counter(
            "infer.spans.exported", [lambda _: self._observe("exported")], "{span}"
        )
        meter.create_observable_counter(
            "infer.spans.dropped", [lambda _: self._observe("dropped")], "{span}"
        )

    def measure_run(self, request: RunRequest, duration_ns: int, error_type: str | None) -> None:
        runtime = request.described.attributes.get(names.RUNTIME_NAME)
        attributes = self._runs.of(request.model, runtime, error_type)
        self._duration.record(duration_ns / 1e9, attributes)
        if error_type is not None:
            self._failures.add(1, attributes)

    def measure_jobs(self, series: tuple[str, str, str], count: int, nanoseconds: int) -> None:
        attributes = self._operations.of(*series)
        self._count.add(count, attributes)
        self._time.add(nanoseconds / 1e9, attributes)

    def _observe(self, field: str) -> Iterator[metrics.Observation]:
        totals: Counter[str] = Counter()
        for source in self.stats_sources:
            totals.update({name: getattr(stats, field) for name, stats in source().items()})
        for name, total in totals.items():
            yield metrics.Observation(total, {names.DESTINATION: name})


# A provider ignores the callbacks of a second instrument of one name, so Telemetry objects share.
_instruments: "weakref.WeakKeyDictionary[object, Instruments]" = weakref.WeakKeyDictionary()


def instruments_of(provider: metrics.MeterProvider) -> Instruments:
    if provider not in _instruments:
        _instruments[provider] = Instruments(provider)
    return _instruments[provider]


class MetricsExporter(Exporter):
    """Adds up each batch first: the SDK's counters cost more than a job does."""

    def __init__(self, instruments: Instruments) -> None:
        self._instruments = instruments
        self._kinds = Prepared(lambda job: (job.backend, job.operation_type))

    def span_count(self, record: Record) -> int:
        return len(record.jobs)

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        totals: dict[str, dict[tuple[str, str], list[int]]] = {}
        for record in records:
            of_model = totals.setdefault(record.model, {})
            own = self_times(record)
            for kind, nanoseconds in zip(self._kinds.of(record.jobs), own, strict=False):
                total = of_model.get(kind) or of_model.setdefault(kind, [0, 0])
                total[0] += 1
                total[1] += nanoseconds
        for model, of_model in totals.items():
            for kind, (count, nanoseconds) in of_model.items():
                self._instruments.measure_jobs((model, *kind), count, nanoseconds)
                delivery.delivered(count)
