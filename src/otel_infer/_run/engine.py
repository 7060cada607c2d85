"""Shares the time of an engine's steps out among its requests, and makes each request's span.

A step costs the same however many requests it has. The `Ledger` keeps running totals for the whole
engine, and a request's part of them is how much they grew while the engine was running it.
"""

import time
from collections.abc import Mapping
from typing import Any, Final, Generic, NamedTuple, TypeVar

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

from otel_infer._delivery.route import FindRoute
from otel_infer._model import attributes as names
from otel_infer._run.generation import GenerationSpan
from otel_infer._util.text import truncate_attribute
from otel_infer._verdict.calls import slow_runs_part
from otel_infer._verdict.requests import RequestTotals

Item = TypeVar("Item")

_MAX_PEAKS: Final = 64
_UNFINISHED: Final = ("abort", "error")  # as reasons for a request's end


class _Peaks(Generic[Item]):
    """Finds the largest item since any moment. It keeps only those that nothing later exceeds."""

    def __init__(self) -> None:
        self._peaks: list[tuple[int, float, Item]] = []

    def add(self, at_ns: int, size: float, item: Item) -> None:
        peaks = self._peaks
        while peaks and peaks[-1][1] <= size:
            peaks.pop()
        peaks.append((at_ns, size, item))
        del peaks[:-_MAX_PEAKS]

    def since(self, start_ns: int) -> list[Item]:
        """Return the items that were added after that time, with the largest first."""
        return [item for at_ns, _, item in self._peaks.copy() if at_ns > start_ns]


class SlowStep(NamedTuple):
    verdict: Mapping[str, Any]  # its `infer.slow.` attributes
    span: trace.SpanContext


class _Prompt(NamedTuple):
    tokens: int
    span: trace.SpanContext


class _Reading(NamedTuple):
    """The ledger's totals at one moment."""

    at_ns: int
    busy_ns: int
    prefill_ns: float
    slow: Mapping[str, tuple[int, float]]


class Ledger:
    """The running totals of one engine's steps."""

    def __init__(self) -> None:
        self.step_began_ns = 0  # if one is under way
        self.busy_ns = 0
        self.prefill_ns = 0.0  # of that, what went to prompts
        # How many steps were slow for each cause, and their excess. Readings share it.
        self.slow: Mapping[str, tuple[int, float]] = {}
        self.slowest: dict[str, _Peaks[SlowStep]] = {}
        self.prompts = _Peaks[_Prompt]()

    def read(self, now_ns: int) -> _Reading:
        under_way_ns = max(0, now_ns - self.step_began_ns) if self.step_began_ns else 0
        return _Reading(now_ns, self.busy_ns + under_way_ns, self.prefill_ns, self.slow)

    def add_slow(self, step: SlowStep, end_ns: int) -> None:
        cause, excess_ns = step.verdict[names.SLOW_CAUSE], step.verdict[names.SLOW_EXCESS_NS]
        steps, total_ns = self.slow.get(cause, (0, 0))
        self.slow = {**self.slow, cause: (steps + 1, total_ns + excess_ns)}
        self.slowest.setdefault(cause, _Peaks()).add(end_ns, excess_ns, step)


