"""otel-infer send"""

import sys
import time
from pathlib import Path

import click

from otel_infer._cli import reading
from otel_infer._cli.options import otlp_options
from otel_infer._delivery.channel import Channel
from otel_infer._exporters.otlp.settings import read_otlp_settings, why_no_endpoint
from otel_infer._model.limits import NO_LIMITS
from otel_infer._util.environment import Sources
from otel_infer._util.errors import ConfigurationError, OtelInferError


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
