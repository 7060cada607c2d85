"""otel-infer diff"""

import re
import sys
from pathlib import Path

import click

from otel_infer._cli import reading


def _share(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    # Without the sign, 0.1 could mean a tenth or a thousandth.
    if not re.fullmatch(r"\d+(\.\d+)? ?%", text):
        raise click.BadParameter(f"{text!r} is not a percentage such as 10%", ctx, param)
    return float(text[:-1]) / 100


@click.command(context_settings={"show_default": True})
@click.argument("before", type=reading.PROFILE)
@click.argument("after", type=reading.PROFILE)
@click.option(
    "--fail-over",
    metavar="10%",
    callback=_share,
    help="Exit with 1 if the run, or a job of at least 2% of it, is slower by more than this.",
)
@click.option("--format", type=click.Choice(["table", "json", "markdown"]), default="table")
@reading.warmup_option
@reading.top_option
@reading.run_option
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
    from otel_infer._offline.analysis.comparison import make_comparison
    from otel_infer._offline.analysis.loading import load_samples
    from otel_infer._offline.reports.formats import render

    with reading.reading([before, after]) as advance:
        old, new = (
            load_samples([file], warmup, None, advance, "model", run) for file in (before, after)
        )
    found = make_comparison(old, new, fail_over)
    reading.print_warnings(found.warnings)
    reading.write_text(render(found, format, top=top, width=reading.terminal_width()), None, format)
    sys.exit(int(found.regressed))
