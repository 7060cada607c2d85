"""Fills the template in. Jinja escapes every name."""

import base64
import hashlib
import zlib
from importlib.resources import files

import jinja2

from otel_infer._tools.analysis.report import Report
from otel_infer._tools.reports import tables, verdicts
from otel_infer._tools.reports.html import charts
from otel_infer._util.text import duration, printable
from otel_infer._version import __version__


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def html_page(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        duration=duration, printable=printable, hue=lambda name: zlib.crc32(name.encode()) % 50
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = _asset("report.js")
    return environment.from_string(_asset("report.html")).render(
        report=report,
        tables=tables,
        verdicts=verdicts,
        charts=charts,
        version=__version__,
        style=_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
