"""Finds the request or the run that `explain` is asked about, and sets it beside its baseline."""

import heapq
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Final

from otel_infer._model import attributes as names
from otel_infer._tools.analysis import results
from otel_infer._tools.analysis.baseline import BaselineFinder, Gap, share_denominator
from otel_infer._tools.analysis.request_parts import RequestAnalysis
from otel_infer._tools.analysis.requests import LoggedRun, Node, Requests
from otel_infer._tools.analysis.results import DeviceExcess, Explanation, JobExcess
from otel_infer._tools.analysis.run_log import FIRST_RUN, UNKNOWN, RunLog
from otel_infer._tools.analysis.samples import Samples
from otel_infer._tools.importers.totals import OnlyTotalsError
from otel_infer._util.errors import ProfileError
from otel_infer._util.text import counted

_TRACEPARENT: Final = re.compile(
    r"(?:traceparent\s*[:=]\s*)?[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}"
)
_UUID: Final = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MAX_IDS_IN_ERROR: Final = 3
_duration_ns: Final = attrgetter("duration_ns")


def explain_run(baselines: BaselineFinder, run: int, top: int | None = None) -> Explanation:
    """Set one run's jobs beside its baseline. `top` limits how many are listed."""
    log, gap = baselines.log, Gap(baselines, run)
    baseline = gap.baseline
    whole = share_denominator(gap.gap_ns, [*gap.blamed.values(), *gap.explained.values()])

    def share(time_ns: float) -> float:
        return 0 if gap.is_noise else max(0, time_ns) / whole

    def job(name: str) -> JobExcess:
        pauses = gap.paused.get(name)
        return JobExcess(
            name,
            gap.times[name],
            baseline.jobs.get(name, 0) if name in gap.extras else None,
            gap.extras.get(name),
            pauses.total() if pauses else 0,
            ", ".join(pauses or ()),
            share(gap.blamed.get(name, 0)),
            name in gap.on_device,
        )

    def launcher(name: str, device_ns: int) -> DeviceExcess:
        if baseline.source != "runs":
            return DeviceExcess(name, device_ns, None, None)
        typical_ns = baseline.device_times.get(name, 0)
        return DeviceExcess(name, device_ns, typical_ns, device_ns - typical_ns)

    launchers = [launcher(*item) for item in log.device_times(run).most_common()]
    launchers.sort(key=lambda row: -max(0, row.extra_ns or 0))

    # First those that grew most, pauses included, and then those with no baseline, by size.
    grown = gap.extras | {
        name: gap.extras.get(name, 0) + pauses.total() for name, pauses in gap.paused.items()
    }
    limit = top or len(gap.times)
    shown = heapq.nlargest(limit, grown, key=grown.__getitem__)
    if len(shown) < limit:
        rest = (name for name in gap.times if name not in grown)
        shown += heapq.nlargest(limit - len(shown), rest, key=gap.times.__getitem__)
    return Explanation(
        run=log.info(run),
        baseline=baseline.source,
        baseline_runs=baseline.runs,
        baseline_ns=baseline.duration_ns,
        jobs=list(map(job, shown)),
        jobs_left_out=len(gap.times) - len(shown),
        shares_by_cause={cause: part for cause, ns in gap.explained.items() if (part := share(ns))},
        notes=list(_notes(log, run, gap)),
        device_by_operator=launchers[:top],
        run_rule=log.rules[run],
    )


def _notes(log: RunLog, run: int, gap: Gap) -> Iterator[str]:
    info, baseline = log.info(run), gap.baseline
    if not gap.times:
        yield "The files hold no jobs of this run."
    elif baseline.source == "none":
        yield f"There is no baseline: {results.NO_ORDINARY_RUN}, and no verdict gives one."
    elif gap.is_noise:
        yield "The run is not slower than its baseline by more than noise, so nothing is blamed."
    elif not info.cause and not info.input_shapes:
        yield results.NO_SHAPES
    if names.CPU_NS not in info.vitals:
        yield f"The run's vitals were not measured, so {results.CANNOT_TELL}."
    elif info.cause in ("", UNKNOWN) and gap.blamed and not gap.is_noise:
        yield f"Without a known cause, {results.CANNOT_TELL}."
    if gap.host_is_discounted and not gap.is_noise:
        yield results.DEVICE_FIRST
    if baseline.may_be_slow and not info.cause:
        yield results.MAY_BE_SLOW
    if log.peer_groups[run].profiled:
        yield "A profiler slowed this run, so it is compared only with other profiled runs."
    if info.error and gap.times:
        yield "The run failed, so it may have ended before some of its jobs."
    if run in log.lacking_jobs:
        yield "It had jobs dropped. Any that the file lacks count in a parent, or in no job."


