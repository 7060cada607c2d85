"""Finds the run that `explain` is asked about."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Final, NamedTuple

from otel_infer._tools.analysis.baseline import Baselines
from otel_infer._tools.analysis.explanation import explain_run
from otel_infer._tools.analysis.report import Explanation, counted
from otel_infer._tools.analysis.runs import FIRST_RUN, RunLog
from otel_infer._tools.analysis.samples import Samples
from otel_infer._tools.importers.totals import OnlyTotalsError
from otel_infer._util.errors import ProfileError

_TRACEPARENT: Final = re.compile(
    r"(?:traceparent\s*[:=]\s*)?[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}"
)
_UUID: Final = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NAMED_IN_AN_ERROR: Final = 3


class WantedId:
    """An id as somebody pasted it. Raises ProfileError if it cannot be one."""

    def __init__(self, text: str, what: str, digits: int) -> None:
        self._what, self._digits = what, digits
        pasted = text.strip().strip("\"'").lower()
        if what == "trace" and (header := _TRACEPARENT.fullmatch(pasted)):
            pasted = header[1]
        elif _UUID.fullmatch(pasted):
            pasted = pasted.replace("-", "")
        self._hex = pasted.removeprefix("0x")
        if not re.fullmatch(f"[0-9a-f]{{1,{digits}}}", self._hex):
            raise ProfileError(
                f"{text[:80]!r} is not a {what} id: give its {digits} hexadecimal digits or the "
                f"first few{', or a whole traceparent' * (what == 'trace')}"
            )

    def among(self, ids: Iterable[int], advice: str) -> int:
        known = set(ids) - {0}
        if not known:
            raise ProfileError(f"these files have no {self._what} ids")
        # Jaeger and Tempo leave out leading zeros.
        if (whole := int(self._hex, 16)) in known:
            return whole
        spelt = {number: f"{number:0{self._digits}x}" for number in known}
        found = sorted(
            number
            for number, text in spelt.items()
            if text.startswith(self._hex) or text.lstrip("0").startswith(self._hex)
        )
        if not found:
            raise ProfileError(f"no run has the {self._what} id {self._hex}{advice}")
        if len(found) > 1:
            some = ", ".join(spelt[number] for number in found[:_NAMED_IN_AN_ERROR])
            raise ProfileError(
                f"{len(found)} {self._what} ids begin with {self._hex}, as {some} do"
            )
        return found[0]


class Wanted:
    """Is made before any file is read, so that a malformed id is refused at once."""

    def __init__(self, trace_id: str | None, span_id: str | None) -> None:
        self.trace = None if trace_id is None else WantedId(trace_id, "trace", 32)
        self.span = None if span_id is None else WantedId(span_id, "span", 16)


class _Run(NamedTuple):
    log: RunLog
    number: int

    def duration_ns(self) -> int:
        return self.log.durations[self.number]

    @property
    def cause(self) -> str:
        return self.log.cause(self.number)


def _slowest(runs: Sequence[_Run], where: str) -> tuple[_Run, str]:
    slowest = max(runs, key=_Run.duration_ns)
    if len(runs) == 1:
        return slowest, f"It is the only run in {where}."
    rule = f"It is the slowest of the {len(runs)} runs in {where}."
    judged = [run for run in runs if run.cause not in ("", FIRST_RUN)]
    if not judged or slowest in judged:
        return slowest, rule
    other = max(judged, key=_Run.duration_ns)
    if slowest.cause == FIRST_RUN:
        return other, f"It is the slowest run in {where} that was judged slow, first runs aside."
    rule += f" Verdicts call {counted(len(judged), 'other run')} slow"
    trace_id = other.log.info(other.number).trace_id
    return slowest, rule + (f", the slowest in trace {trace_id}." if trace_id else ".")


def make_explanation(samples: Samples, wanted: Wanted) -> Explanation:
    logs = [model.log for model in samples.models.values()]
    runs = [_Run(log, number) for log in logs for number in range(len(log))]
    for path, totals in samples.totals.items():
        raise OnlyTotalsError(totals, path)
    if not runs:
        raise ProfileError("these files hold only loads, and no run")
    advice = " in these files; a trace file holds only the runs that Detail picked"
    if samples.skipped:
        advice += f"; skipped as warm-ups: {counted(samples.skipped)}"
    advice += "".join(f"; {warning}" for warning in samples.file_warnings)

    def in_trace(trace_id: int) -> list[_Run]:
        return [run for run in runs if trace_id and run.log.trace_ids[run.number] == trace_id]

    candidates, where = runs, "the files"
    if wanted.trace:
        trace_id = wanted.trace.among((id for log in logs for id in log.trace_ids), advice)
        candidates, where, advice = in_trace(trace_id), "this trace", " in this trace"
    if wanted.span:
        span_id = wanted.span.among((log.span_ids[number] for log, number in candidates), advice)
        picked = next(run for run in candidates if run.log.span_ids[run.number] == span_id)
        rule = "It has the span id that was asked for."
    else:
        picked, rule = _slowest(candidates, where)
    others = [run for run in in_trace(picked.log.trace_ids[picked.number]) if run != picked]
    others.sort(key=lambda run: (not run.cause, -run.duration_ns()))
    return replace(
        explain_run(Baselines(picked.log), picked.number),
        picked=rule,
        other_runs=[log.info(number) for log, number in others],
        warnings=samples.file_warnings,
    )