class EngineRequest(GenerationSpan):
    """One request to an engine, from its arrival to its last token."""

    def __init__(
        self,
        ledger: Ledger,
        model: str,
        provider: str,
        find_route: FindRoute,
        context: Context | None,
        prompt_tokens: int,
    ) -> None:
        super().__init__(model, provider, find_route, context)
        self._ledger, self.totals = ledger, RequestTotals(prompt_tokens)
        self._totals = self._outer = self._enclosing_run = None
        self.computed = self.length = 0  # It is in prefill until these are equal.
        self._lost = 0  # how many of its tokens it had when it was put aside
        self.unjudged_step: SlowStep | None = None  # a slow one with no typical time
        self._admitted_ns = self._preempted_at_ns = 0
        self._running_since: _Reading | None = None
        self._own_prefill_ns = 0.0  # since then
        self._slow: dict[str, tuple[int, float]] = {}
        self._finish_reason, self._is_abandoned = "", False

    def open(self, arrived_ns: int, attributes: Mapping[str, Any]) -> None:
        self._initial_annotations.attributes.update(attributes)
        self._open(context_api.get_current(), arrived_ns or None)
        # The context for a step that serves this request alone.
        parent = trace.NonRecordingSpan(self._span_context)
        self.step_context = trace.set_span_in_context(parent, self._outer_context)

    def admit(self, now_ns: int, cached: int, length: int) -> None:
        """Note that the engine has taken it, or taken it back, and has the rest to compute."""
        totals = self.totals
        if self._running_since is not None:
            self.preempt(now_ns)
        if self._admitted_ns:
            totals.preempted_ns += now_ns - self._preempted_at_ns
        else:
            self._admitted_ns, totals.queue_ns = now_ns, max(0, now_ns - self.start_ns)
            totals.cached_tokens = min(cached, totals.prompt_tokens)
        self.computed, self.length = cached, length
        self._running_since, self._own_prefill_ns = self._ledger.read(now_ns), 0

    def preempt(self, now_ns: int) -> None:
        if self._running_since is not None:
            self._take_share(now_ns)
            self._preempted_at_ns = now_ns
            self._lost = max(self._lost, self.computed)
            self.totals.preemptions += 1

    def add_prefill(self, count: int, prefill_ns: float, end_ns: int, is_last: bool) -> None:
        """Add its share of a step that computed the last `count` of its `computed` tokens."""
        totals = self.totals
        self._own_prefill_ns += prefill_ns
        # If it was put aside in the middle of its prompt, the rest of that is no repeated work.
        new = 0 if totals.first_token_ns else min(count, max(0, self.computed - self._lost))
        new_ns = prefill_ns * new / count if count else prefill_ns
        totals.prefill_ns += new_ns
        totals.preempted_ns += prefill_ns - new_ns
        prompt = _Prompt(self.length, self._span_context)
        self._ledger.prompts.add(end_ns, self._own_prefill_ns, prompt)
        if is_last and not totals.first_token_ns:
            totals.first_token_ns = end_ns - self.start_ns
            totals.early_preemptions = totals.preemptions
            totals.early_preempted_ns = totals.preempted_ns

    def _take_share(self, now_ns: int) -> None:
        """Take its part of what the ledger has added up since it was last admitted."""
        before, self._running_since = self._running_since, None
        if before is None:
            return
        now, totals = self._ledger.read(now_ns), self.totals
        totals.idle_ns += max(0, now_ns - before.at_ns - (now.busy_ns - before.busy_ns))
        totals.other_prefill_ns += max(0, now.prefill_ns - before.prefill_ns - self._own_prefill_ns)
        for cause, (steps, excess_ns) in () if now.slow is before.slow else now.slow.items():
            earlier, own = before.slow.get(cause, (0, 0)), self._slow.get(cause, (0, 0))
            if steps > earlier[0]:
                self._slow[cause] = own[0] + steps - earlier[0], own[1] + excess_ns - earlier[1]

    def finish(self, output_tokens: int, reason: str, error: BaseException | None) -> None:
        now_ns, totals = max(time.monotonic_ns(), self.start_ns), self.totals
        if not self._admitted_ns:
            totals.queue_ns = now_ns - self.start_ns
        elif self._running_since is None:
            totals.preempted_ns += now_ns - self._preempted_at_ns
        self._take_share(now_ns)
        totals.duration_ns, totals.output_tokens = now_ns - self.start_ns, output_tokens
        self._finish_reason = reason
        self._close(now_ns, error)

    def abandon(self) -> None:
        """End its span before the engine has ended it, so with no count of its output."""
        self._is_abandoned = True
        self.finish(0, "", None)

    @property
    def _is_cut_short(self) -> bool:
        return self._is_abandoned or self._finish_reason in _UNFINISHED

    def _judge(self, failed: bool) -> None:
        if (judge := self._route.judge) is None:
            return
        totals, ledger, model = self.totals, self._ledger, str(self._model)
        links: dict[str, trace.SpanContext] = {}
        for cause, (steps, excess_ns) in self._slow.items():
            for worst in ledger.slowest[cause].since(self._admitted_ns)[:1]:
                totals.slow_steps.append(slow_runs_part(worst.verdict, "a step", steps, excess_ns))
                links[cause] = worst.span
        for prompt in ledger.prompts.since(self._admitted_ns) if totals.other_prefill_ns else ():
            if prompt.span is not self._span_context:
                totals.longest_other_prompt, links["other_prefill"] = prompt
                break
        step = self.unjudged_step
        is_complete = not (failed or step or self._is_cut_short)
        verdict = judge.request_baseline(model).verdict(totals, is_complete)
        is_the_steps = not verdict
        if step is not None and is_the_steps:
            said = truncate_attribute(f"Its prefill: {step.verdict[names.SLOW_EXPLANATION]}")
            verdict = {**step.verdict, names.SLOW_EXPLANATION: said}
            links[verdict[names.SLOW_CAUSE]] = step.span
        if verdict:
            cause = verdict[names.SLOW_CAUSE]
            if cause in links:
                self.span.add_link(links[cause])
            self._set_verdict(verdict, is_counted=cause in self._slow or is_the_steps)
        self.detailed |= failed or bool(verdict)

    def _on_close(self, error: BaseException | None) -> None:
        totals = self.totals
        attributes: dict[str, Any] = {
            names.INPUT_TOKENS: totals.prompt_tokens,
            names.OUTPUT_TOKENS: totals.output_tokens,
            names.QUEUE_NS: totals.queue_ns,
            names.CACHED_TOKENS: totals.cached_tokens,
            names.PREEMPTIONS: totals.preemptions,
        }
        if self._is_abandoned:
            del attributes[names.OUTPUT_TOKENS]
            attributes[names.UNFINISHED] = True
        if self._finish_reason:
            attributes[names.FINISH_REASONS] = (self._finish_reason,)
        if self._slow:
            attributes[names.SLOW_STEPS] = sum(steps for steps, _ in self._slow.values())
        self._set_attributes(attributes)
        succeeded = error is None and not self._is_cut_short
        self._measure_tokens(totals.first_token_ns, totals.output_length, succeeded)
