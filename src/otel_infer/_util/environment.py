"""Reads a setting from an argument, else a variable, else its default, and remembers which."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from otel_infer._util.errors import ConfigurationError

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Choice:
    value: object
    source: str


class Sources:
    def __init__(self) -> None:
        self.chosen: dict[str, Choice] = {}

    def pick(
        self, name: str, argument: object, *variables: str, parse: Callable[[Any], T], default: T
    ) -> T:
        """`parse` takes the argument or a variable's text, and raises ValueError or TypeError."""
        given, source = argument, name
        for variable in variables if argument is None else ():
            # By the specification, an empty variable is an unset one.
            if text := os.environ.get(variable, "").strip():
                given, source = text, variable
                break
        if given is None:
            self.chosen[name] = Choice(default, "default")
            return default
        try:
            value = parse(given)
        except (ValueError, TypeError) as error:
            raise ConfigurationError(f"{source}: {error}") from None
        self.chosen[name] = Choice(value, "argument" if source == name else source)
        return value


def boolean(value: object) -> bool:
    word = str(value).lower()
    if word not in ("true", "false", "1", "0"):
        raise ValueError(f"expected true or false, not {value!r}")
    return word in ("true", "1")


def number(value: str | float) -> float:
    try:
        return float(value)
    except ValueError:
        raise ValueError(f"expected a number, not {value!r}") from None


def positive_integer(value: object) -> int:
    if not str(value).isdecimal() or int(str(value)) < 1:
        raise ValueError(f"expected a whole number above 0, not {value!r}")
    return int(str(value))


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected a string, not {type(value).__name__}")
    return value


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := text(value).lower()) not in choices:
            raise ValueError(f"expected {' or '.join(choices)}, not {value!r}")
        return word

    return parse
