"""otel-infer explain"""

from pathlib import Path

import click

from otel_infer._cli import reading


@click.command(context_settings={"show_default": True})
@click.argument("files", type=reading.PROFILE, nargs=-1, required=True)
@click.option(
    "--trace-id",
    metavar="ID",
    help="A trace id, its first digits or a traceparent. The default is the slowest run.",
)
@click.option("--span-id", metavar="ID", help="One run, where a trace holds several.")
@click.option("--format", type=click.Choice(["table", "json", "markdown"]), default="table")
@click.option("-o", "--output", type=reading.OUTPUT, help="The default is standard output.")
@reading.warmup_option
@reading.top_option
@reading.model_option
@reading.run_option
def explain(
    files: tuple[Path, ...],
    trace_id: str | None,
    span_id: str | None,
    format: str,
    output: Path | None,
    warmup: int,
    top: int,
    model: str | None,
    run: str | None,
) -> None:
    """Show why one run was slow, and its jobs against the baseline."""
    from otel_infer._offline.analysis.loading import load_samples
    from otel_infer._offline.analysis.picking import Wanted, make_explanation
    from otel_infer._offline.reports.formats import render

    wanted = Wanted(trace_id, span_id)
    if output is not None:
        reading.check_output(output, files)
    with reading.reading(files) as advance:
        found = make_explanation(load_samples(files, warmup, model, advance, run=run), wanted)
    reading.print_warnings(found.warnings)
    reading.write_text(
        render(found, format, top=top, width=reading.terminal_width()), output, format
    )
