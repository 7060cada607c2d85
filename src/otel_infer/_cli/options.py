"""Options that several commands share."""

import re
from collections.abc import Callable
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


class Sizes(click.ParamType):  # type: ignore[type-arg]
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
