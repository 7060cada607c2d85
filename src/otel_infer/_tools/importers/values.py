"""Checks and converts the single values in a file. Each `parse_` function raises ValueError."""

import functools
import json
import re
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
MICROSECOND: Final = 10**3
MILLISECOND: Final = 10**6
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
_TYPES: Final[Mapping[str, type]] = {
    **dict.fromkeys((*VITALS, names.CONCURRENCY, names.RUNTIME_THREADS, names.JOBS_DROPPED), int),
    **dict.fromkeys((names.STEP_INDEX, names.STEPS, names.SLOW_STEPS, names.BATCH_SIZE), int),
    **dict.fromkeys((names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.CHILDREN_DROPPED), int),
    **dict.fromkeys((names.SLOW_CAUSE, names.SLOW_EXPLANATION, names.SLOW_JOB), str),
    **dict.fromkeys((names.INPUT_SHAPES, names.PAUSE_CAUSE), str),
    names.SLOW_OWN_WORK: bool,
}
# Our times, sizes and counts, among which are those named after a device or an event.
_INTEGER_KEYS: Final = re.compile(r"infer\.(memory\..*|.*(_ns|\.count|\.flops))", re.DOTALL)
_BOOLEANS: Final = {"true": True, 1: True, "false": False, 0: False}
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


def _whole_number(value: Any) -> int | None:
    """Return the integer that 2, 2.0, "2" or "2.0" stands for, or None for any other value."""
    try:
        if isinstance(value, int) or (isinstance(value, str) and value.isdecimal()):
            return int(value)
        number = Decimal(value if isinstance(value, float) else str(value))
        # The bound comes first, since the integer of 1e999999 would take long to make.
        return int(number) if abs(number) <= 2**64 and number == int(number) else None
    except (ArithmeticError, ValueError):
        return None


def decode_float(text: str) -> int | float:
    """Decode a JSON number with a point or an exponent. A whole one keeps all of its digits."""
    number = float(text)
    whole = _whole_number(text) if number.is_integer() else None
    return number if whole is None else whole


def parse_int(value: Any, field: str) -> int:
    if (number := _whole_number(value)) is None:
        raise ValueError(f"{field} is {str(value)[:40]!r}, not a whole number")
    return number


def parse_uint(value: Any, field: str) -> int:
    """Parse a number that 63 bits hold, such as a Unix time or a duration."""
    if not 0 <= (number := parse_int(value, field)) < 2**63:
        raise ValueError(f"{field} is out of range")
    return number


def parse_time(value: float | str | None, field: str, unit: int = MICROSECOND) -> int:
    """Parse a time in some unit, and return it in nanoseconds."""
    if value is None:
        raise ValueError(f"it has no {field}")
    try:
        # Through its digits: at the scale of Unix time, a float times 1000 is inexact.
        time = value * unit if isinstance(value, int) else round(Decimal(str(value)) * unit)
    except (ArithmeticError, ValueError):
        raise ValueError(f"its {field} is {str(value)[:40]!r}, not a number") from None
    if abs(time) >= MAX_TIME_NS:
        raise ValueError(f"its {field} is out of range")
    return time


def parse_enum(value: Any, words: tuple[str, ...]) -> int:
    """Return the index in `words` of a value given as a number, or as a word with any prefix."""
    if (name := str(value).replace(".", "_").rpartition("_")[2].upper()) in words:
        return words.index(name)
    if (number := _whole_number(value)) is not None and 0 <= number < len(words):
        return number
    raise ValueError(f"{value!r} is none of {', '.join(words)}")


def parse_hex_id(text: Any, size: int) -> int:
    """Parse an id of `size` bytes. Jaeger and Tempo may leave out its leading zeros."""
    digits = str(text).removeprefix("0x")
    if not isinstance(text, str) or len(digits) > 2 * size or digits.strip(hexdigits):
        raise ValueError(f"{str(text)[:40]!r} is not an id of {size} bytes")
    return int(digits or "0", 16)


@functools.lru_cache(maxsize=1024)
def _type_of(key: str) -> type | None:
    return int if _INTEGER_KEYS.fullmatch(key) else _TYPES.get(key)


def _coerce(target: type, value: object) -> object | None:
    """Return the value as a `target`, or None if it cannot be one."""
    if target is bool:
        number = _whole_number(value)
        return _BOOLEANS.get(str(value).lower() if number is None else number)
    if target is str:
        return value if isinstance(value, str) else None
    try:
        decimal = Decimal(str(value))
        return round(decimal) if 0 <= decimal <= 2**63 - 1 else None
    except ArithmeticError:
        return None


class TypeRestorer:
    """Restores the types of the attributes that reports read, which a backend may have changed.

    A value that cannot have its type stays as it is, so that a conversion loses nothing.
    """

    def __init__(self) -> None:
        self._unusable: Counter[tuple[str, type]] = Counter()

    def restore(self, record: Record) -> None:
        self._restore(record.run.attributes)
        for annotations in record.annotations.values():
            self._restore(annotations.attributes)

    def _restore(self, attributes: dict[str, Any]) -> None:
        for key, found in attributes.items():
            if (expected := _type_of(key)) is None:
                continue
            if (value := _coerce(expected, found)) is None:
                self._unusable[key, expected] += 1
            else:
                attributes[key] = value

    def warnings(self) -> Iterator[str]:
        for (key, expected), count in sorted(self._unusable.items()):
            spans = "1 span" if count == 1 else f"{count} spans"
            yield f"{key} is not {_TYPE_NAMES[expected]} in {spans}, so reports take it as unknown"
