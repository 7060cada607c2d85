"""Reads and writes exec_time.json."""

import json
import re
from pathlib import Path
from typing import Any, Final

from otel_infer._exporters.exec_time.rules import MAX_SIZE, UNSUPPORTED, Key, Times
from otel_infer._util.errors import ExecTimeError
from otel_infer._util.files import replacing
from otel_infer._util.text import one_line

# onert's reader decodes no escapes, and loses an entry whose name holds one.
_NEEDS_ESCAPE: Final = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')
_EMPTY: Final = ("", "{")  # onert writes an empty table as a lone brace


def storable(name: str) -> str:
    return _NEEDS_ESCAPE.sub("_", name)


def read(path: Path) -> dict[Key, Times]:
    """A missing file is an empty table."""
    try:
        if path.exists() and not path.is_file():
            raise ExecTimeError(f"cannot read {path}: it is not a regular file")
        content = path.read_bytes()
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ExecTimeError(f"cannot read {path}: {one_line(error)}") from None
    try:
        text = content.decode(json.detect_encoding(content)).strip()
        return {} if text in _EMPTY else _entries(json.loads(text, object_pairs_hook=_unique))
    except (ValueError, RecursionError) as error:
        raise ExecTimeError(
            f"{path} is not an exec-time table ({one_line(error)}); mend it or move it away"
        ) from None


def _unique(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of two equal keys one would be lost at the next flush."""
    unique: dict[str, Any] = {}
    for name, value in members:
        if name in unique:
            raise ValueError(f"{name!r} occurs twice")
        unique[name] = value
    return unique


def _members(value: object, place: str) -> list[tuple[str, Any]]:
    if not isinstance(value, dict):
        raise ValueError(f"{place} must be an object")
    return list(value.items())


def _entries(document: object) -> dict[Key, Times]:
    table: dict[Key, Times] = {}
    for backend, operations in _members(document, "the top level"):
        for operation, flags in _members(operations, repr(backend)):
            place = f"{operation!r} on {backend!r}"
            for flag, pairs in _members(flags, place):
                if flag not in ("0", "1"):
                    raise ValueError(f'{place} has the key {flag!r}, not "0" or "1"')
                key = (storable(backend), storable(operation), flag == "1")
                if key in table:
                    raise ValueError(f"{place} occurs twice, in two spellings")
                table[key] = _times(pairs, place)
    return table


def _times(pairs: object, place: str) -> Times:
    if not isinstance(pairs, list):
        raise ValueError(f"{place} must hold a list of [size, time] pairs")
    times: Times = {}
    for pair in pairs:
        match pair:
            case [int(size), int(time)] if (
                0 <= size <= MAX_SIZE and time >= 0 and bool not in (type(size), type(time))
            ):
                times[size] = time
            case _:
                found = json.dumps(pair)[:40]
                raise ValueError(f"{place} holds {found}, not a pair of whole numbers from 0 up")
    return next(({size: time} for size, time in times.items() if time == UNSUPPORTED), times)


def write(path: Path, table: dict[Key, Times]) -> None:
    document: dict[str, dict[str, dict[str, list[tuple[int, int]]]]] = {}
    for (backend, operation, quantized), times in sorted(table.items()):
        if times:
            flags = document.setdefault(backend, {}).setdefault(operation, {})
            flags[str(int(quantized))] = sorted(times.items())
    with replacing(path) as file:
        file.write(json.dumps(document, ensure_ascii=False).encode() + b"\n")
