"""What several commands share: options, a progress bar, and vendors' telemetry switched off."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from otel_infer._exporters.otlp.settings import PROTOCOLS

Command = TypeVar("Command", bound=Callable[..., Any])


def otlp_options(command: Command) -> Command:
    command = click.option(
        "--otlp-protocol",
        type=click.Choice(PROTOCOLS),
        help="The default is http/protobuf.",
    )(command)
    return click.option(
        "--otlp-endpoint", metavar="URL", help="An OTLP receiver, such as http://localhost:4318."
    )(command)


def measuring_options(command: Command) -> Command:
    options = [
        click.option("--runs", type=click.IntRange(1), default=20, help="Runs to measure."),
        click.option("--warmup", type=click.IntRange(0), default=3, help="Unmeasured runs first."),
        click.option(
            "--threads", type=click.IntRange(1, 4096), help="Threads within each operator."
        ),
        click.option(
            "--out",
            type=click.Path(path_type=Path),
            default="otel-infer-out",
            metavar="DIR",
            help="Where to write the results.",
        ),
    ]
    command = otlp_options(command)
    for option in reversed(options):
        command = option(command)
    return command


class Assignment(click.ParamType):  # type: ignore[type-arg]
    """NAME=VALUE."""

    def __init__(self, name: str, value_type: Any) -> None:
        self.name = name
        self._value_type = value_type

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, Any]:
        name, equals, text = value.partition("=")
        if not (name and equals and text):
            self.fail(f"{value!r} is not of the form {self.name}", param, ctx)
        return name, self._value_type.convert(text, param, ctx)


class SizesOption(click.ParamType):  # type: ignore[type-arg]
    """1,16 or 1x16, perhaps in brackets."""

    name = "N,N"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, ...]:
        parts = re.split("[,x]", inner) if (inner := value.strip("[]() ").rstrip(",")) else []
        return tuple(click.IntRange(0)(part, param, ctx) for part in parts)


def each_name_once(
    ctx: click.Context, param: click.Parameter, pairs: tuple[tuple[str, Any], ...]
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if values.setdefault(name, value) != value:
            raise click.BadParameter(f"{name} is given twice", ctx, param)
    return values


def switch_off_vendors_telemetry() -> None:
    for name in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY"):
        os.environ.setdefault(name, "1")


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances it."""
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
            if time.monotonic() - drawn_at > 0.1:
                bar.refresh()
                drawn_at = time.monotonic()

        yield advance
