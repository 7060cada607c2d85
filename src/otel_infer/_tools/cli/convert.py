"""The commands that pass a profile on: `convert` and `send`."""

import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from otel_infer._delivery.channel import Channel, Exporter
from otel_infer._exporters.exec_time import ExecTimeTable
from otel_infer._exporters.otlp.settings import read_otlp_settings, why_no_endpoint
from otel_infer._model import attributes as names
from otel_infer._model.limits import NO_LIMITS
from otel_infer._model.records import Record
from otel_infer._tools.cli import common
from otel_infer._util.environment import Sources
from otel_infer._util.errors import ConfigurationError, OtelInferError, ProfileError
from otel_infer._util.files import replacing


class _CountingDelivery:
    """A `Delivery` that counts its spans, and is never retried or abandoned."""

    abandoned = False
    spans = 0

    def delivered(self, spans: int) -> None:
        self.spans += spans

    def pause(self, seconds: float, *, mandatory: bool) -> bool:
        return False


def _read_records(path: Path, model: str | None, run: str | None) -> list[Record]:
    from otel_infer._tools.importers.files import ProfileFile

    file = ProfileFile(path, model, run=run, only_runs=False)
    with common.reading_progress([path]) as advance:
        records = list(file.records(advance))
    if not records:
        raise ProfileError(f"{path}: no runs")
    common.print_warnings(file.warnings)
    if file.placed_at_present:
        warning = f"{path}: its clock has no known origin, so it is placed at the present"
        common.print_warnings([warning])
    return records


def _export_all(exporter: Exporter, records: list[Record], output: Path) -> None:
    delivery = _CountingDelivery()
    exporter.export(records, delivery)
    exporter.close()
    if delivery.spans != sum(map(exporter.span_count, records)):
        raise OtelInferError(f"cannot write {output}")


def _to_chrome(records: list[Record], output: Path, source: Path) -> list[Path]:
    from otel_infer._exporters.chrome.exporter import ChromeExporter

    target = output.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        exporter = ChromeExporter(Path(folder) / output.name, sys.maxsize, sys.maxsize)
        # As in a live run, a child comes before its parent.
        _export_all(exporter, sorted(records, key=lambda r: r.end_ns + r.wall_offset_ns), output)
        # Runs that are weeks apart take several files.
        targets = [target, *(output.with_name(file.name) for file in list(exporter.files)[1:])]
        for path in targets:
            common.check_output(path, [source])
        return [file.replace(path) for file, path in zip(exporter.files, targets, strict=True)]


def _to_otlp_json(records: list[Record], output: Path, source: Path) -> list[Path]:
    from otel_infer._exporters.otlp.as_json import json_lines

    compressed = output.suffix.lower() == ".gz"
    with replacing(output) as file:
        for line in json_lines(records):
            file.write(zlib.compress(line, wbits=31) if compressed else line)
    return [output]


def _to_exec_time(records: list[Record], output: Path, source: Path) -> list[Path]:
    from otel_infer._exporters.exec_time import ExecTimeExporter

    table = ExecTimeTable(output)
    _export_all(ExecTimeExporter(table), records, output)
    table.flush()
    counts = Counter(_size_problems(records))
    common.print_warnings(f"{source}: {problem}: {count}" for problem, count in counts.items())
    return [output]


def _size_problems(records: list[Record]) -> Iterator[str]:
    """Yield the words of a warning for each job that has no size for the table."""
    for record in records:
        for index, job in enumerate(record.jobs):
            annotations = record.annotations.get(index)
            added = annotations.attributes if annotations else {}
            if names.SIZE_UNKNOWN in job.attributes or names.SIZE_UNKNOWN in added:
                yield "jobs left out, as their size is unknown"
            elif not job.size:
                yield "jobs that give no size, which counts as 0"


# Each takes the records, the output and their source, and returns the files that it wrote.
_WRITERS = {"chrome": _to_chrome, "otlp-json": _to_otlp_json, "exec-time": _to_exec_time}


@click.command()
@click.argument("file", type=common.PROFILE)
@click.option("--to", type=click.Choice(list(_WRITERS)), required=True)
@click.option("-o", "--output", type=common.OUTPUT, required=True)
@common.model_option
@common.run_option
def convert(file: Path, to: str, output: Path, model: str | None, run: str | None) -> None:
    """Write a profile or a trace in another format."""
    common.check_output(output, [file])
    records = _read_records(file, model, run)
    with common.writing(output):
        written = _WRITERS[to](records, output, file)
    click.echo(f"Wrote {', '.join(map(str, written))}")


@click.command(context_settings={"show_default": True})
@click.argument("file", type=common.PROFILE)
@common.endpoint_option
@common.protocol_option
@common.model_option
@common.run_option
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6),
    default=10,
    help="Seconds without progress to allow.",
)
def send(
    file: Path, model: str | None, run: str | None, timeout: float, **arguments: str | None
) -> None:
    """Send a profile or a trace to an OTLP receiver."""
    from otel_infer._exporters.otlp.exporter import OtlpExporter

    sources = Sources()
    settings = read_otlp_settings(arguments, False, sources)
    if settings is None:
        raise ConfigurationError(why_no_endpoint(sources))
    records = _read_records(file, model, run)
    exporter = OtlpExporter(settings, NO_LIMITS)
    exporter.queue_bytes = sys.maxsize
    channel = Channel("otlp", exporter)
    # A request holds one resource, so services that take turns would make one of each run.
    for record in sorted(records, key=lambda record: id(record.resource)):
        channel.put(record)
    # Flush until nothing is left, or until a whole timeout passes without progress.
    pending = sys.maxsize
    while 0 < channel.stats().pending < pending:
        pending = channel.stats().pending
        channel.wait_for(channel.start_flush().mark, time.monotonic() + timeout)
    channel.close(time.monotonic() + 1)

    stats = channel.stats()
    if stats.dropped:
        raise OtelInferError(
            f"{stats.dropped} of {stats.dropped + stats.exported} spans were not delivered"
        )
    trace_id = records[-1].span_context.trace_id
    click.echo(
        f"Sent {stats.exported} spans to {settings.address}; the last trace is {trace_id:032x}"
    )