class _IdPrefix:
    """An id or its first digits, as somebody pasted it. Raises ProfileError if it cannot be one."""

    def __init__(self, text: str, what: str, digits: int) -> None:
        self._what, self._digits = what, digits
        pasted = text.strip().strip("\"'").lower()
        if what == "trace" and (header := _TRACEPARENT.fullmatch(pasted)):
            pasted = header[1]
        elif _UUID.fullmatch(pasted):
            pasted = pasted.replace("-", "")
        self._hex = pasted.removeprefix("0x")
        if not re.fullmatch(f"[0-9a-f]{{1,{digits}}}", self._hex):
            advice = f"give its {digits} hexadecimal digits or the first few"
            if what == "trace":
                advice += ", or a whole traceparent"
            raise ProfileError(f"{text[:80]!r} is not a {what} id: {advice}")

    def find_in(self, ids: Iterable[int], advice: str) -> int:
        """Return the one id that matches. `advice` ends the error if none does."""
        known = set(ids) - {0}
        if not known:
            raise ProfileError(f"these files have no {self._what} ids")
        # Jaeger and Tempo leave out leading zeros.
        if (exact := int(self._hex, 16)) in known:
            return exact
        texts = {number: f"{number:0{self._digits}x}" for number in known}
        matches = sorted(
            number
            for number, text in texts.items()
            if text.startswith(self._hex) or text.lstrip("0").startswith(self._hex)
        )
        if not matches:
            raise ProfileError(f"no run has the {self._what} id {self._hex}{advice}")
        if len(matches) > 1:
            examples = ", ".join(texts[number] for number in matches[:_MAX_IDS_IN_ERROR])
            what = f"{len(matches)} {self._what} ids"
            raise ProfileError(f"{what} begin with {self._hex}, as {examples} do")
        return matches[0]


class RunQuery:
    """What to explain. Make it before reading files, so that a bad id is refused at once."""

    def __init__(self, trace_id: str | None, span_id: str | None) -> None:
        self.trace = None if trace_id is None else _IdPrefix(trace_id, "trace", 32)
        self.span = None if span_id is None else _IdPrefix(span_id, "span", 16)


def _pick_slowest(roots: Sequence[Node], where: str) -> tuple[Node, str]:
    """Pick the request or the lone run to explain by default, and say by which rule."""
    noun = "run" if all(root.run for root in roots) else "request"
    slowest = max(roots, key=_duration_ns)
    if len(roots) == 1:
        return slowest, f"It is the only {noun} in {where}."
    rule = f"It is the slowest of the {len(roots)} {noun}s in {where}."
    causes = {root: verdict.cause for root in roots if (verdict := root.verdict())}
    judged = [root for root, cause in causes.items() if cause != FIRST_RUN]
    if not judged or slowest in judged:
        return slowest, rule
    other = max(judged, key=_duration_ns)
    if slowest in causes:
        return other, f"It is the slowest {noun} in {where} that was judged slow, first runs aside."
    rule += f" Verdicts call {counted(len(judged), f'other {noun}')} slow"
    trace_id = other.info().trace_id
    return slowest, rule + (f", the slowest in trace {trace_id}." if trace_id else ".")


def _find(requests: Requests, query: RunQuery, advice: str) -> tuple[Node, str]:
    """Find what the query asks for, and say by which rule."""
    roots, nodes, where = requests.roots, list(requests.nodes.values()), "the files"
    if query.trace:
        trace_id = query.trace.find_in((root.span.key[0] for root in roots), advice)
        roots = [root for root in roots if root.span.key[0] == trace_id]
        nodes = [node for node in nodes if node.span.key[0] == trace_id]
        where, advice = "this trace", " in this trace"
    if query.span:
        nodes = [node for node in nodes if node in requests.with_work]
        span_id = query.span.find_in((node.span.key[1] for node in nodes), advice)
        asked = next(node for node in nodes if node.span.key[1] == span_id)
        return asked, "It has the span id that was asked for."
    # A batch is explained as part of the requests that it served.
    return _pick_slowest([root for root in roots if root not in requests.batches] or roots, where)


def _explain_among_others(run: LoggedRun, rule: str, others: Iterable[LoggedRun]) -> Explanation:
    infos = [other.info() for other in dict.fromkeys(others) if other != run]
    infos.sort(key=lambda info: (not info.cause, -info.duration_ns))
    return replace(explain_run(BaselineFinder(run.log), run.number), picked=rule, other_runs=infos)


def make_explanation(samples: Samples, query: RunQuery) -> Explanation:
    if samples.totals:
        path = next(iter(samples.totals))
        raise OnlyTotalsError(samples.totals[path], path)
    requests = Requests(samples)
    if not requests.roots:
        only = "requests with warm-ups" if samples.skipped else "loads, and no run"
        raise ProfileError(f"these files hold only {only}")
    advice = " in these files; a trace file holds only the runs that Detail picked"
    if samples.skipped:
        advice += f"; skipped as warm-ups: {counted(samples.skipped)}"
    advice += "".join(f"; {warning}" for warning in samples.file_warnings)

    node, rule = _find(requests, query, advice)
    in_trace = [n.run for key, n in requests.nodes.items() if n.run and key[0] == node.span.key[0]]
    request = node.root if node.run else node
    if node.run and request.run:
        found = _explain_among_others(node.run, rule, in_trace)
        return replace(found, warnings=samples.file_warnings)

    analysis = RequestAnalysis(request, requests.roots, node.run)
    time = replace(
        analysis.result(),
        picked="It holds the run that was asked for." if node.run else rule,
        has_run=bool(analysis.run),
        run_was_asked_for=bool(node.run),
    )
    if analysis.run:
        if not node.run:
            rule = f"It stands out most in the request's part {time.jobs_part!r}."
        found = _explain_among_others(analysis.run, rule, [*analysis.runs, *in_trace])
    else:
        found = Explanation(analysis.call(), "none", 0, None, [], 0, {}, [], rule)
    return replace(found, warnings=samples.file_warnings, request=time)
