"""What the commands that read profiles share."""

import gc
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from otel_infer._cli.progress import progress
from otel_infer._model.records import Record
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
def reading(paths: Sequence[Path]) -> Iterator[Callable[[int], None]]:
    from otel_infer._offline.importers.folders import resolve

    # Millions of objects that all stay alive would have the collector walk them again and again.
    gc.disable()
    size = sum(file.stat().st_size for file in map(resolve, paths) if file.exists())
    if size < _WORTH_A_BAR_BYTES:
        yield lambda size: None
    else:
        with progress(f"Reading {size >> 20} MiB", size) as advance:
            yield advance


def read_records(path: Path, model: str | None, run: str | None) -> list[Record]:
    from otel_infer._offline.importers.files import ProfileFile

    file = ProfileFile(path, model, run=run, only_runs=False)
    with reading([path]) as advance:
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
    from otel_infer._offline.importers.folders import resolve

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
