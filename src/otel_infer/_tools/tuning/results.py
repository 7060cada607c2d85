"""What `--tune` measured, and which of its differences are more than noise."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from otel_infer._tools.profiling.contention import Contention
from otel_infer._tools.tuning.variants import Variant

MIN_ROUNDS: Final = 6
MIN_NOISE: Final = 0.05
ROUNDING: Final = 1e-4  # Outputs that differ by less are the same but for the order of sums.
_MAX_DIFFERENCE: Final = 0.5
_ROUNDS_PER_OUTLIER: Final = 9


class Timing(NamedTuple):
    run_ns: float  # the median
    cpu_ns: float  # of all threads, for each run


@dataclass(slots=True)
class Outcome:
    """One variant's measurement. With a `problem`, it has no figures."""

    variant: Variant
    title: str
    code: list[str]
    rounds: list[tuple[Timing, Timing]] = field(default_factory=list)  # as given, and its own
    difference: float = math.inf
    problem: str = ""
    seconds: float = 0  # that it took to measure once
    is_combination: bool = False  # of the fastest variant with others

    @property
    def ratios(self) -> list[float]:
        return sorted(given.run_ns / own.run_ns for given, own in self.rounds)

    @property
    def speedup(self) -> float:
        return statistics.median(self.ratios)

    @property
    def interval(self) -> tuple[float, float]:
        """The range of the rounds' speed-ups without outliers, which holds the median at 96%."""
        ratios = self.ratios
        outliers = len(ratios) // _ROUNDS_PER_OUTLIER
        return ratios[outliers], ratios[-1 - outliers]

    @property
    def given_ns(self) -> float:
        return statistics.median(given.run_ns for given, _ in self.rounds)

    @property
    def run_ns(self) -> float:
        return statistics.median(own.run_ns for _, own in self.rounds)

    @property
    def cpu_ns(self) -> float:
        return statistics.median(own.cpu_ns for _, own in self.rounds)


@dataclass(slots=True)
class Tuning:
    """All the measurements. With a `problem`, the model as it was given could not go on."""

    control: Outcome | None = None  # a second process of the model as it was given
    outcomes: list[Outcome] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)
    precision: str | None = None  # of the model as it was given, if its runtime chose it
    contention: Contention | None = None
    problem: str = ""

    @property
    def noise(self) -> float:
        """The factor by which two processes may differ although nothing was changed."""
        speedup = self.control.speedup if self.control else 1
        return max(1 + MIN_NOISE, speedup, 1 / speedup)

    def verdict(self, outcome: Outcome) -> str:
        if outcome.problem:
            return "failed"
        low, high = outcome.interval
        if high < 1 / self.noise:
            return "slower"
        if low <= self.noise:
            return "within noise"
        # A model that draws random numbers differs even from itself.
        limit = max(_MAX_DIFFERENCE, 2 * self.control.difference if self.control else 0)
        return "faster" if outcome.difference <= limit else "wrong outputs"

    def faster(self) -> list[Outcome]:
        """Return those that are worth a change, the fastest first."""
        found = [outcome for outcome in self.outcomes if self.verdict(outcome) == "faster"]
        return sorted(found, key=lambda outcome: -outcome.speedup)

    def worth_making(self) -> list[Outcome]:
        """Return the faster ones, without a combination that is no faster than a part of it."""
        faster = self.faster()
        best = max((one.speedup for one in faster if not one.is_combination), default=1)
        return [one for one in faster if not one.is_combination or one.speedup > best * self.noise]

    def as_json(self) -> dict[str, Any]:
        return {
            "noise": self.noise,
            "variants": list(map(self._outcome_as_json, self.outcomes)),
            "untried": self.untried,
            "busy": self.contention is not None,
            "problem": self.problem or None,
        }

    def _outcome_as_json(self, outcome: Outcome) -> dict[str, Any]:
        known = {"title": outcome.title, "verdict": self.verdict(outcome), "code": outcome.code}
        if outcome.problem:
            return {**known, "problem": outcome.problem}
        figures = ("speedup", "interval", "run_ns", "given_ns", "cpu_ns")
        known |= {name: getattr(outcome, name) for name in figures}
        return {
            **known,
            "difference": outcome.difference if outcome.difference < math.inf else None,
        }
