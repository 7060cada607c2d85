"""Watches each run, folds it into its model's baseline, and gives a slow one its verdict."""

import gc
from collections.abc import Callable
from statistics import median_low
from typing import Final

from otel_infer._core import core, native
from otel_infer._model.request import RunRequest
from otel_infer._model.shapes import InputShapes, NamedShapes
from otel_infer._util.log import warn
from otel_infer._verdict.baseline import SHORTEST_IDLE_NS, Baseline
from otel_infer._verdict.causes import Verdict
from otel_infer._verdict.durations import LEAST_LIMIT
from otel_infer._verdict.evidence import Evidence
from otel_infer._verdict.inquiry import Inquiry
from otel_infer._verdict.pauses import PAUSES
from otel_infer._verdict.surroundings import Surroundings

KEEPS_JOB_BASELINES: Final = native is not None

_MOST_MODELS: Final = 256
_MOST_FORGOTTEN: Final = 16384
# What a fit's limit is multiplied by, and the least excess in nanoseconds that makes a run slow.
_AS_IT_IS: Final = 1, 1_000_000
_WHEN_WE_SLOWED_IT: Final = 2, 5_000_000  # and it must be compared with runs that we did not


class Judge:
    """Keeps the baselines of one `Telemetry`, by the models' names."""

    def __init__(self) -> None:
        self.surroundings = Surroundings()
        self._models: dict[str, Baseline] = {}
        self._forgotten: set[int] = set()
        if native is not None and native.on_collection not in gc.callbacks:
            gc.callbacks.append(native.on_collection)

    def baseline(self, model: str) -> Baseline:
        return self._models.get(model) or self._models.setdefault(model, self._new_baseline(model))

    def _new_baseline(self, model: str) -> Baseline:
        if len(self._models) >= _MOST_MODELS:
            warn("baselines are kept for %d models; those unused the longest go", _MOST_MODELS)
            by_age = sorted(self._models.copy().items(), key=lambda item: item[1].ended_ns)
            for name, _ in by_age[: _MOST_MODELS // 4]:
                self._models.pop(name, None)
                if len(self._forgotten) < _MOST_FORGOTTEN:
                    self._forgotten.add(hash(name))
        made = Baseline()
        made.is_cold = len(self._forgotten) < _MOST_FORGOTTEN and hash(model) not in self._forgotten
        return made


class Watch:
    """One run, from before its clock starts until it is judged."""

    __slots__ = (
        "_before",
        "_is_first",
        "_judge",
        "_request",
        "_whole",
        "brief_ns",
        "buffer",
        "compile_ns",
        "name_of",
        "needs_gil",
        "shapes",
    )

    def __init__(
        self, judge: Judge, request: RunRequest, shapes: NamedShapes | None, now_ns: int
    ) -> None:
        self.compile_ns = self.brief_ns = 0  # A run under that is ordinary, whatever its vitals.
        self.buffer: object = None  # that a native hook writes the jobs to
        self.name_of: Callable[[int], str] | None = None  # of a job in it, by its id
        self.needs_gil = True  # whether Python runs between and within the jobs
        self._judge = judge
        self._request = request
        self._whole = whole = judge.baseline(request.model)
        # Claimed now, since a run that begins later may end before the cold one does.
        self._is_first, whole.is_cold = whole.is_cold, False
        self._before = judge.surroundings.reading(now_ns)
        allowance = whole.allowances.get(shapes or None)
        if allowance and allowance.left > 0 and whole.runs < allowance.until and not self._is_first:
            allowance.left -= 1
            self.shapes, self.brief_ns = allowance.shapes, allowance.under_ns

    def passes_briefly(self, start_ns: int, end_ns: int) -> bool:
        """Whether a run that succeeded has been learned, and needs no `verdict`."""
        model = self._whole
        gap_ns = start_ns - model.ended_ns
        if end_ns - start_ns >= self.brief_ns or gap_ns >= SHORTEST_IDLE_NS:
            return False
        shapes = self.shapes
        size = shapes.size if shapes else 1
        model.gaps.append(gap_ns if gap_ns > 0 else 0)
        model.usual_sizes.appendleft(size)
        model.runs, model.ended_ns = model.runs + 1, end_ns
        model.plain.learn((size, end_ns - start_ns, None, shapes), False)
        return True

    def verdict(
        self,
        gauge: core.Gauge,
        shapes: InputShapes | None,
        recorder: core.Recorder | None,
        step: str | None,
        slowed: bool,
        failed: bool,
    ) -> Verdict | None:
        """None for a run that was not slow. Nothing is learned from one that `failed`."""
        whole = self._whole
        model = whole if step is None else whole.of_step(step)
        start_ns, end_ns = gauge.start_ns, gauge.end_ns
        duration_ns, size = end_ns - start_ns, shapes.size if shapes else 1
        gap_ns = max(0, start_ns - whole.ended_ns) if whole.ended_ns else 0
        is_new = shapes is not None and not failed and model.meets(shapes.text)
        whole.ended_ns = end_ns
        if self._is_first:
            whole.is_cold = failed
            if not failed:
                return self._inquire(gauge, shapes, gap_ns).first_run(slowed)

        jobs = None if slowed or native is None else self.buffer or recorder
        own = model.slowed if slowed else model.plain
        basis = own if own.fit else model.plain
        verdict, is_rare = None, False
        if (fit := basis.fit) is not None:
            typical_ns = sized_ns = fit.typical(size)
            if is_rare := model.is_larger_than_usual(size):
                typical_ns = fit.typical(median_low(model.usual_sizes.copy()))
            is_fair = basis is own or sized_ns > typical_ns * fit.limit  # Its size alone would do.
            times, least_ns = _AS_IT_IS if is_fair else _WHEN_WE_SLOWED_IT
            if duration_ns <= (
                most_ns := max(typical_ns * LEAST_LIMIT * times, typical_ns + least_ns)
            ):
                if not (failed or slowed or is_rare or step):
                    model.allow(shapes, most_ns)
            else:
                inquiry = self._inquire(gauge, shapes, gap_ns)
                # A model's own time may vary widely, but that must not hide a pause.
                is_slow = duration_ns > typical_ns * fit.limit * times
                if is_slow or inquiry.may_have_paused_ns > typical_ns * (LEAST_LIMIT - 1):
                    run = inquiry.compare(model, basis, typical_ns, sized_ns, is_rare)
                    run.is_new_shape = is_new and not model.new_shape.is_harmless
                    run.slowed_by_us = basis is not own
                    verdict = self._conclude(inquiry, run, jobs, model.nearest_job_shares(size))
                    verdict = verdict if is_slow or verdict.cause in PAUSES else None
        elif self.compile_ns or self._request.compile_ns:
            verdict = self._inquire(gauge, shapes, gap_ns).compilation()
        if not failed:
            slow, paused = verdict is not None, verdict is not None and verdict.cause in PAUSES
            model.learn(size, gap_ns, slow, is_rare, is_new and fit is not None)
            read = None if duration_ns < self.brief_ns else gauge
            own.learn((size, duration_ns, read, shapes, slow, paused), slow)
            if jobs is not None and not slow:
                model.job_shares(size).fold(jobs, start_ns, end_ns)
        return verdict

    def _conclude(self, inquiry: Inquiry, run: Evidence, jobs: object, shares: object) -> Verdict:
        inquiry.add_surroundings(run, self._judge.surroundings, self._before)
        if jobs is not None and shares is not None:
            run.jobs_need_the_gil = self.needs_gil
            inquiry.add_jobs(run, shares, jobs, self.name_of)
        return inquiry.conclude(run)

    def _inquire(self, gauge: core.Gauge, shapes: InputShapes | None, gap_ns: int) -> Inquiry:
        inquiry = Inquiry(gauge, shapes, gap_ns)
        inquiry.add_compilations(self.compile_ns, self._request.compile_ns)
        return inquiry
