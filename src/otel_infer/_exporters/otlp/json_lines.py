"""OTLP as JSON lines, which Jaeger opens and the Collector reads."""

from collections.abc import Iterable, Iterator

from otel_infer._exporters.otlp.as_json import as_json
from otel_infer._exporters.otlp.encoder import OtlpEncoder
from otel_infer._model.limits import NO_LIMITS
from otel_infer._model.records import Record


def json_lines(records: Iterable[Record]) -> Iterator[bytes]:
    for request in OtlpEncoder(limits=NO_LIMITS).requests(records):
        yield as_json(bytes(request.body)) + b"\n"
