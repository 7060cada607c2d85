"""Fills in the templates of the HTML report. Jinja escapes every name."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Final

import jinja2

from otel_infer._tools.analysis.results import Report
from otel_infer._tools.reports import conclusions, tables
from otel_infer._tools.reports.blocks import Prose, Section
from otel_infer._tools.reports.generations import call_tables
from otel_infer._tools.reports.html import charts, flame
from otel_infer._util.text import counted, duration, printable
from otel_infer._version import __version__

_MAX_MODELS: Final = 50  # that have more than a row in the overview


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _shown(value: object) -> object:
    """Spell out the control characters in any text that is not already markup."""
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=duration, counted=counted)
    environment.tests["prose"] = lambda text: isinstance(text, Prose)
    environment.globals.update(
        charts=charts, conclusions=conclusions, flame=flame, tables=tables, call_tables=call_tables
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("report.html")


def html_page(report: Report, profile: Sequence[Section]) -> str:
    script = _asset("report.js")
    # A profile's models are its sizes or variants, and need no triage.
    models = report.models if profile else conclusions.by_urgency(report.models)
    return _template().render(
        models=models,
        detailed=models[:_MAX_MODELS],
        warnings=report.warnings,
        profile=profile,
        version=__version__,
        style=_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
