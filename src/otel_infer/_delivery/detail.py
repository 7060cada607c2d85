"""Decides which runs are detailed, and so get job spans.

A run is *picked* at random as it begins, or *kept* as it ends, for being slow or having failed.
Each of the two ways has a token bucket for each model.
"""

import math
import sys
import time
from array import array
from dataclasses import dataclass, replace
from numbers import Real
from typing import Final, Literal

from otel_infer._model import ids
from otel_infer._util import forks
from otel_infer._util.errors import ConfigurationError
from otel_infer._util.histogram import Histogram
from otel_infer._util.interrupts import new_lock

SPANS_PER_RUN: Final = 500  # A run with more counts as several in the budget.
_BURST: Final = 10
_FORCED_PICKS: Final = 3
_LOG_RECORDS_PER_SECOND: Final = 0.1
_MAX_MODELS: Final = 1024
_RUNS_BETWEEN_ESTIMATES: Final = 100
_RUNS_PER_WINDOW: Final = 2000


@dataclass(frozen=True, slots=True)
class Detail:
    """Chooses which runs get job spans.

    `ratio` is the share of runs picked at random: by default all, or none if a `keep_if_` is set.
    `keep_if_slow` is a time in seconds, "p99" for the model's own, or "auto" for the runs that get
    a verdict. `per_second` limits each model's picked runs, and apart from them its slow and failed
    ones, each after a first burst of ten. `keep_unsampled` exports a slow or failed run that the
    sampler dropped, as a trace of its own. If it is all that is set, the rest stays as by default.
    """

    ratio: float | None = None
    per_second: float | None = None
    keep_if_slow: float | Literal["p99", "auto"] | None = None
    keep_if_failed: bool = False
    keep_unsampled: bool = False

    def __post_init__(self) -> None:
        _check_number("ratio", self.ratio, 1, "a number from 0 to 1")
        _check_number("per_second", self.per_second, math.inf, "a number from 0 up")
        if self.keep_if_slow not in ("p99", "auto"):
            _check_number(
                "keep_if_slow", self.keep_if_slow, math.inf, 'seconds, or "p99" or "auto"'
            )


def _check_number(name: str, value: object, maximum: float, allowed: str) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= maximum:
        raise ConfigurationError(f"Detail's {name} must be {allowed}, not {value!r}")


EVERY_RUN: Final = Detail()
BUDGETED: Final = Detail(1.0, 1.0, keep_if_slow="auto", keep_if_failed=True)


def with_defaults(chosen: Detail | None, default: Detail) -> Detail:
    """Return the user's `Detail`, or the default if that does not choose among sampled runs."""
    if chosen == Detail(keep_unsampled=True):
        return replace(default, keep_unsampled=True)
    return chosen or default


# The array that Python shares with _core/native/run.c: a bucket's state, in seconds, between the
# two other numbers that the C core needs to start and end a run alone.
_RATIO, _EMPTY_AT, _INTERVAL, _CAPACITY, _SLOW_NS = range(5)


class _TokenBucket:
    """A rate limit with a burst, stored as the time at which the bucket was empty.

    The C core's `take_token` does just what `take` does, to the same array.
    """

    def __init__(self, per_second: float | None) -> None:
        interval = 1 / per_second if per_second else 0.0
        # A little over, or rounding could cost the burst its last token.
        capacity = max(_BURST * interval, 1.0) + interval / 1000
        empty_at = math.inf if per_second == 0 else -math.inf
        self.fields = array("d", [0, empty_at, interval, capacity, math.inf])

    def take(self) -> bool:
        fields, now = self.fields, time.monotonic()
        if now < fields[_EMPTY_AT] + fields[_INTERVAL]:
            return False
        fields[_EMPTY_AT] = max(fields[_EMPTY_AT], now - fields[_CAPACITY]) + fields[_INTERVAL]
        return True

    def charge(self, tokens: float) -> None:
        """Take tokens that the bucket may not have, so that the next one comes later."""
        self.fields[_EMPTY_AT] += tokens * self.fields[_INTERVAL]


