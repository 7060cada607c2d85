"""Judges a request to a serving engine, from the few totals that it keeps.

Each cause takes the time by which one of those totals exceeds that of a usual request. What is
left is how long this request would typically have taken.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any, Final, NamedTuple

from otel_infer._model import attributes as names
from otel_infer._util.text import counted, duration, truncate_attribute
from otel_infer._verdict.baseline import (
    LATEST_RUNS,
    MIN_LIMIT,
    WINDOW,
    Baseline,
    limit_for,
)
from otel_infer._verdict.causes import name_cause, verdict_attributes
from otel_infer._verdict.evidence import UNKNOWN, Part

_MIN_REQUESTS: Final = 3  # before any is compared with the usual
_REQUESTS_BETWEEN_FITS: Final = 16
_MIN_EXCESS_NS: Final = 10_000_000
# A request that is slow to begin is slow, however long it then goes on for.
_FIRST_TOKEN_LIMIT: Final = 4
_MIN_FIRST_TOKEN_EXCESS_NS: Final = 200_000_000
_BEFORE_FIRST_TOKEN: Final = ("queue", "cache_miss", "input_size")


@dataclass(slots=True)
class RequestTotals:
    """Where one request's time went. No two of its parts overlap."""

    prompt_tokens: int
    cached_tokens: int = 0
    output_tokens: int = 0  # of all its sequences
    sequences: int = 1
    preemptions: int = 0
    duration_ns: int = 0
    first_token_ns: int = 0
    # Its parts. The rest of its duration is its own decoding.
    queue_ns: int = 0
    prefill_ns: float = 0
    preempted_ns: float = 0  # put aside, and then computed again
    other_prefill_ns: float = 0
    idle_ns: float = 0  # between steps
    slow_steps: list[Part] = field(default_factory=list)  # their excess, by cause
    longest_other_prompt: int = 0  # in tokens
    # As they were at its first token.
    early_preemptions: int = 0
    early_preempted_ns: float = 0

    @property
    def output_length(self) -> int:
        """The tokens of one sequence, on which its time depends, as they are written together."""
        return math.ceil(self.output_tokens / self.sequences)

    @property
    def decode_ns(self) -> float:
        waits = self.queue_ns + self.preempted_ns + self.other_prefill_ns + self.idle_ns
        slow_ns = sum(part.ns for part in self.slow_steps)
        return max(0, self.duration_ns - self.prefill_ns - waits - slow_ns)


class _Usual(NamedTuple):
    """One request's figures, or the medians of the latest."""

    queue_ns: float
    other_prefill: float  # for each nanosecond of its own work
    idle: float  # likewise
    cached_share: float
    cached_tokens: float
    computed_tokens: float
    prompt_tokens: float
    output_length: float


class _Spread:
    """Learns how far over their typical time ordinary requests go."""

    def __init__(self, least: float) -> None:
        self.limit = self._least = least
        self._ratios: deque[tuple[float, bool]] = deque(maxlen=2 * WINDOW)

    def learn(self, ratio: float, is_slow: bool) -> None:
        self._ratios.append((ratio, is_slow))

    def refit(self) -> None:
        # Slowness that keeps coming back is in the end ordinary, but one burst is not.
        ratios = list(self._ratios.copy())
        oldest = len(ratios) - LATEST_RUNS if len(ratios) > WINDOW else 0
        usual = [ratio for at, (ratio, slow) in enumerate(ratios) if at < oldest or not slow]
        self.limit = max(self._least, limit_for(usual))


class RequestBaseline:
    """What is ordinary for one model's requests. It takes no lock, as a race costs one sample."""

    def __init__(self) -> None:
        self._latest: deque[_Usual] = deque(maxlen=WINDOW)
        self._usual: _Usual | None = None
        self._prompts, self._outputs = Baseline(), Baseline()  # whose sizes are counts of tokens
        self._whole, self._first_token = _Spread(MIN_LIMIT), _Spread(_FIRST_TOKEN_LIMIT)
        self._unfitted = 0

    def catch_up(self) -> None:
        if self._unfitted >= _REQUESTS_BETWEEN_FITS:
            self._refit()

    def _refit(self) -> None:
        self._unfitted = 0
        self._usual = _Usual(*map(median_low, zip(*self._latest.copy(), strict=True)))
        self._whole.refit()
        self._first_token.refit()

    def verdict(self, request: RequestTotals, is_complete: bool) -> dict[str, Any]:
        """Judge a request, and learn from it if it ran to its end. Return the attributes."""
        has_long_prompt = self._prompts.is_larger_than_usual(request.prompt_tokens)
        has_long_output = self._outputs.is_larger_than_usual(request.output_length)
        parts = [*request.slow_steps, *_preempted(request.preemptions, request.preempted_ns)]
        if (usual := self._usual) is not None:
            parts += _waits(request, usual)
            parts += _prefill(request, usual, has_long_prompt)
            parts += _output(request, usual) if has_long_output else ()
        excess_ns = sum(part.ns for part in parts)
        early = [part for part in parts if part.cause in _BEFORE_FIRST_TOKEN]
        early += _preempted(request.early_preemptions, request.early_preempted_ns)
        early_ns = sum(part.ns for part in early) if request.first_token_ns else 0
        whole = _slowdown(request.duration_ns, excess_ns)
        first_token = _slowdown(request.first_token_ns, early_ns)
        verdict: dict[str, Any] = {}
        if whole > self._whole.limit and excess_ns > _MIN_EXCESS_NS:
            typical_ns = request.duration_ns - excess_ns
            reported = name_cause(parts, excess_ns, typical_ns)
            verdict = verdict_attributes(request.duration_ns, typical_ns, reported)
        elif first_token > self._first_token.limit and early_ns > _MIN_FIRST_TOKEN_EXCESS_NS:
            verdict = _late_first_token(request, early, early_ns)
        if is_complete:
            self._prompts.learn(request.prompt_tokens, 0, False, has_long_prompt, False)
            self._outputs.learn(request.output_length, 0, False, has_long_output, False)
            self._whole.learn(whole, bool(verdict))
            self._first_token.learn(first_token, bool(verdict))
            self._learn(request)
        return verdict

    def _learn(self, request: RequestTotals) -> None:
        own_ns = max(1, request.prefill_ns + request.decode_ns)
        prompt, cached = request.prompt_tokens, request.cached_tokens
        waits = request.queue_ns, request.other_prefill_ns / own_ns, request.idle_ns / own_ns
        tokens = cached / max(1, prompt), cached, prompt - cached, prompt, request.output_length
        self._latest.append(_Usual(*waits, *tokens))
        self._unfitted += 1
        # The worker refits, unless each request still matters or they come too fast for it.
        if _MIN_REQUESTS <= len(self._latest) <= _REQUESTS_BETWEEN_FITS or self._unfitted >= WINDOW:
            self._refit()


