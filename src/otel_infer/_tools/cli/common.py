"""What several commands share: their options, their progress bar, and how they write output."""

import gc
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import click

from otel_infer._exporters.otlp.settings import PROTOCOLS
from otel_infer._util.errors import OtelInferError
from otel_infer._util.files import make_folder, replacing
from otel_infer._util.text import one_line, printable

PROFILE: Final = click.Path(exists=True, path_type=Path)
OUTPUT: Final = click.Path(dir_okay=False, path_type=Path)
_MIN_BYTES_FOR_PROGRESS: Final = 8 * 2**20
_REDRAW_SECONDS: Final = 0.1

endpoint_option = click.option(
    "--otlp-endpoint", metavar="URL", help="An OTLP receiver, such as http://localhost:4318."
)
protocol_option = click.option(
    "--otlp-protocol", type=click.Choice(PROTOCOLS), help="The default is http/protobuf."
)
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


def disable_vendor_telemetry() -> None:
    """Keep the runtimes from sending usage data to their makers, unless the user says otherwise."""
    for name in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY"):
        os.environ.setdefault(name, "1")


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"otel-infer: warning: {printable(warning)}", err=True)


def terminal_width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else 140


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Print the description, with a bar on a terminal. Yield the function that advances the bar."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(description, markup=False, highlight=False, soft_wrap=True)
        yield lambda amount: None
        return
    # Drawn between steps: a refreshing thread would take the GIL in the middle of a measured run.
    with Progress(console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=total)
        bar.console.print(description, markup=False, highlight=False)
        drawn_at = 0.0

        def advance(amount: int) -> None:
            nonlocal drawn_at
            bar.advance(task, amount)
            if time.monotonic() - drawn_at > _REDRAW_SECONDS:
                bar.refresh()
                drawn_at = time.monotonic()

        yield advance


@contextmanager
def status() -> Iterator[Callable[[str], None]]:
    """Yield a function that says what is under way. On a terminal, each text replaces the last."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda text: click.echo(printable(text), err=True)
        return
    with console.status("", refresh_per_second=2) as line:
        yield lambda text: line.update(Text(printable(text)))


@contextmanager
def reading_progress(paths: Sequence[Path]) -> Iterator[Callable[[int], None]]:
    """Show progress in bytes if the profiles are large. It also turns the garbage collector off."""
    from otel_infer._tools.importers.source import resolve

    # Millions of objects that all stay alive would have the collector walk them again and again.
    gc.disable()
    size = sum(file.stat().st_size for file in map(resolve, paths) if file.exists())
    if size < _MIN_BYTES_FOR_PROGRESS:
        yield lambda amount: None
    else:
        with progress(f"Reading {size >> 20} MiB", size) as advance:
            yield advance


@contextmanager
def writing(output: Path) -> Iterator[None]:
    """Turn an OSError in the block into a one-line error that names the output."""
    try:
        yield
    except OSError as error:
        raise OtelInferError(f"cannot write {output}: {one_line(error)}") from None


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is one of the inputs or is no regular file, and make its folder."""
    from otel_infer._tools.importers.source import resolve

    if output.exists():
        if any(file.exists() and output.samefile(file) for file in map(resolve, inputs)):
            raise OtelInferError(f"the output {output} would replace its input")
        if not output.is_file():
            raise OtelInferError(f"cannot write {output}: it is not a regular file")
    with writing(output):
        make_folder(output.resolve().parent)


def write_text(text: str, output: Path) -> None:
    with writing(output), replacing(output) as file:
        file.write(text.encode())
