"""The commands that analyse profiles: `report`, `diff` and `explain`."""

import gc
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from otel_infer._model.records import Record
from otel_infer._tools.cli import reading
from otel_infer._tools.cli.options import progress
from otel_infer._util.errors import OtelInferError, ProfileError
from otel_infer._util.files import make_folder, replacing
from otel_infer._util.text import one_line, printable

PROFILE = click.Path(exists=True, path_type=Path)
OUTPUT = click.Path(dir_okay=False, path_type=Path)
_WORTH_A_BAR_BYTES = 8 * 2**20

model_option = click.option(
    "--model",
    metavar="NAME",
    help="For a file that names no model. The default is the file's name.",
)
run_option = click.option(
    "--run",
    metavar="NAME",
    help="The name of the slices or spans that are runs, in another program's trace.",
)
warmup_option = click.option(
    "--warmup", type=click.IntRange(0), default=0, help="Skip each model's first runs in each file."
)
top_option = click.option(
    "--top", type=click.IntRange(1), default=10, help="Jobs to list in tables."
)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"otel-infer: warning: {printable(warning)}", err=True)


def terminal_width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else 140


@contextmanager
def showing_progress(paths: Sequence[Path]) -> Iterator[Callable[[int], None]]:
    from otel_infer._tools.importers.source import resolve

    # Millions of objects that all stay alive would have the collector walk them again and again.
    gc.disable()
    size = sum(file.stat().st_size for file in map(resolve, paths) if file.exists())
    if size < _WORTH_A_BAR_BYTES:
        yield lambda size: None
    else:
        with progress(f"Reading {size >> 20} MiB", size) as advance:
            yield advance


def read_records(path: Path, model: str | None, run: str | None) -> list[Record]:
    from otel_infer._tools.importers.files import ProfileFile

    file = ProfileFile(path, model, run=run, only_runs=False)
    with showing_progress([path]) as advance:
        records = list(file.records(advance))
    if not records:
        raise ProfileError(f"{path}: no runs")
    if file.placed_at_present:
        file.warnings.append(
            f"{path}: its clock has no known origin, so it is placed at the present"
        )
    print_warnings(file.warnings)
    return records


@contextmanager
def writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OtelInferError(f"cannot write {output}: {one_line(error)}") from None


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    from otel_infer._tools.importers.source import resolve

    if output.exists():
        if any(file.exists() and output.samefile(file) for file in map(resolve, inputs)):
            raise OtelInferError(f"the output {output} would replace its input")
        if not output.is_file():
            raise OtelInferError(f"cannot write {output}: it is not a regular file")
    with writing(output):
        make_folder(output.resolve().parent)


def write_text(text: str, output: Path | None, format: str) -> None:
    if output is not None:
        with writing(output), replacing(output) as file:
            file.write(text.encode())
    else:
        # A file's format fixes its encoding, and only a table is for the terminal's.
        click.echo(text if format == "table" else text.encode(), nl=False)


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
    from otel_infer._tools.analysis.breakdown import make_report
    from otel_infer._tools.analysis.loading import load_samples
    from otel_infer._tools.reports.formats import render

    if output is not None:
        reading.check_output(output, files)
    with reading.showing_progress(files) as advance:
        found = make_report(load_samples(files, warmup, model, advance, run=run), format == "html")
    reading.print_warnings(found.warnings)
    reading.write_text(
        render(found, format, top=top, width=reading.terminal_width()), output, format
    )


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
    from otel_infer._tools.analysis.comparison import make_comparison
    from otel_infer._tools.analysis.loading import load_samples
    from otel_infer._tools.reports.formats import render

    with reading.showing_progress([before, after]) as advance:
        old, new = (
            load_samples([file], warmup, None, advance, "model", run) for file in (before, after)
        )
    found = make_comparison(old, new, fail_over)
    reading.print_warnings(found.warnings)
    reading.write_text(render(found, format, top=top, width=reading.terminal_width()), None, format)
    sys.exit(int(found.regressed))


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
    from otel_infer._tools.analysis.loading import load_samples
    from otel_infer._tools.analysis.picking import Wanted, make_explanation
    from otel_infer._tools.reports.formats import render

    wanted = Wanted(trace_id, span_id)
    if output is not None:
        reading.check_output(output, files)
    with reading.showing_progress(files) as advance:
        found = make_explanation(load_samples(files, warmup, model, advance, run=run), wanted)
    reading.print_warnings(found.warnings)
    reading.write_text(
        render(found, format, top=top, width=reading.terminal_width()), output, format
    )
