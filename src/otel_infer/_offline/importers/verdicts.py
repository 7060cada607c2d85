"""Gives the attributes of vitals and verdicts their types back, which a file may have lost."""

from collections import Counter
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, Final

from otel_infer._model import attributes as names
from otel_infer._model.records import Record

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
_OF_A_RUN: Final[Mapping[str, type]] = {
    **dict.fromkeys((*VITALS, names.SLOW_TYPICAL_NS, names.SLOW_EXCESS_NS), int),
    **dict.fromkeys((names.SLOW_CAUSE, names.SLOW_EXPLANATION, names.SLOW_JOB), str),
    names.INPUT_SHAPES: str,
    names.SLOW_OWN_WORK: bool,
}
_OF_A_JOB: Final[Mapping[str, type]] = {
    names.JOB_TYPICAL_NS: int,
    names.PAUSE_NS: int,
    names.PAUSE_CAUSE: str,
}
_WORDS: Final = {int: "a whole number from 0 up", str: "text", bool: "true or false"}


def _as(kind: type, value: object) -> object | None:
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower())
    if kind is str:
        return value if isinstance(value, str) else None
    try:
        number = Decimal(str(value))
        return round(number) if 0 <= number <= 2**63 - 1 else None
    except ArithmeticError:
        return None


class TypeRestorer:
    """A value that cannot have its type stays as it is, so that a conversion loses nothing."""

    def __init__(self) -> None:
        self._unusable: Counter[tuple[str, type]] = Counter()

    def restore(self, record: Record) -> None:
        self._restore(record.run.attributes, _OF_A_RUN)
        for own in record.annotations.values():
            self._restore(own.attributes, _OF_A_JOB)

    def _restore(self, attributes: dict[str, Any], kinds: Mapping[str, type]) -> None:
        for key in attributes.keys() & kinds.keys():
            if (value := _as(kinds[key], attributes[key])) is None:
                self._unusable[key, kinds[key]] += 1
            else:
                attributes[key] = value

    def warnings(self) -> Iterator[str]:
        for (key, kind), count in sorted(self._unusable.items()):
            spans = f"{count} span{'s' * (count > 1)}"
            yield f"{key} is not {_WORDS[kind]} in {spans}, so reports take it as unknown"
