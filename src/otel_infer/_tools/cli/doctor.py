"""otel-infer doctor"""

import importlib.metadata
import importlib.util
import os
import platform
import sys
from collections.abc import Iterator

import click

from otel_infer._adapters.registry import Registration, registry
from otel_infer._core import core
from otel_infer._exporters.otlp.settings import OtlpSettings, why_no_endpoint
from otel_infer._model.jobs import Job
from otel_infer._model.records import Record
from otel_infer._setup import providers
from otel_infer._setup.settings import Settings, read_settings
from otel_infer._tools.cli.options import otlp_options, switch_off_vendors_telemetry
from otel_infer._tools.telemetry import CommandTelemetry
from otel_infer._util.environment import Sources
from otel_infer._util.text import one_line, printable
from otel_infer._version import __version__

_READ_BY_THE_SDK = (
    "OTEL_TRACES_",
    "OTEL_RESOURCE_",
    "OTEL_SPAN_",
    "OTEL_ATTRIBUTE_",
    "OTEL_EVENT_",
    "OTEL_LINK_",
)


def _section(title: str, rows: list[tuple[str, str]]) -> None:
    click.echo(title)
    width = max(len(name) for name, _ in rows)
    for name, text in rows:
        click.echo(printable(f"  {name:{width}}  {text}"))
    click.echo()


def _setting_rows(settings: Settings, sources: Sources) -> Iterator[tuple[str, str]]:
    for name, choice in sources.chosen.items():
        value = "not set" if choice.value is None else choice.value
        if name == "otlp_endpoint" and choice.value:
            value = settings.otlp.address if settings.otlp else "not used"
        elif name == "otlp_headers" and settings.otlp:
            value = ", ".join(f"{header}=***" for header in settings.otlp.headers) or "none"
        yield name, f"{value}  ({choice.source})"
    for name, text in sorted(os.environ.items()):
        if name.startswith(_READ_BY_THE_SDK) and name not in sources.ignored:
            yield name, f"{text}  (environment)"
        elif name.lower().endswith("_proxy"):
            yield name, f"{text.rpartition('@')[2]}  (environment)"


def _ignored_rows(settings: Settings, sources: Sources) -> list[tuple[str, str]]:
    withheld = settings.otlp.withheld if settings.otlp else ()
    return [*sources.ignored.items(), *((name, "it is for another endpoint") for name in withheld)]


def _state_of(entry: Registration, settings: Settings) -> str:
    try:
        if importlib.util.find_spec(entry.runtime) is None:
            return "not installed"
        if entry.plugin is not None:
            return entry.plugin.describe()
        if not entry.has_hook or (entry.hook_is_for_operators and not settings.operators):
            return importlib.metadata.version(entry.runtime)  # Importing it can take seconds.
        return str(importlib.import_module(entry.module).HOOK.describe(settings.native_hooks))
    except Exception as error:
        return f"installed, but fails to import: {one_line(error)}"


def _send_test_trace(settings: Settings, otlp: OtlpSettings) -> tuple[bool, list[tuple[str, str]]]:
    from otel_infer._exporters.otlp.encoder import OtlpEncoder
    from otel_infer._exporters.otlp.transport import Refused
    from otel_infer._tools.cli.diagnosis import likely_cause, send_once

    records: list[Record] = []
    named = Settings(settings.service_name or "otel-infer")
    telemetry = CommandTelemetry(named, doctor=records.append)
    with telemetry, telemetry.run("doctor") as run, run.job(Job("check")):
        pass
    (request,) = OtlpEncoder().requests(records)
    answer, context = send_once(otlp, request.body), records[0].span_context
    rows = [("sent to", f"{otlp.address} by {otlp.protocol}")]
    if isinstance(answer, Refused):
        rows.append(("outcome", f"failed: {otlp.redact(answer.reason)}{otlp.note_on_withheld}"))
        return False, [*rows, ("likely cause", likely_cause(otlp, answer))]
    if answer.rejected_spans:
        return False, [*rows, ("outcome", f"rejected: {otlp.redact(answer.message)}")]
    rows.append(("outcome", f"accepted; look for trace {context.trace_id:032x}"))
    if not context.trace_flags.sampled:
        rows.append(("but", "OTEL_TRACES_SAMPLER would have dropped this trace in a service"))
    return context.trace_flags.sampled, rows


@click.command()
@otlp_options
def doctor(**arguments: str | None) -> None:
    """Find out why no spans arrive. Exits with 1 if none would."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # The diagnosis fails handshakes on purpose.
    switch_off_vendors_telemetry()
    sources = Sources()
    settings = read_settings(arguments, False, sources)
    sources.ignored |= providers.unusable({**providers.SAMPLER, **providers.LIMITS})
    _section("Settings", list(_setting_rows(settings, sources)))
    if ignored := _ignored_rows(settings, sources):
        _section("Ignored", ignored)
    _section(
        "Installed",
        [
            ("otel-infer", f"{__version__}, {core.NAME}, Python {platform.python_version()}"),
            ("opentelemetry-sdk", importlib.metadata.version("opentelemetry-sdk")),
            *((entry.runtime, _state_of(entry, settings)) for entry in registry()),
        ],
    )
    if settings.otlp is not None:
        arrived, rows = _send_test_trace(settings, settings.otlp)
        if not settings.otlp.named_for_us:
            rows.append(("note", "an application with a tracer provider uses that one's exporter"))
    else:
        off = "OTEL_SDK_DISABLED turns everything off"
        cause = off if settings.disabled else why_no_endpoint(sources)
        arrived, rows = False, [("outcome", "nothing is sent"), ("likely cause", cause)]
    _section("Test trace", rows)
    sys.exit(0 if arrived else 1)
