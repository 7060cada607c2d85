"""Which runs get job spans."""

import math
import time
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar, Final, Literal

from otel_infer._model import ids
from otel_infer._util.errors import ConfigurationError
from otel_infer._util.histogram import Histogram
from otel_infer._util.locks import new_lock

_SPANS_A_RUN: Final = 500  # A run with more counts as several in the budget.
_RESERVE: Final = 0.5  # of the burst, for slow and failed runs
_RUNS_ARMED: Final = 3
_MOST_MODELS: Final = 1024
_RUNS_BETWEEN_ESTIMATES: Final = 100
_RUNS_A_WINDOW: Final = 2000


@dataclass(frozen=True, slots=True)
class Detail:
    """Chooses which runs get job spans.

    `ratio` is the share of runs picked at random: by default all, or none if a `keep_if_` is set.
    `keep_if_slow` is a time in seconds, "p99" for the model's own, or "auto" for the runs that get
    a verdict. `per_second` limits all the picked runs of each model, after a first burst of ten.
    """

    ratio: float | None = None
    per_second: float | None = None
    keep_if_slow: float | Literal["p99", "auto"] | None = None
    keep_if_failed: bool = False
    _burst: ClassVar[int] = 10

    def __post_init__(self) -> None:
        _check_number("ratio", self.ratio, 1, "a number from 0 to 1")
        _check_number("per_second", self.per_second, math.inf, "a number from 0 up")
        if self.keep_if_slow not in ("p99", "auto"):
            _check_number(
                "keep_if_slow", self.keep_if_slow, math.inf, 'seconds, or "p99" or "auto"'
            )


class _OfAService(Detail):
    _burst = 20  # So ordinary runs have their ten beside the half that is held back.


def _check_number(name: str, value: object, most: float, allowed: str) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= most:
        raise ConfigurationError(f"Detail's {name} must be {allowed}, not {value!r}")


EVERY_RUN: Final = Detail()
BUDGETED: Final = _OfAService(1.0, 1.0, keep_if_slow="auto", keep_if_failed=True)


class _Model:
    """One model's token bucket, and what counts as slow for it."""

    def __init__(self, detail: Detail) -> None:
        self.armed = 0
        self.dry_until = 0.0  # Before then, no ordinary run can have a token.
        self._per_second = None if detail.per_second == math.inf else detail.per_second
        self._tokens = self._most = (
            max(detail._burst, self._per_second) if self._per_second else 0.0
        )
        self._counted_at = time.monotonic()
        self._owed = 0.0  # by ordinary runs, before the next of them is picked
        slow = detail.keep_if_slow
        self._slow_ns = math.inf if slow is None or isinstance(slow, str) else slow * 1e9
        self._durations = Histogram() if slow == "p99" else None
        self._windows = 0

    def take_token(self, leaving_share: float = 0.0) -> bool:
        if self._per_second is None:
            return True
        now = time.monotonic()
        self._tokens += (now - self._counted_at) * self._per_second
        self._counted_at = now
        repaid = min(self._owed, max(0.0, self._tokens - _RESERVE * self._most))
        self._tokens, self._owed = min(self._most, self._tokens - repaid), self._owed - repaid
        if (lacking := 1 + leaving_share * self._most - self._tokens) > 0:
            self.dry_until = now + lacking / self._per_second if self._per_second else math.inf
            return False
        self._tokens -= 1
        return True

    def charge(self, tokens: float, leaving_share: float) -> None:
        paid = min(tokens, max(0.0, self._tokens - leaving_share * self._most))
        paid = paid if leaving_share else tokens
        self._tokens, self._owed = self._tokens - paid, self._owed + tokens - paid

    def is_slow(self, duration_ns: int, learns: bool) -> bool:
        """Also `learns` the p99: at first as runs come, and then from each window of them."""
        slow, durations = duration_ns > self._slow_ns, self._durations
        if durations is not None and learns:
            durations.add(duration_ns)
            full = durations.count >= _RUNS_A_WINDOW
            if full or (not self._windows and durations.count % _RUNS_BETWEEN_ESTIMATES == 0):
                self._slow_ns = durations.ceiling(0.99)
            if full:
                self._durations, self._windows = Histogram(), self._windows + 1
        return slow


class DetailPolicy:
    """Applies a `Detail` to runs, as they begin and as they end."""

    def __init__(self, detail: Detail) -> None:
        self._detail = detail
        self.looks_back = detail.keep_if_slow is not None or bool(detail.keep_if_failed)
        self._ratio = float(not self.looks_back) if detail.ratio is None else detail.ratio
        # Otherwise only a run that fails, or has a verdict, can be kept.
        self.times_runs = detail.keep_if_slow not in (None, "auto")
        self.picks_every_run = self._ratio >= 1 and detail.per_second is None
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = new_lock()
        self._models: dict[str, _Model] = {}

    def picks(self, model: str) -> bool:
        known = self._models.get(model)
        if known and not known.armed and (not self._ratio or time.monotonic() < known.dry_until):
            return False
        at_random = self._ratio >= 1 or ids.generator.random() < self._ratio
        if not self.looks_back and (not at_random or self._detail.per_second is None):
            return at_random
        with self._lock:
            state = self._state(model)
            if state.armed:
                state.armed -= 1
                return state.take_token()
            # Ordinary runs must not use up the budget that a slow one will need.
            return at_random and state.take_token(_RESERVE if self.looks_back else 0.0)

    def keeps(
        self,
        model: str,
        duration_ns: int,
        failed: bool,
        *,
        has_verdict: bool,
        recorded: bool,
        arms: bool,
        learns: bool,
    ) -> bool:
        """Judge a run. True if its jobs were `recorded` and are wanted.

        With `arms`, a slow or failed run gets the next few picked. Unless it `learns` from this
        run, what counts as slow stays as it is.
        """
        with self._lock:
            state = self._state(model)
            notable = self._detail.keep_if_failed if failed else state.is_slow(duration_ns, learns)
            if failed and isinstance(self._detail.keep_if_slow, Real):
                notable = notable or state.is_slow(duration_ns, learns)
            notable = notable or (has_verdict and self._detail.keep_if_slow == "auto")
            if notable and arms:
                state.armed = _RUNS_ARMED
            # A run that may be slow only for being profiled must not use the others' reserve.
            reserve = 0.0 if learns or failed else _RESERVE
            return bool(notable) and recorded and state.take_token(reserve)

    def charge(self, model: str, spans: int, kept: bool) -> None:
        """For a detailed run's size, once that is known. One that was not `kept` was picked."""
        if spans > _SPANS_A_RUN and self._detail.per_second:
            with self._lock:
                reserve = _RESERVE if self.looks_back and not kept else 0.0
                self._state(model).charge(spans / _SPANS_A_RUN - 1, reserve)

    def _state(self, model: str) -> _Model:
        if model not in self._models and len(self._models) >= _MOST_MODELS:
            model = ""  # Endless new names share one budget, or each would get a burst.
        return self._models.get(model) or self._models.setdefault(model, _Model(self._detail))