def _slowdown(duration_ns: int, excess_ns: float) -> float:
    return max(1, duration_ns / max(1, duration_ns - excess_ns))


def _preempted(times: int, preempted_ns: float) -> Iterator[Part]:
    if times:
        clause = (
            f"the engine put it aside {counted(times, 'time')}, and waiting and"
            f" computing its context again took {duration(preempted_ns)}"
        )
        yield Part("preempted", preempted_ns, clause)


def _waits(request: RequestTotals, usual: _Usual) -> Iterator[Part]:
    """Yield the time that went to the engine's other work, or to none, beyond the usual."""
    own_ns = request.prefill_ns + request.decode_ns
    # These are so often nothing that it is worth not putting them in words.
    if (extra_ns := request.queue_ns - usual.queue_ns) > _MIN_EXCESS_NS / 10:
        clause = (
            f"it waited {duration(request.queue_ns)} for the engine to take it, against the usual"
            f" {duration(usual.queue_ns)}"
        )
        yield Part("queue", extra_ns, clause)
    if (extra_ns := request.other_prefill_ns - usual.other_prefill * own_ns) > _MIN_EXCESS_NS / 10:
        clause = f"other requests' prompts held it up for {duration(request.other_prefill_ns)}"
        if request.longest_other_prompt:
            clause += f", most of all one of {counted(request.longest_other_prompt, 'token')}"
        yield Part("other_prefill", extra_ns, clause)
    if (extra_ns := request.idle_ns - usual.idle * own_ns) > _MIN_EXCESS_NS / 10:
        clause = f"{duration(request.idle_ns)} went by between the engine's steps"
        yield Part(UNKNOWN, extra_ns, clause)


def _prefill(request: RequestTotals, usual: _Usual, is_long: bool) -> Iterator[Part]:
    """Yield the time for the prompt's tokens that a usual request would not have computed."""
    prompt, cached = request.prompt_tokens, request.cached_tokens
    token_ns = request.prefill_ns / max(1, prompt - cached)
    # Prompts share a prefix of some length, or else each is the one before it and a little more.
    expected = min(usual.cached_tokens, usual.cached_share * prompt)
    if missed := max(0, expected - cached) if cached < expected / 2 else 0:
        clause = (
            f"the cache had {cached} of its prompt's {prompt} tokens, against the usual"
            f" {usual.cached_share:.0%}, and computing the rest took {duration(request.prefill_ns)}"
        )
        yield Part("cache_miss", missed * token_ns, clause)
    if is_long and (extra := prompt - cached - missed - usual.computed_tokens) > 0:
        clause = f"its prompt had {prompt} tokens against the usual {usual.prompt_tokens}"
        yield Part("input_size", extra * token_ns, clause)


def _output(request: RequestTotals, usual: _Usual) -> Iterator[Part]:
    written = request.output_length
    clause = f"it wrote {counted(written, 'token')} against the usual {usual.output_length}"
    yield Part("output_length", request.decode_ns * (1 - usual.output_length / written), clause)


def _late_first_token(request: RequestTotals, parts: list[Part], late_ns: float) -> dict[str, Any]:
    first_token_ns = request.first_token_ns
    reported = name_cause(parts, late_ns, first_token_ns - late_ns)
    said = verdict_attributes(first_token_ns, first_token_ns - late_ns, reported)
    verdict = verdict_attributes(request.duration_ns, request.duration_ns - late_ns, reported)
    sentence = f"Its first token took {said[names.SLOW_EXPLANATION]}"
    return verdict | {names.SLOW_EXPLANATION: truncate_attribute(sentence)}
