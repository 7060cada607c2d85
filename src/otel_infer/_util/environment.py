"""Reads a setting from an argument, else a variable, else its default, and remembers which."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from otel_infer._util.errors import ConfigurationError
from otel_infer._util.log import warn

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Choice:
    """A setting's value, and the argument, variable or default that it came from."""

    value: object
    source: str


class PartlyUsableError(ValueError):
    """A value has bad parts, and `rest` is what can be used without them."""

    def __init__(self, message: str, rest: Any) -> None:
        super().__init__(message)
        self.rest = rest


def read(variable: str) -> str:
    """Return a variable's text. By the specification, an empty variable is an unset one."""
    return os.environ.get(variable, "").strip()


class Sources:
    """Picks settings, and records where each came from for `otel-infer doctor`."""

    def __init__(self) -> None:
        self.chosen: dict[str, Choice] = {}
        self.ignored: dict[str, str] = {}  # standard variables, with what is wrong with each

    def pick(
        self, name: str, argument: object, *variables: str, parse: Callable[[Any], T], default: T
    ) -> T:
        """Return the first usable value of the argument and the variables, or the default.

        `parse` takes the argument or a variable's text, and raises ValueError or TypeError.
        """
        offers = [(name, argument), *((variable, read(variable) or None) for variable in variables)]
        for source, given in offers:
            if given is None:
                continue
            try:
                value = parse(given)
            except (ValueError, TypeError) as error:
                self.refuse(source, str(error))
                if not isinstance(error, PartlyUsableError):
                    continue
                value = error.rest
            self.chosen[name] = Choice(value, source if source in variables else "argument")
            return value
        self.chosen[name] = Choice(default, "default")
        return default

    def refuse(self, source: str, reason: str) -> None:
        """Raise for a bad value. A standard variable only warns: it may be for another reader."""
        if not source.startswith("OTEL_") or source.startswith("OTEL_INFER_"):
            raise ConfigurationError(f"{source}: {reason}") from None
        self.ignored[source] = reason
        warn("%s: %s; that is ignored", source, reason, topic=source)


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


def path(value: "str | os.PathLike[str]") -> Path:
    if not os.fspath(value):
        raise ValueError("the path is empty")
    try:
        # Absolute, so that a later chdir does not move the files.
        return Path(value).expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"{value} is in a home folder that is not known") from None


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := text(value).lower()) not in choices:
            raise ValueError(f"expected {' or '.join(choices)}, not {value!r}")
        return word

    return parse
