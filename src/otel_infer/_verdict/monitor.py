"""Reviews one model's traffic on the worker, and begins and ends its findings."""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean, median
from typing import Final

from otel_infer._core.fallback import Vitals
from otel_infer._model import attributes as names
from otel_infer._model.records import Record, RunSpec, SpanEvent
from otel_infer._model.shapes import InputShapes
from otel_infer._model.symptoms import Symptoms
from otel_infer._util.text import printable, truncate_attribute
from otel_infer._util.threads import rest_if_due
from otel_infer._verdict.baseline import RECENT_RUNS, Baseline
from otel_infer._verdict.evidence import Observed, Sample
from otel_infer._verdict.findings import RULES, Advice, Finding, may_be_building
from otel_infer._verdict.reference import SLOWER, Circumstances, Reference
from otel_infer._verdict.repeats import Repeats
from otel_infer._verdict.sampler import ProcessSampler
from otel_infer._verdict.traffic import (
    MIN_BEGUN_ALONE,
    SHORT_WINDOW,
    Deployment,
    JobSample,
    Traffic,
)

logger: Final = logging.getLogger("otel_infer.findings")

_MIN_RUNS: Final = 16
# For how many runs a runtime may keep a shape's kernels. oneDNN keeps 1,024 kernels, which for a
# model of eight convolutions last about 60 runs.
_MAX_SHAPES: Final = 1024
_SHAPE_HORIZONS: Final = _MAX_SHAPES, 48
_DECODES_PER_PREFILL: Final = 3
JOB_SAMPLES: Final = 3
_MAX_SAMPLED_JOBS: Final = 5000
_SECONDS_BETWEEN_REVIEWS: Final = 10.0  # of a quiet model
_IDLE_SECONDS: Final = 3600.0  # without a run, after which a model has no findings
# A finding that comes back soon must stay away for longer each time before it ends again.
_FIRST_HOLD_SECONDS: Final = 30.0
_MAX_HOLD_SECONDS: Final = 600.0
_SECONDS_BETWEEN_EVENTS: Final = {True: 1.0, False: 10.0}  # by whether the run is detailed


@dataclass(slots=True)
class _State:
    """The history of one kind of finding. Times are seconds, by `time.monotonic`."""

    finding: Finding | None = None
    seen_at: float = -math.inf
    hold: float = 0


