"""otel-infer report"""

from pathlib import Path

import click

from otel_infer._cli import reading


@click.command(context_settings={"show_default": True})
@click.argument("files", type=reading.PROFILE, nargs=-1, required=True)
@click.option(
    "--format", type=click.Choice(["table", "json", "markdown", "csv", "html"]), default="table"
)
@click.option("-o", "--output", type=reading.OUTPUT, help="The default is standard output.")
@reading.warmup_option
@reading.top_option
@reading.model_option
@reading.run_option
def report(
    files: tuple[Path, ...],
    format: str,
    output: Path | None,
    warmup: int,
    top: int,
    model: str | None,
    run: str | None,
) -> None:
    """Show the slow runs by cause, and where the time went."""
    from otel_infer._offline.analysis.breakdown import make_report
    from otel_infer._offline.analysis.loading import load_samples
    from otel_infer._offline.reports.formats import render

    if output is not None:
        reading.check_output(output, files)
    with reading.reading(files) as advance:
        found = make_report(load_samples(files, warmup, model, advance, run=run), format == "html")
    reading.print_warnings(found.warnings)
    reading.write_text(
        render(found, format, top=top, width=reading.terminal_width()), output, format
    )
