"""Checks and converts the single values in a file. Each `parse_` function raises ValueError."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from decimal import Decimal
from string import hexdigits
from typing import Any, Final

from otel_infer._model import attributes as names
from otel_infer._model.records import Record
from otel_infer._util.text import encodable

# Small enough that a start, a duration and the present add up within 64 bits.
MAX_TIME_NS: Final = 2**61 + 2**60
VITALS: Final = (
    names.CPU_NS,
    names.QUEUE_WAIT_NS,
    names.THROTTLED_NS,
    names.GC_NS,
    names.COMPILE_NS,
    names.IDLE_NS,
    names.VOLUNTARY_SWITCHES,
    names.INVOLUNTARY_SWITCHES,
    names.MINOR_FAULTS,
    names.MAJOR_FAULTS,
)
_RUN_TYPES: Final[Mapping[str, type]] = {
    **dict.fromkeys((*VITALS, names.SLOW_TYPICAL_NS, names.SLOW_EXCESS_NS), int),
    **dict.fromkeys((names.SLOW_CAUSE, names.SLOW_EXPLANATION, names.SLOW_JOB), str),
    names.INPUT_SHAPES: str,
    names.SLOW_OWN_WORK: bool,
}
_JOB_TYPES: Final[Mapping[str, type]] = {
    names.JOB_TYPICAL_NS: int,
    names.PAUSE_NS: int,
    names.PAUSE_CAUSE: str,
}
_TYPE_NAMES: Final = {int: "a whole number from 0 up", str: "text", bool: "true or false"}


def _encodable_value(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_encodable_value, value))
    return encodable(value) if isinstance(value, str) else value


# Python's json, unlike msgspec, lets lone surrogates through. This decoder spells them out.
JSON_DECODER: Final = json.JSONDecoder(
    object_hook=lambda fields: {encodable(k): _encodable_value(v) for k, v in fields.items()}
)


def limit_depth(value: Any, levels: int = 8) -> Any:
    """Turn a value's deeper parts into text, since protobuf refuses some thirty levels."""
    if not isinstance(value, (dict, list, tuple)):
        return value
    if not levels:
        return repr(value)
    if isinstance(value, dict):
        return {key: limit_depth(item, levels - 1) for key, item in value.items()}
    return [limit_depth(item, levels - 1) for item in value]


def parse_int(value: Any, field: str) -> int:
    try:
        return int(value)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"{field} is {str(value)[:40]!r}, not a whole number") from None


def parse_uint(value: Any, field: str) -> int:
    """Parse a number that 63 bits hold, such as a Unix time or a duration."""
    if not 0 <= (number := parse_int(value, field)) < 2**63:
        raise ValueError(f"{field} is out of range")
    return number


def parse_time(microseconds: float | str | None, field: str) -> int:
    """Parse a time in microseconds, and return it in nanoseconds."""
    if microseconds is None:
        raise ValueError(f"it has no {field}")
    try:
        if isinstance(microseconds, int):
            time = microseconds * 1000
        else:
            # Through its digits: at the scale of Unix time, a float times 1000 is inexact.
            time = round(Decimal(str(microseconds)) * 1000)
    except (ArithmeticError, ValueError):
        raise ValueError(f"its {field} is {str(microseconds)[:40]!r}, not a number") from None
    if abs(time) >= MAX_TIME_NS:
        raise ValueError(f"its {field} is out of range")
    return time


def parse_enum(value: Any, words: tuple[str, ...]) -> int:
    """Return the index in `words` of a value given as a number, or as a word with any prefix."""
    name = str(value).replace(".", "_").rpartition("_")[2].upper()
    for number, word in enumerate(words):
        if name in (word, str(number)) or value == number:
            return number
    raise ValueError(f"{value!r} is none of {', '.join(words)}")


def parse_hex_id(text: Any, size: int) -> int:
    """Parse an id of `size` bytes. Jaeger and Tempo may leave out its leading zeros."""
    digits = str(text).removeprefix("0x")
    if not isinstance(text, str) or len(digits) > 2 * size or digits.strip(hexdigits):
        raise ValueError(f"{str(text)[:40]!r} is not an id of {size} bytes")
    return int(digits or "0", 16)


def _coerce(target: type, value: object) -> object | None:
    """Return the value as a `target`, or None if it cannot be one."""
    if target is bool:
        return {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower())
    if target is str:
        return value if isinstance(value, str) else None
    try:
        number = Decimal(str(value))
        return round(number) if 0 <= number <= 2**63 - 1 else None
    except ArithmeticError:
        return None


class TypeRestorer:
    """Restores the types of the attributes that reports read, which a backend may have changed.

    A value that cannot have its type stays as it is, so that a conversion loses nothing.
    """

    def __init__(self) -> None:
        self._unusable: Counter[tuple[str, type]] = Counter()

    def restore(self, record: Record) -> None:
        self._restore(record.run.attributes, _RUN_TYPES)
        for annotations in record.annotations.values():
            self._restore(annotations.attributes, _JOB_TYPES)

    def _restore(self, attributes: dict[str, Any], types: Mapping[str, type]) -> None:
        for key in attributes.keys() & types.keys():
            if (value := _coerce(types[key], attributes[key])) is None:
                self._unusable[key, types[key]] += 1
            else:
                attributes[key] = value

    def warnings(self) -> Iterator[str]:
        for (key, expected), count in sorted(self._unusable.items()):
            spans = "1 span" if count == 1 else f"{count} spans"
            yield f"{key} is not {_TYPE_NAMES[expected]} in {spans}, so reports take it as unknown"
