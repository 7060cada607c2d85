"""The commands that analyse profiles: `report`, `diff` and `explain`."""

import re
import sys
from pathlib import Path
from typing import Any

import click

from otel_infer._tools.cli import common
from otel_infer._util.errors import ProfileError

_output_option = click.option(
    "-o", "--output", type=common.OUTPUT, help="The default is standard output."
)
_warmup_option = click.option(
    "--warmup", type=click.IntRange(0), default=0, help="Skip each model's first runs in each file."
)
_top_option = click.option(
    "--top", type=click.IntRange(1), default=10, help="Jobs to list in tables."
)


def _load(
    files: tuple[Path, ...], output: Path | None, warmup: int, model: str | None, run: str | None
) -> Any:
    """Return the samples in the files. The output is checked first, since reading can be slow."""
    from otel_infer._tools.analysis.loading import load_samples

    if output is not None:
        common.check_output(output, files)
    with common.reading_progress(files) as advance:
        return load_samples(files, warmup, model, advance, run=run)


def _show(
    result: Any, format: str, top: int, output: Path | None = None, full: bool = False
) -> None:
    """Print an analysis's warnings, and render it to the output or to standard output."""
    from otel_infer._tools.reports.formats import render

    common.print_warnings(result.warnings)
    text = render(result, format, top=top, width=common.terminal_width(), full=full)
    if output is not None:
        common.write_text(text, output)
    else:
        # A file's format fixes its encoding, and only a table is for the terminal's.
        click.echo(text if format == "table" else text.encode(), nl=False)


@click.command(context_settings={"show_default": True})
@click.argument("files", type=common.PROFILE, nargs=-1, required=True)
@click.option(
    "--format", type=click.Choice(["table", "json", "markdown", "csv", "html"]), default="table"
)
@click.option("--full", is_flag=True, help="Print every table, and not only a screen of them.")
@_output_option
@_warmup_option
@_top_option
@common.model_option
@common.run_option
def report(format: str, output: Path | None, top: int, full: bool, **options: Any) -> None:
    """Show the slow runs by cause, and where the time went."""
    from otel_infer._tools.analysis.breakdown import make_report

    samples = _load(output=output, **options)
    _show(make_report(samples, format == "html"), format, top, output, full)


def _parse_percentage(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    # Without the sign, 0.1 could mean a tenth or a thousandth.
    if not re.fullmatch(r"\d+(\.\d+)? ?%", text):
        raise click.BadParameter(f"{text!r} is not a percentage such as 10%", ctx, param)
    return float(text[:-1]) / 100


@click.command(context_settings={"show_default": True})
@click.argument("before", type=common.PROFILE)
@click.argument("after", type=common.PROFILE)
@click.option(
    "--fail-over",
    metavar="10%",
    callback=_parse_percentage,
    help="Exit with 1 if the run, or a job of at least 2% of it, is slower by more than this, "
    "and with 2 if there are too few runs to judge.",
)
@click.option("--format", type=click.Choice(["table", "json", "markdown"]), default="table")
@_warmup_option
@_top_option
@common.run_option
def diff(
    before: Path,
    after: Path,
    fail_over: float | None,
    format: str,
    warmup: int,
    top: int,
    run: str | None,
) -> None:
    """Show what became slower, faster, new or gone."""
    from otel_infer._tools.analysis.comparison import make_comparison
    from otel_infer._tools.analysis.loading import load_samples

    with common.reading_progress([before, after]) as advance:
        old = load_samples([before], warmup, None, advance, "model", run)
        new = load_samples([after], warmup, None, advance, "model", run)
    comparison = make_comparison(old, new, fail_over)
    _show(comparison, format, top)
    if fail_over is not None and comparison.inconclusive and not comparison.regressed:
        raise ProfileError("--fail-over cannot pass a model that has too few runs to judge")
    sys.exit(int(comparison.regressed))


@click.command(context_settings={"show_default": True})
@click.argument("files", type=common.PROFILE, nargs=-1, required=True)
@click.option(
    "--trace-id",
    metavar="ID",
    help="A trace id, its first digits or a traceparent. The default is the slowest request.",
)
@click.option("--span-id", metavar="ID", help="One run or call, where a trace holds several.")
@click.option("--format", type=click.Choice(["table", "json", "markdown"]), default="table")
@_output_option
@_warmup_option
@_top_option
@common.model_option
@common.run_option
def explain(format: str, output: Path | None, top: int, **options: Any) -> None:
    """Show where one request's time went, down to its jobs."""
    from otel_infer._tools.analysis.explanation import RunQuery, make_explanation

    selection = RunQuery(options.pop("trace_id"), options.pop("span_id"))
    samples = _load(output=output, **options)
    _show(make_explanation(samples, selection), format, top, output)