class ModelBudget:
    """One model's token buckets, and what counts as slow for it. A race costs a token at most."""

    def __init__(self, detail: Detail, ratio: float) -> None:
        self.forced_picks = 0
        self.picked, self.kept = _TokenBucket(detail.per_second), _TokenBucket(detail.per_second)
        self.unsampled = _TokenBucket(detail.per_second or BUDGETED.per_second)
        self.log_records: dict[str, _TokenBucket] = {}  # by cause
        slow = detail.keep_if_slow
        self._slow_ns = math.inf if slow is None or isinstance(slow, str) else slow * 1e9
        self._durations = Histogram() if slow == "p99" else None
        self._windows = 0
        self.picked.fields[_RATIO] = ratio
        # Until the p99 is known, the C core leaves every run to Python.
        self.picked.fields[_SLOW_NS] = 0 if slow == "p99" else self._slow_ns

    def is_slow(self, duration_ns: int) -> bool:
        return duration_ns > self._slow_ns

    def learn(self, duration_ns: int) -> None:
        """Update the p99: at first as runs come, and then from each window of them."""
        if (durations := self._durations) is not None:
            durations.add(duration_ns)
            full = durations.count >= _RUNS_PER_WINDOW
            if full or (not self._windows and durations.count % _RUNS_BETWEEN_ESTIMATES == 0):
                self.picked.fields[_SLOW_NS] = self._slow_ns = durations.ceiling(0.99)
            if full:
                self._durations, self._windows = Histogram(), self._windows + 1


class DetailPolicy:
    """Applies a `Detail` to runs, as they begin and as they end."""

    def __init__(self, detail: Detail, spans_per_run: int = SPANS_PER_RUN) -> None:
        self._detail, self._spans_per_run = detail, spans_per_run
        # Whether a run can be kept for how it ended.
        self.has_tail_rules = detail.keep_if_slow is not None or bool(detail.keep_if_failed)
        self._ratio = float(not self.has_tail_rules) if detail.ratio is None else detail.ratio
        self.keeps_unsampled = bool(detail.keep_unsampled)
        self.learns_durations = detail.keep_if_slow == "p99"
        self.picks_every_run = self._ratio >= 1 and detail.per_second is None
        # A run with more jobs than this costs more than one token.
        self.jobs_per_token = sys.maxsize if detail.per_second is None else spans_per_run
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = new_lock()
        self._budgets: dict[tuple[str, bool], ModelBudget] = {}

    def budget(self, model: str, sampled: bool = True) -> ModelBudget:
        """Return a model's budget. Unsampled runs, for files and metrics, have their own."""
        if (model, sampled) not in self._budgets and len(self._budgets) >= 2 * _MAX_MODELS:
            model = ""  # Endless new names share one budget, or each would get a burst.
        key = model, sampled
        return self._budgets.get(key) or self._budgets.setdefault(
            key, ModelBudget(self._detail, self._ratio)
        )

    def pick(self, model: str, sampled: bool) -> bool:
        """Decide whether a run that is beginning is detailed, and take a token if so."""
        budget = self.budget(model, sampled)
        if budget.forced_picks > 0:
            budget.forced_picks -= 1
            return budget.kept.take()
        return ids.generator.random() < self._ratio and budget.picked.take()

    def learn(self, model: str, duration_ns: int) -> None:
        if self.learns_durations:
            with self._lock:
                self.budget(model).learn(duration_ns)

    def should_keep(self, model: str, duration_ns: int, failed: bool, has_verdict: bool) -> bool:
        """Say whether a run that has ended is slow or failed in the way that the user asked for."""
        detail = self._detail
        if failed and detail.keep_if_failed:
            return True
        if detail.keep_if_slow == "auto":
            return has_verdict
        return not (failed and self.learns_durations) and self.budget(model).is_slow(duration_ns)

    def take_keep_token(self, model: str, sampled: bool) -> bool:
        """Take a token for a run that should be kept, and return whether there was one."""
        return self.budget(model, sampled).kept.take()

    def take_unsampled_token(self, model: str) -> bool:
        """Take a token to export a run that the sampler dropped."""
        return self.budget(model, False).unsampled.take()

    def take_log_token(self, model: str, cause: str) -> bool:
        """Take a token to log a verdict. A frequent cause does not use up those of a rare one."""
        buckets = self.budget(model, False).log_records
        if cause not in buckets:
            buckets[cause] = _TokenBucket(_LOG_RECORDS_PER_SECOND)
        return buckets[cause].take()

    def pick_next_runs(self, model: str) -> None:
        """Force the next few picks, in place of a run to keep whose jobs were not recorded."""
        for sampled in (True, False):
            self.budget(model, sampled).forced_picks = _FORCED_PICKS

    def charge(self, model: str, sampled: bool, spans: int, kept: bool) -> None:
        """Charge a large run extra tokens, from the bucket by which it was picked or `kept`."""
        if spans > self._spans_per_run:
            budget = self.budget(model, sampled)
            bucket = budget.kept if kept else budget.picked
            bucket.charge(spans / self._spans_per_run - 1)
