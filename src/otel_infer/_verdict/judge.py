"""Keeps each model's baseline, and gives a slow run its verdict."""

import gc
from collections.abc import Callable
from statistics import median_low
from typing import Final, NamedTuple

from otel_infer._core import core, native
from otel_infer._model.shapes import InputShapes
from otel_infer._util.log import warn
from otel_infer._verdict.baseline import LEAST_EXCESS_NS, MIN_LIMIT, Baseline, DurationWindow, Fit
from otel_infer._verdict.causes import PAUSES, Verdict
from otel_infer._verdict.evidence import Sample
from otel_infer._verdict.evidence_builder import EvidenceBuilder, RecordedJobs
from otel_infer._verdict.sampler import ProcessSampler, Reading

KEEPS_JOB_BASELINES: Final = native is not None

_MAX_MODELS: Final = 256
_MAX_EVICTED: Final = 16384
# What a fit's limit is multiplied by, and the least excess in nanoseconds that makes a run slow.
_PLAIN_MARGINS: Final = 1, LEAST_EXCESS_NS
_PROFILED_MARGINS: Final = 2, 5_000_000  # and it must be compared with runs that we did not


class EndedRun(NamedTuple):
    """What the judge is told of a run."""

    model: str
    step: str | None
    counters: core.RunCounters
    shapes: InputShapes | None
    jobs: RecordedJobs | None
    before: Reading  # of the process, as the run began
    is_first: bool
    failed: bool
    slowed: bool  # by us, in order to time its jobs
    compile_ns: int  # as the runtime noted
    find_compile_ns: Callable[[int, int], int] | None


class Judge:
    """Holds the baselines of one `Telemetry`, by the models' names."""

    def __init__(self) -> None:
        self.sampler = ProcessSampler()
        self.models: dict[str, Baseline] = {}
        self._evicted: set[int] = set()
        if native is not None and native.on_collection not in gc.callbacks:
            gc.callbacks.append(native.on_collection)

    def baseline(self, model: str) -> Baseline:
        return self.models.get(model) or self.models.setdefault(model, self._new_baseline(model))

    def maintain(self) -> None:
        """Learn from the ordinary runs since the last time, and sample the process."""
        for baseline in list(self.models.values()):
            for each in (baseline, *baseline.steps.copy().values()):
                each.catch_up()
        self.sampler.refresh_if_due()

    def _new_baseline(self, model: str) -> Baseline:
        """Make a baseline, and evict old ones if need be. No model has a second first run."""
        if len(self.models) >= _MAX_MODELS:
            warn("baselines are kept for %d models; those unused the longest go", _MAX_MODELS)
            by_age = sorted(self.models.copy().items(), key=lambda item: item[1].ended_ns)
            for name, _ in by_age[: _MAX_MODELS // 4]:
                self.models.pop(name, None)
                if len(self._evicted) < _MAX_EVICTED:
                    self._evicted.add(hash(name))
        baseline = Baseline()
        baseline.is_cold = len(self._evicted) < _MAX_EVICTED and hash(model) not in self._evicted
        return baseline

    def verdict(self, run: EndedRun) -> Verdict | None:
        """Judge a run and learn from it, unless it failed. Return None if it was not slow."""
        whole, counters, shapes = self.baseline(run.model), run.counters, run.shapes
        model = whole if run.step is None else whole.of_step(run.step)
        start_ns, end_ns, size = counters.start_ns, counters.end_ns, shapes.size if shapes else 1
        gap_ns = max(0, start_ns - whole.ended_ns) if whole.ended_ns else 0
        whole.ended_ns = end_ns
        if run.is_first:
            whole.is_cold = run.failed
            if not run.failed:
                model.note_shapes(shapes)
                return _start_evidence(run, gap_ns).first_run(run.slowed)

        verdict = None
        is_plain = not (run.failed or run.slowed)
        if is_plain and core.is_within_limit(model.limits, size, end_ns - start_ns):
            model.note_ordinary(shapes and shapes.named, counters, gap_ns)
        else:
            verdict = self._compare(run, model, gap_ns)
        if is_plain and verdict is None and run.jobs is not None:
            model.job_shares[size.bit_length()].fold(run.jobs.held, start_ns, end_ns)
        return verdict

    def _compare(self, run: EndedRun, model: Baseline, gap_ns: int) -> Verdict | None:
        """Judge a run that the quick check could not pass as ordinary, and learn from it."""
        model.learn_noted()
        size = run.shapes.size if run.shapes else 1
        is_new = not run.failed and model.note_shapes(run.shapes)
        window = model.slowed if run.slowed else model.plain
        basis = window if window.fit else model.plain
        verdict, is_rare = None, False
        if (fit := basis.fit) is not None:
            is_rare = model.is_larger_than_usual(size)
            verdict = self._explain_if_slow(run, model, basis, fit, gap_ns, is_rare, is_new)
        elif run.compile_ns or run.find_compile_ns:
            verdict = _start_evidence(run, gap_ns).compilation()
        if not run.failed:
            slow, paused = verdict is not None, verdict is not None and verdict.cause in PAUSES
            duration_ns = run.counters.end_ns - run.counters.start_ns
            model.learn(size, gap_ns, slow, is_rare, is_new and fit is not None)
            window.add(Sample(size, duration_ns, run.counters, run.shapes, slow, paused))
            if window.needs_fit_now:
                window.refit()
                model.publish_limits()
        return verdict

    def _explain_if_slow(
        self,
        run: EndedRun,
        model: Baseline,
        basis: DurationWindow,
        fit: Fit,
        gap_ns: int,
        is_rare: bool,
        is_new: bool,
    ) -> Verdict | None:
        duration_ns = run.counters.end_ns - run.counters.start_ns
        size = run.shapes.size if run.shapes else 1
        typical_ns = sized_ns = fit.typical(size)
        if is_rare:
            typical_ns = fit.typical(median_low(model.usual_sizes.copy()))
        slowed_by_us = run.slowed and basis is model.plain
        is_fair = not slowed_by_us or sized_ns > typical_ns * fit.limit  # Its size alone would do.
        times, least_ns = _PLAIN_MARGINS if is_fair else _PROFILED_MARGINS
        if duration_ns <= max(typical_ns * MIN_LIMIT * times, typical_ns + least_ns):
            return None

        builder = _start_evidence(run, gap_ns)
        # A model's own time may vary widely, but that must not hide a pause.
        is_slow = duration_ns > typical_ns * fit.limit * times
        if not is_slow and builder.may_have_paused_ns <= typical_ns * (MIN_LIMIT - 1):
            return None

        evidence = builder.compare(model, basis, typical_ns, sized_ns, is_rare)
        evidence.is_new_shape = is_new and not model.new_shape.is_harmless
        evidence.slowed_by_us = slowed_by_us
        builder.add_process(evidence, self.sampler, run.before)
        if run.jobs is not None and not run.slowed:
            builder.add_jobs(evidence, model.nearest_job_shares(size), run.jobs)
        verdict = builder.conclude(evidence)
        return verdict if is_slow or verdict.cause in PAUSES else None


def _start_evidence(run: EndedRun, gap_ns: int) -> EvidenceBuilder:
    builder = EvidenceBuilder(run.counters, run.shapes, gap_ns)
    builder.add_compilations(run.compile_ns, run.find_compile_ns)
    return builder
