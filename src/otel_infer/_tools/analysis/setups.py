"""Notes how a model was set up: its version, runtime, threads and precision."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from otel_infer._model import attributes as names
from otel_infer._model.flops import precision_of
from otel_infer._model.jobs import Job
from otel_infer._tools.analysis.run_log import whole_number

PRECISION: Final = "precision"
_FACTS: Final = {
    "model version": names.MODEL_VERSION,
    "runtime": names.RUNTIME_NAME,
    "runtime version": names.RUNTIME_VERSION,
    "threads": names.RUNTIME_THREADS,
    PRECISION: names.RUNTIME_PRECISION,
}
_TYPE: Final = re.compile(r"\b(\w+)\[")
_MAX_VALUES: Final = 4


@dataclass(frozen=True, slots=True)
class SetupRow:
    """One fact of the two sides' setups. A value is empty where the side does not say."""

    name: str
    before: str
    after: str

    @property
    def differs(self) -> bool:
        return bool(self.before and self.after) and self.before != self.after


class Setup:
    """The values that a model's runs give for each fact, and the types that its jobs take."""

    def __init__(self) -> None:
        self._values: dict[str, set[str]] = {name: set() for name in _FACTS}
        self._job_types: set[str] = set()
        self._is_quantized = False

    def add_run(self, attributes: Mapping[str, object]) -> None:
        for name, key in _FACTS.items():
            if value := attributes.get(key):
                number = whole_number(value) if key == names.RUNTIME_THREADS else None
                self._values[name].add(str(number or value))

    def add_job(self, job: Job) -> None:
        self._is_quantized |= job.quantized
        self._job_types.update(_TYPE.findall(str(job.attributes.get(names.INPUT_SHAPES, ""))))

    def facts(self) -> dict[str, str]:
        """Describe each fact. Where no run says its precision, that is told from the jobs."""
        floats = {name for name in map(precision_of, self._job_types) if name and "float" in name}
        precision = _listed(self._values[PRECISION], "or") or _listed(floats, "and")
        if self._is_quantized:
            precision = f"quantised, with {precision}" if precision else "quantised"
        facts = {name: _listed(values, "or") for name, values in self._values.items()}
        return facts | {PRECISION: precision}


def _listed(values: set[str], word: str) -> str:
    shown = sorted(values)[:_MAX_VALUES]
    if len(values) > len(shown):
        shown.append(f"{len(values) - len(shown)} more")
    return f" {word} ".join(shown)


def compare_setups(before: Mapping[str, str], after: Mapping[str, str]) -> list[SetupRow]:
    """Set side by side each fact that either side gives."""
    rows = (SetupRow(name, before.get(name, ""), after.get(name, "")) for name in _FACTS)
    return [row for row in rows if row.before or row.after]
