"""Shares a slow run's excess out among its causes, and names the largest."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Final

from otel_infer._model import attributes as names
from otel_infer._util.text import within_attribute_limit
from otel_infer._util.units import duration
from otel_infer._verdict.evidence import Evidence, Suspect
from otel_infer._verdict.pauses import UNKNOWN, Part, faults, pauses

_LEEWAY: Final = 1.5  # on the time that a size accounts for
_FAR_LONGER: Final = 2  # times a job's baseline
_WORTH_SAYING: Final = 0.1  # of the excess
_OF_PYTHON: Final = ("gc", "gil")


@dataclass(slots=True)
class Verdict:
    cause: str
    of_run: dict[str, Any]
    of_jobs: dict[int, dict[str, Any]] = field(default_factory=dict)  # attributes, by entry
    is_our_doing: bool = False  # whether one of our workers is the cause


def _size(run: Evidence) -> Iterator[Part]:
    if run.shapes is None or run.usual_shapes is None or not run.proportional_ns:
        return
    fits = _LEEWAY * run.proportional_ns
    # Attention costs the square of the length. Only work on a core gets the benefit of that.
    squared = run.proportional_ns * run.shapes.size / run.usual_shapes.size
    fits = max(fits, min(_LEEWAY * squared, run.vitals.cpu or 0))
    own, usual = run.shapes.largest(run.usual_shapes), run.usual_shapes.largest(run.shapes)
    clause = f"the input was {own} against the usual {usual}"
    yield Part("input_size", fits - run.typical_ns, clause)


class _Account:
    def __init__(self, run: Evidence) -> None:
        self.run = run
        self.excess = self.left = run.duration_ns - run.typical_ns
        self.parts: list[Part] = []
        self.take(pauses(run))
        # A larger input needs more memory, so its faults are part of what its size costs.
        self.expected = run.typical_ns + self.take(_size(run))
        self.take(faults(run))
        self.pauses = [part for part in self.parts if part.cause != "input_size"]
        self.collected = self._place_collections()
        if run.vitals.cpu is not None and run.vitals.gc is not None:
            self.take(self._the_rest())

    def take(self, parts: Iterable[Part]) -> float:
        before = self.left
        for part in parts:
            if (ns := min(part.ns, self.left)) > 0:
                self.parts.append(part._replace(ns=ns))
                self.left -= ns
        return before - self.left

    def _place_collections(self) -> dict[Suspect, int]:
        """The thread's own, whose times are known, each in the innermost job that held it.

        One in none of them goes to the time outside the jobs, if that is long enough to hold it.
        """
        placed: dict[Suspect, int] = {}
        outside = next((one for one in self.run.suspects if one.entry is None), None)
        for start, end in self.run.collections:
            holders = [
                one for one in self.run.suspects if one.start_ns <= start < end <= one.end_ns
            ]
            holder = min(holders, key=lambda one: one.end_ns - one.start_ns, default=outside)
            if holder and self.run.jobs_need_the_gil:
                held = placed.get(holder, 0) + end - start
                if self.over(holder) >= held / 2:
                    placed[holder] = held
        return placed

    def over(self, suspect: Suspect) -> float:
        return suspect.own_ns - suspect.share * self.expected

    def unplaced_pauses(self, suspect: Suspect) -> list[Part]:
        """Those that may have fallen in this job."""
        placed = sum(self.collected.values())
        is_native = suspect.entry is not None and not self.run.jobs_need_the_gil
        return [
            part._replace(ns=max(0, part.ns - placed)) if part.cause == "gc" else part
            for part in self.pauses
            if not (is_native and part.cause in _OF_PYTHON)
        ]

    def _blame(self, suspect: Suspect) -> Part | None:
        """For time that no pause can explain, and that the rest of the run does not share in."""
        usual = suspect.share * self.expected
        held = self.collected.get(suspect, 0)
        own = suspect.own_ns - held - sum(part.ns for part in self.unplaced_pauses(suspect))
        paused_elsewhere = sum(part.ns for part in self.pauses) - held
        rest = self.run.duration_ns - suspect.own_ns - paused_elsewhere
        slowdown = max(1, rest / (self.expected - usual)) if suspect.share < 0.9 else 1
        if own <= _FAR_LONGER * usual * slowdown:
            return None
        times = f"{duration(suspect.own_ns)} against {duration(usual)}"
        if suspect.entry is None:
            return Part("outside_jobs", own - usual, f"the time outside its jobs was {times}")
        clause = f"the job {suspect.name[:200]!r} took {times}"
        return Part("job", own - usual, clause, job=suspect.name)

    def _the_rest(self) -> Iterator[Part]:
        run = self.run
        if run.is_new_shape and run.shapes is not None:
            clause = f"it was the first run with {run.shapes.largest(run.usual_shapes)}"
            yield Part("new_shape", self.left, clause)
        if run.slowed_by_us:
            return
        blamed = [(part, one) for one in run.suspects if (part := self._blame(one))]
        # What was most of the run anyway, or lies before the jobs, is where waking up would show.
        yield from sorted(
            (part for part, one in blamed if not run.idle_ns or (part.job and one.share < 0.5)),
            key=lambda part: -part.ns,
        )
        if run.idle_ns:
            clause = f"it was the first run after a pause of {duration(run.idle_ns)}"
            yield Part("after_idle", self.left, clause)

    def job_attributes(self) -> dict[int, dict[str, Any]]:
        found: dict[int, dict[str, Any]] = {}
        for suspect in self.run.suspects:
            if suspect.entry is None:
                continue
            own = found[suspect.entry] = {}
            own[names.JOB_TYPICAL_NS] = round(suspect.share * self.expected)
            collected = self.collected.get(suspect, 0)
            held = [(float(collected), "gc")]
            over, all_over = self.over(suspect) - collected, self.run.duration_ns - self.expected
            for part in self.unplaced_pauses(suspect):
                # What all else together is too small to account for must be this pause.
                others = all_over - sum(self.collected.values()) - part.ns
                held.append((min(over - others, part.ns), part.cause))
            ns, cause = max(held)
            if ns >= _WORTH_SAYING * self.excess and cause != UNKNOWN:
                own.update({names.PAUSE_CAUSE: cause, names.PAUSE_NS: round(ns)})
        return found


def _what_is_unexplained(run: Evidence, left: float) -> str:
    if run.slowed_by_us:
        return f"otel-infer slowed it in order to time its jobs, by up to {duration(left)}"
    clause = f"{duration(left)} is unexplained"
    if run.vitals.cpu is None or run.vitals.gc is None:
        return f"{clause}, as its pauses could not be measured"
    clause += f", with the thread on a core for {duration(run.vitals.cpu)}"
    return f"{clause} and {'no job standing out' if run.suspects else 'no jobs to compare'}"


def explain(run: Evidence) -> Verdict:
    account = _Account(run)
    parts = list(account.parts)
    if account.left > 0:
        clause = _what_is_unexplained(run, account.left)
        parts.append(Part(UNKNOWN, account.left, clause, run.slowed_by_us))
    parts.sort(key=lambda part: -part.ns)
    named = parts[0]
    if sum(part.ns for part in parts if part.cause == UNKNOWN) > account.excess / 2:
        named = next(part for part in parts if part.cause == UNKNOWN)
    said = [named]
    said += [one for one in parts if one is not named and one.ns >= _WORTH_SAYING * account.excess]
    clauses = [part.clause for part in said]
    if run.slowed_by_us and not any(part.is_ours and part.cause == UNKNOWN for part in said):
        clauses.append("otel-infer also slowed it in order to time its jobs")
    times = f"{duration(run.duration_ns)} against a typical {duration(run.typical_ns)}"
    typical_ns = round(run.typical_ns)
    attributes: dict[str, Any] = {
        names.SLOW_CAUSE: named.cause,
        names.SLOW_TYPICAL_NS: typical_ns,
        names.SLOW_EXCESS_NS: run.duration_ns - typical_ns,
        names.SLOW_EXPLANATION: within_attribute_limit(f"{times}: {'; '.join(clauses)}."),
    }
    if named.job is not None:
        attributes[names.SLOW_JOB] = named.job
    if run.slowed_by_us or any(part.is_ours for part in said):
        attributes[names.SLOW_OWN_WORK] = True
    is_our_doing = named.is_ours and named.cause != UNKNOWN
    return Verdict(named.cause, attributes, account.job_attributes(), is_our_doing)


def early_compile(duration_ns: int, compile_ns: int) -> Verdict:
    said = (
        f"{duration(duration_ns)}, with no baseline yet: it spent {duration(compile_ns)} compiling."
    )
    return Verdict("compile", {names.SLOW_CAUSE: "compile", names.SLOW_EXPLANATION: said})


def first_run(duration_ns: int, compile_ns: int, faults: float | None, slowed: bool) -> Verdict:
    clauses = [f"{duration(duration_ns)} for the model's first run, which has no baseline"]
    if compile_ns:
        clauses.append(f"it spent {duration(compile_ns)} compiling")
    if faults:
        clauses.append(f"it took {faults:,.0f} page faults")
    if slowed:
        clauses.append("otel-infer also slowed it in order to time its jobs")
    attributes: dict[str, Any] = {
        names.SLOW_CAUSE: "first_run",
        names.SLOW_EXPLANATION: f"{'; '.join(clauses)}.",
    }
    if slowed:
        attributes[names.SLOW_OWN_WORK] = True
    return Verdict("first_run", attributes)