class Monitor:
    """Draws one model's findings from what its runs have recorded anyway."""

    def __init__(self, model: str) -> None:
        self._model = model
        self.runs: deque[Sample] = deque(maxlen=4 * RECENT_RUNS)  # that have yet to be reviewed
        self.symptoms = Symptoms()
        self._deployment, self._pool_process = Deployment(), 0
        self._references: dict[str | None, Reference] = {}
        self._job_samples: deque[JobSample] = deque(maxlen=JOB_SAMPLES)
        self._shapes: dict[int, int] = {}  # the number of the last run that had each
        self._shaped_runs = 0
        self._decodes_wanted = 0
        self._began_alone: deque[bool] = deque(maxlen=2 * SHORT_WINDOW)
        self.forget_runs()

    def forget_runs(self) -> None:
        self.runs.clear()
        self._observed: deque[Observed] = deque(maxlen=RECENT_RUNS)
        self._repeats = [Repeats(horizon) for horizon in _SHAPE_HORIZONS]
        self._states: dict[str, _State] = {}
        self._peaks: dict[tuple[str, str | None], float] = {}
        self.findings: tuple[Finding, ...] = ()
        self.kinds: tuple[str, ...] = ()
        self._reviewed_at, self._has_new_jobs = 0.0, False
        self._is_quiet = True  # whether the latest runs show no sign of a finding that takes long
        self._events_due: dict[object, float] = {}

    @property
    def kinds_seen(self) -> list[str]:
        """The kinds of all the findings that have ever held."""
        return list(self._states)

    @property
    def can_wait(self) -> bool:
        """Whether its next review can be left for a later round."""
        return self._is_quiet and time.monotonic() - self._reviewed_at < _SECONDS_BETWEEN_REVIEWS

    def adopt(self, spec: RunSpec) -> None:
        """Take note of what an adapter says of the model that now runs under this name."""
        described = spec.initial_annotations.attributes
        keys = names.RUNTIME_NAME, names.MODEL_VERSION, names.RUNTIME_THREADS
        self._deployment = Deployment(*map(described.get, keys))  # type: ignore[arg-type]
        self.symptoms, self._pool_process = spec.symptoms, spec.pool_process

    def note_jobs(self, sample: JobSample) -> None:
        if len(sample.jobs) <= _MAX_SAMPLED_JOBS:
            self._job_samples.append(sample)
            self._has_new_jobs = True

    def events(self, reader: object, is_detailed: bool, unix_ns: int) -> Sequence[SpanEvent]:
        """Return an event for each finding, unless that reader has been given them of late."""
        now, key = time.monotonic(), (reader, is_detailed)
        if not self.findings or now < self._events_due.get(key, 0):
            return ()
        self._events_due[key] = now + _SECONDS_BETWEEN_EVENTS[is_detailed]
        keys = names.FINDING_KIND, names.FINDING_EXPLANATION, names.FINDING_REMEDY
        texts = [(one.kind, one.explanation, one.remedy) for one in self.findings]
        return [
            SpanEvent(names.FINDING_EVENT, unix_ns, dict(zip(keys, one, strict=True)))
            for one in texts
        ]

    def annotate(self, record: Record, is_sampled: bool) -> Record:
        """Add the findings, which may have begun since the run ended, and at times their words."""
        if not (kinds := self.kinds):
            return record
        run = replace(record.run, attributes={**record.run.attributes, names.FINDINGS: kinds})
        if not any(event.name == names.FINDING_EVENT for event in run.events):
            end_unix_ns = record.end_ns + record.wall_offset_ns
            run.events = (*run.events, *self.events(is_sampled, record.detailed, end_unix_ns))
        return record._replace(run=run)

    def review(self, baseline: Baseline, sampler: ProcessSampler) -> None:
        """Take in the runs since the last time, and apply every rule."""
        rest_if_due()
        now, new = time.monotonic(), self._observe()
        has_new_jobs, self._has_new_jobs = self._has_new_jobs, False
        if not (new or has_new_jobs):
            if now - self._reviewed_at > _IDLE_SECONDS:
                self.end_findings()
                self._update_limits(baseline)
            return
        self._reviewed_at = now
        for step in {run.sample.step for run in new}:
            rest_if_due()
            reference = self._references.setdefault(step, Reference())
            own = [run for run in new if run.sample.step == step]
            reference.compare([run.sample if self._shows_speed(run) else None for run in own])
        for step, reference in self._references.items():
            rest_if_due()
            baseline.of_step(step).is_slower = reference.level(3 * SHORT_WINDOW // 2) >= SLOWER
            if self._observed and reference.wants_snapshot(has_new_jobs):
                reference.circumstances = self._circumstances(baseline, step)
        if len(self._observed) >= _MIN_RUNS:
            traffic, advice = self._traffic(baseline, sampler), {}
            for kind, rule in RULES.items():
                rest_if_due()
                advice[kind] = rule(traffic, kind in self.kinds)
            self._update(advice, now)
            self._is_quiet = not (self.kinds or may_be_building(traffic))
        self._update_limits(baseline)

    def _update_limits(self, baseline: Baseline) -> None:
        for step in self._references:
            baseline.of_step(step).set_short_of_cores("short_of_cores" in self.kinds)
            baseline.of_step(step).is_quiet = self._is_quiet

    def _shows_speed(self, run: Observed) -> bool:
        """Say whether a run's time is the model's own, and not a launch's or on a shared core."""
        is_launch = run.sample.counters.start_ns <= self.symptoms.last_launch_ns
        return not (is_launch or run.met_by_chance)

    def end_findings(self) -> None:
        """End every finding, as for a model that is no longer run."""
        if self.findings:
            self._update(dict.fromkeys(RULES), math.inf)

    def _observe(self) -> list[Observed]:
        new = []
        with suppress(IndexError):  # Another thread may take the last one.
            for _ in range(len(self.runs)):
                new.append(self.runs.popleft())
        # A slow run is noted at once, and an ordinary one in its baseline's next round.
        new.sort(key=lambda sample: sample.counters.end_ns)
        observed = []
        for sample in list(filter(self._is_wanted, new))[-2 * RECENT_RUNS :]:
            # Each decode's context is one longer, which no runtime takes for a new shape.
            age = 0 if sample.is_decode else self._age_of(sample.shapes)
            counters = sample.counters
            vitals, concurrency = Vitals(*counters.counts()), counters.figures()[2]
            self._began_alone.append(concurrency == 1)
            by_chance = bool(vitals.overlap) and sample.is_shared and self._has_room()
            observed.append(Observed(sample, vitals, concurrency, age, by_chance))
        self._observed.extend(observed)
        return observed

    def _has_room(self) -> bool:
        """Say whether runs often begin with none under way."""
        return sum(self._began_alone) >= MIN_BEGUN_ALONE * len(self._began_alone)

    def _is_wanted(self, sample: Sample) -> bool:
        """Take a few decodes for each prefill, or one generation would pass for a lasting state."""
        if sample.is_decode:
            self._decodes_wanted -= 1
            return self._decodes_wanted >= 0
        if sample.step is not None:
            self._decodes_wanted = _DECODES_PER_PREFILL
        return True

    def _age_of(self, shapes: InputShapes | None) -> float:
        recent, key = self._shapes, hash(shapes and shapes.text)
        self._shaped_runs += 1
        age = self._shaped_runs - recent.pop(key, -math.inf)
        recent[key] = self._shaped_runs
        if len(recent) > _MAX_SHAPES:
            del recent[next(iter(recent))]
        return age

    def _traffic(self, baseline: Baseline, sampler: ProcessSampler) -> Traffic:
        runs = list(self._observed)
        latest = sorted(runs[-SHORT_WINDOW:], key=lambda run: run.sample.size)
        middle = latest[len(latest) // 2].sample
        shares = baseline.of_step(middle.step).nearest_job_shares(middle.size)
        # A symptom is noted just before its run begins.
        before_latest = runs[max(0, len(runs) - SHORT_WINDOW - 1)].sample.counters
        has_lost_pool = self._pool_process not in (0, os.getpid())
        return Traffic(
            runs,
            self._deployment._replace(has_lost_pool=has_lost_pool),
            self.symptoms.between(before_latest.start_ns, runs[-1].sample.counters.end_ns),
            list(self._job_samples),
            shares.largest()[1] if shares else None,
            self._references,
            self._repeats,
            lambda step: self._circumstances(baseline, step),
            sampler.growth_since(runs[-len(runs) // 2].sample.counters.start_ns),
            sampler.cores(),
            sampler.quota,
            self._peaks,
        )

    def _circumstances(self, baseline: Baseline, step: str | None) -> Circumstances:
        names_by_key = {}
        for sample in self._job_samples.copy():
            names_by_key.update(sample.names_by_key())
        by_octave = {}
        tables = baseline.of_step(step).job_shares.copy() if names_by_key else {}
        for octave, table in tables.items():
            outside, _, shares = table.largest()
            by_name = by_octave[octave] = {"": outside}
            for key in shares.keys() & names_by_key.keys():
                by_name[names_by_key[key]] = by_name.get(names_by_key[key], 0) + shares[key]
        runs = list(self._observed)[-2 * SHORT_WINDOW :]
        clocks = [run.sample.counters for run in runs]
        return Circumstances(
            self._deployment.version,
            self._deployment.threads,
            fmean([run.concurrency for run in runs if not run.met_by_chance] or [1]),
            median([later.start_ns - earlier.end_ns for earlier, later in pairwise(clocks)] or [0]),
            fmean(run.vitals.denormals or 0 for run in runs) > 0.5,
            by_octave,
        )

    def _update(self, advice: dict[str, Advice | None], now: float) -> None:
        """Begin, renew or end each finding, and log the beginnings and the ends."""
        changed = []
        for kind, given in advice.items():
            if given is not None:
                state = self._states.setdefault(kind, _State())
                if state.finding is None:
                    is_back = now - state.seen_at < _MAX_HOLD_SECONDS + state.hold
                    hold = min(max(2 * state.hold, _FIRST_HOLD_SECONDS), _MAX_HOLD_SECONDS)
                    state.hold = hold if is_back else 0
                    changed.append(kind)
                state.finding = Finding(self._model, kind, *map(truncate_attribute, given))
                state.seen_at = now
            elif kind in self.kinds and now - self._states[kind].seen_at >= self._states[kind].hold:
                self._states[kind].finding = None
                changed.append(kind)
        states = self._states.copy()
        self.findings = tuple(state.finding for state in states.values() if state.finding)
        self.kinds = tuple(finding.kind for finding in self.findings)
        if changed:
            self._events_due = {}
            self._peaks = {key: peak for key, peak in self._peaks.items() if key[0] in self.kinds}
        for kind in changed:
            self._log(kind, states[kind].finding)

    def _log(self, kind: str, finding: Finding | None) -> None:
        extra = {names.MODEL_NAME: self._model, names.FINDING_KIND: kind}
        if finding is None:
            logger.warning("%r no longer has the finding %s", self._model, kind, extra=extra)
        else:
            said = printable(f"{finding.explanation} {finding.remedy}")
            logger.warning("%r has the finding %s. %s", self._model, kind, said, extra=extra)
