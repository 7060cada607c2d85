"""The `doctor` command, which prints the settings and the runtimes, and sends a test trace."""

import importlib.metadata
import importlib.util
import os
import platform
import sys
from collections.abc import Iterator

import click

from otel_infer._adapters.registry import Registration, registry
from otel_infer._core import core
from otel_infer._exporters.otlp.settings import why_no_endpoint
from otel_infer._setup import providers
from otel_infer._setup.settings import Settings, read_settings
from otel_infer._tools.cli import common
from otel_infer._util.environment import Sources
from otel_infer._util.text import one_line, printable
from otel_infer._version import __version__

_SDK_PREFIXES = (
    "OTEL_TRACES_",
    "OTEL_RESOURCE_",
    "OTEL_SPAN_",
    "OTEL_ATTRIBUTE_",
    "OTEL_EVENT_",
    "OTEL_LINK_",
)


def _print_section(title: str, rows: list[tuple[str, str]]) -> None:
    click.echo(title)
    width = max(len(name) for name, _ in rows)
    for name, text in rows:
        click.echo(printable(f"  {name:{width}}  {text}"))
    click.echo()


def _setting_rows(settings: Settings, sources: Sources) -> Iterator[tuple[str, str]]:
    """Yield each setting's name, and its value and source. Credentials are left out."""
    for name, choice in sources.chosen.items():
        value = "not set" if choice.value is None else choice.value
        if name == "otlp_endpoint" and choice.value:
            value = settings.otlp.address if settings.otlp else "not used"
        elif name == "otlp_headers" and settings.otlp:
            value = ", ".join(f"{header}=***" for header in settings.otlp.headers) or "none"
        yield name, f"{value}  ({choice.source})"
    for name, text in sorted(os.environ.items()):
        if name.startswith(_SDK_PREFIXES) and name not in sources.ignored:
            yield name, f"{text}  (environment)"
        elif name.lower().endswith("_proxy"):
            yield name, f"{text.rpartition('@')[2]}  (environment)"


def _ignored_rows(settings: Settings, sources: Sources) -> list[tuple[str, str]]:
    withheld = settings.otlp.withheld if settings.otlp else ()
    return [*sources.ignored.items(), *((name, "it is for another endpoint") for name in withheld)]


def _runtime_status(entry: Registration, settings: Settings) -> str:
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


@click.command()
@common.endpoint_option
@common.protocol_option
def doctor(**arguments: str | None) -> None:
    """Find out why no spans arrive. Exits with 1 if none would."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # The diagnosis fails handshakes on purpose.
    common.disable_vendor_telemetry()
    sources = Sources()
    settings = read_settings(arguments, False, sources)
    sources.ignored |= providers.unusable({**providers.SAMPLER, **providers.LIMITS})
    _print_section("Settings", list(_setting_rows(settings, sources)))
    if ignored := _ignored_rows(settings, sources):
        _print_section("Ignored", ignored)
    _print_section(
        "Installed",
        [
            ("otel-infer", f"{__version__}, {core.NAME}, Python {platform.python_version()}"),
            ("opentelemetry-sdk", importlib.metadata.version("opentelemetry-sdk")),
            *((entry.runtime, _runtime_status(entry, settings)) for entry in registry()),
        ],
    )
    if settings.otlp is not None:
        from otel_infer._tools.cli.diagnosis import send_test_trace  # It imports protobuf.

        arrived, rows = send_test_trace(settings, settings.otlp)
        if not settings.otlp.is_own_endpoint:
            rows.append(("note", "an application with a tracer provider uses that one's exporter"))
    else:
        off = "OTEL_SDK_DISABLED turns everything off"
        cause = off if settings.disabled else why_no_endpoint(sources)
        arrived, rows = False, [("outcome", "nothing is sent"), ("likely cause", cause)]
    _print_section("Test trace", rows)
    sys.exit(0 if arrived else 1)
