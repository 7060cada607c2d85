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
from otel_infer._tools.cli import reading
from otel_infer._tools.cli.options import otlp_options
from otel_infer._util.environment import Sources
from otel_infer._util.errors import ConfigurationError, OtelInferError
from otel_infer._util.files import replacing


class _Count:
    """A delivery that is never hurried or abandoned."""

    abandoned = False
    spans = 0

    def delivered(self, spans: int) -> None:
        self.spans += spans

    def pause(self, seconds: float, *, firm: bool) -> bool:
        return False


def _export_all(exporter: Exporter, records: list[Record], output: Path) -> None:
    count = _Count()
    exporter.export(records, count)
    exporter.close()
    if count.spans != sum(map(exporter.span_count, records)):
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
        for one in targets:
            reading.check_output(one, [source])
        return [file.replace(one) for file, one in zip(exporter.files, targets, strict=True)]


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
    counts = Counter(_jobs_without_sizes(records))
    reading.print_warnings(f"{source}: {kind}: {count}" for kind, count in counts.items())
    return [output]


def _jobs_without_sizes(records: list[Record]) -> Iterator[str]:
    for record in records:
        for index, job in enumerate(record.jobs):
            own = record.annotations.get(index)
            if names.SIZE_UNKNOWN in job.attributes or (
                own and names.SIZE_UNKNOWN in own.attributes
            ):
                yield "jobs left out, as their size is unknown"
            elif not job.size:
                yield "jobs that give no size, which counts as 0"


_WRITERS = {"chrome": _to_chrome, "otlp-json": _to_otlp_json, "exec-time": _to_exec_time}


@click.command()
@click.argument("file", type=reading.PROFILE)
@click.option("--to", type=click.Choice(list(_WRITERS)), required=True)
@click.option("-o", "--output", type=reading.OUTPUT, required=True)
@reading.model_option
@reading.run_option
def convert(file: Path, to: str, output: Path, model: str | None, run: str | None) -> None:
    """Write a profile or a trace in another format."""
    reading.check_output(output, [file])
    records = reading.read_records(file, model, run)
    with reading.writing(output):
        written = _WRITERS[to](records, output, file)
    click.echo(f"Wrote {', '.join(map(str, written))}")


@click.command(context_settings={"show_default": True})
@click.argument("file", type=reading.PROFILE)
@otlp_options
@reading.model_option
@reading.run_option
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
    records = reading.read_records(file, model, run)
    exporter = OtlpExporter(settings, NO_LIMITS)
    exporter.queue_bytes = sys.maxsize
    channel = Channel("otlp", exporter)
    for record in records:
        channel.put(record)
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
