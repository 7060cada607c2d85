"""`TracedEngine`, to which an adapter reports a serving engine's requests and its steps."""

import time
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType, TracebackType
from typing import Any, Final, NamedTuple, Self

from opentelemetry import context as context_api
from opentelemetry.context import Context

from otel_infer._adapters.calls import Jobs, TracedModel
from otel_infer._core import core
from otel_infer._model import attributes as names
from otel_infer._model.jobs import checked_name
from otel_infer._model.records import Annotations, RunSpec
from otel_infer._model.shapes import NamedShapes, Shape
from otel_infer._run.engine import EngineRequest, Ledger, SlowStep
from otel_infer._run.failures import as_failure
from otel_infer._run.generation import DECODE, PREFILL
from otel_infer._run.job_sources import JobSource
from otel_infer._run.run import Run
from otel_infer._util.log import warn
from otel_infer._util.otel_compat import SUPPRESS_KEY
from otel_infer._verdict.baseline import Baseline
from otel_infer._verdict.judge import Judge
from otel_infer._verdict.steps import Work

_MAX_REQUESTS: Final = 65_536
_ABANDONED_NS: Final = 3600 * 10**9  # An older request may give up its place to a new one.
_DECODES_PER_ESTIMATE: Final = 32  # One decode is much like the last.
_NONE_ADMITTED: Final[Mapping[Any, tuple[int, int]]] = MappingProxyType({})
_NO_PARENT: Final = Context()
_SUPPRESSED: Final = Context({SUPPRESS_KEY: True})
_UNTRACED: Final = "a step or a request of %r could not be traced"


class _Estimate(NamedTuple):
    work: Work
    baseline: Baseline | None


class _Steady(NamedTuple):
    """A decode's estimate, which serves those that follow it. step.c lists the same fields."""

    run_type: type[Run]
    spec: RunSpec
    size: int
    decodes: int
    least_context: int
    most_context: int
    is_remote: bool
    no_prompt: tuple[str, Shape]  # These two are of its shapes.
    all_decodes: tuple[str, Shape]


class TracedEngine:
    """Traces one engine, whose steps each serve several requests. It raises no tracing fault.

    Requests are known by the engine's own ids. `jobs` and `why_no_jobs` are as for `native_call`.
    Without either, a step's jobs are those that Python times in its `run`. `is_remote` says that
    the model runs in another process, so that this thread's vitals say nothing of it.
    """

    def __init__(
        self,
        traced: TracedModel,
        provider: str,
        *,
        jobs: Jobs | None = None,
        why_no_jobs: str | None = None,
        is_remote: bool = False,
    ) -> None:
        self._name, self._provider = traced.name, checked_name(provider, "a provider's name")
        spec = traced._spec
        self._source: JobSource | None = None
        if jobs is not None or why_no_jobs:
            spec, self._source = traced._spec_and_source(jobs or JobSource(), why_no_jobs)
        self._find_route, self._is_remote = spec.find_route, is_remote
        self._prefill_spec, self._decode_spec = _step_spec(spec, PREFILL), _step_spec(spec, DECODE)
        described = traced._spec.initial_annotations.attributes
        self._described = {key: described[key] for key in described if key != names.MODEL_NAME}
        self._ledger = Ledger()
        self._requests: dict[Hashable, EngineRequest] = {}
        self._prefilling: dict[Hashable, EngineRequest] = {}
        self._in_flight: list[Step] = []
        self._steady: _Steady | None = None

    def add_request(
        self,
        id: Hashable,
        prompt_tokens: int,
        *,
        context: Context | None = None,
        arrived_ns: int = 0,
    ) -> None:
        """Begin a request's span, beneath the span of `context` or else the current one.

        `arrived_ns` is when it began to wait, by `time.monotonic_ns()`, if that was earlier.
        """
        try:
            self.end_request(id, 0, "abort")
            if len(self._requests) >= _MAX_REQUESTS and not self._make_room():
                return
            described = self._name, self._provider, self._find_route
            request = EngineRequest(self._ledger, *described, context, int(prompt_tokens))
            request.open(min(int(arrived_ns), time.monotonic_ns()), self._described)
            self._requests[id] = request
            if (worker := request._route.worker) is not None:
                worker.engines.add(self)
        except Exception:
            warn(_UNTRACED, self._name, traceback=True)

    def end_request(
        self,
        id: Hashable,
        output_tokens: int,
        reason: str = "",
        error: BaseException | None = None,
        *,
        sequences: int = 1,
    ) -> None:
        """Judge a request and end its span. `reason` is such as "stop", "length" or "abort".

        `output_tokens` are those of all its `sequences`, which were written side by side.
        """
        try:
            if (request := self._requests.pop(id, None)) is not None:
                self._prefilling.pop(id, None)
                request.totals.sequences = max(1, int(sequences))
                request.finish(int(output_tokens), str(reason), as_failure(error))
        except Exception:
            warn(_UNTRACED, self._name, traceback=True)

    def end_open_requests(self) -> None:
        """End every request as unfinished, because tracing stops. Shutting down calls this."""
        for id in self._requests.copy():
            try:
                if (request := self._requests.pop(id, None)) is not None:
                    self._prefilling.pop(id, None)
                    request.abandon()
            except Exception:
                warn(_UNTRACED, self._name, traceback=True)

    def step(
        self,
        tokens: Mapping[Any, int],
        context_tokens: int,
        *,
        admitted: Mapping[Any, tuple[int, int]] = _NONE_ADMITTED,
        preempted: Collection[Any] = (),
        jobs: JobSource | None = None,
    ) -> "Step":
        """Return a `Step` that computes so many `tokens` for each request, by its id.

        `context_tokens` is how many those requests have in the cache, all together. `admitted` has
        each request that begins or resumes here: how many of its tokens were found in the cache,
        and how many it has. `preempted` are those that the engine has put aside since the last.
        `jobs` is a source for this step alone.
        """
        return Step(self, tokens, context_tokens, admitted, preempted, jobs or self._source)

    def _make_room(self) -> bool:
        """End the oldest request if it was abandoned. In a large batch, it is the next to run."""
        warn("%r has %d open requests, so some are not traced", self._name, _MAX_REQUESTS)
        id, oldest = next(iter(self._requests.items()))
        if is_abandoned := time.monotonic_ns() - oldest.start_ns > _ABANDONED_NS:
            self.end_request(id, 0, "abort")
        return is_abandoned

    def _baseline(self, kind: str | None) -> Baseline | None:
        judge: Judge | None = self._find_route(None).judge
        return None if judge is None else judge.baseline(self._name).of_step(kind)


def _step_spec(spec: RunSpec, kind: str) -> RunSpec:
    described = Annotations({**spec.initial_annotations.attributes, names.STEP_KIND: kind})
    # A call of `generate` sizes its steps in another way, and so must not share their baselines.
    return replace(spec, initial_annotations=described, step=f"engine {kind}", plan=None)


class Step(core.StepBase):
    """One step of an engine, which is a run. Use `with` if it blocks, or else `begin` and `end`."""

    run: Run | None  # once it has begun, unless it computes nothing
    _engine: TracedEngine
    _own: _Estimate | None = None  # unless it takes that of the decode before it
    _prefills: Sequence[tuple[EngineRequest, int, bool]] = ()  # their tokens, and if the last
    _untraced: Sequence[Hashable] = ()  # of those that it admits
    _sole: EngineRequest | None = None
    _has_ended = False

    @property
    def buffer(self) -> int:
        """The run's `otel_infer_buffer`, which is 0 if nobody wants the jobs."""
        return 0 if self.run is None else self.run.buffer

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    @core.retry_if_interrupted
    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self.run is not None and not self._has_ended:
            self._stop(self.run, error)

    def _end_oldest(self) -> None:
        """Called by the core when too many are in flight."""
        warn("the steps of %r begin, but do not end", self._engine._name)
        self._engine._in_flight[0].end()

    def _start(self) -> None:
        engine, tokens = self._engine, self._tokens
        try:
            now_ns = time.monotonic_ns()
            if self._admitted or self._preempted:
                self._admit(now_ns)
            if not tokens:
                return
            total, context = int(sum(tokens.values())), int(self._context_tokens)
            # A model leaves the caches cold, so every call that a decode is spared counts.
            if (
                (steady := engine._steady) is not None
                and total == steady.decodes
                and steady.least_context <= context <= steady.most_context
            ):
                counts: NamedShapes
                spec, size, counts = steady.spec, steady.size, steady[-2:]
            else:
                spec, size, counts = self._estimate(total, context)
            shapes = *counts, ("context", (context,))
            run = Run(spec, shapes, self._source)
            run._size, run._is_notable, run._is_blocking = size, not size, self._variables is None
            run._is_remote = engine._is_remote
            # A step that serves one request belongs in its trace. Any other is a trace of its own.
            if len(tokens) == 1 and (sole := engine._requests.get(next(iter(tokens)))):
                self._sole, run._outer_context = sole, sole.step_context
            elif self._variables is None:
                is_suppressed = context_api.get_value(SUPPRESS_KEY)
                run._outer_context = _SUPPRESSED if is_suppressed else _NO_PARENT
            engine._ledger.step_began_ns, self.run = now_ns, run
        except Exception:
            warn(_UNTRACED, engine._name, traceback=True)
            return
        run.__enter__()

    def _estimate(self, total: int, context: int) -> tuple[RunSpec, int, NamedShapes]:
        """Return the step's spec, its size, and its counts of prompt tokens and decodes."""
        engine = self._engine
        work = self._measure_work(total, context)
        spec = engine._prefill_spec if work.prompt else engine._decode_spec
        baseline = engine._baseline(spec.step)
        size = baseline.step_fit.size(work) if baseline else 0
        counts = ("prompt", (work.prompt,)), ("decodes", (work.decodes,))
        self._own, engine._steady = _Estimate(work, baseline), None
        if size and not (work.prompt or engine._prefilling):
            contexts = context, context + _DECODES_PER_ESTIMATE * total - 1
            engine._steady = _Steady(Run, spec, size, total, *contexts, engine._is_remote, *counts)
        return spec, size, counts

    def _admit(self, now_ns: int) -> None:
        requests, prefilling = self._engine._requests, self._engine._prefilling
        for id in self._preempted:
            if request := requests.get(id):
                request.preempt(now_ns)
                prefilling.pop(id, None)
        self._untraced = untraced = list[Hashable]()
        self._engine._steady = None
        for id, (cached, length) in self._admitted.items():
            if request := requests.get(id):
                request.admit(now_ns, int(cached), int(length))
                prefilling[id] = request
            else:
                untraced.append(id)

    def _measure_work(self, total: int, context: int) -> Work:
        """Tell the prompt tokens from the decodes, and note whose they are."""
        tokens, prefilling = self._tokens, self._engine._prefilling
        self._prefills = prefills = list[tuple[EngineRequest, int, bool]]()
        prompt = attended = 0
        for id in prefilling.keys() & tokens.keys() if prefilling else ():
            if (request := prefilling.get(id)) is None:
                continue  # Another thread has just ended it.
            count = int(tokens[id])
            prompt += count
            attended += count * (request.computed + count // 2)
            request.computed += count
            if is_last := request.computed >= request.length:
                prefilling.pop(id, None)
            prefills.append((request, count, is_last))
        # A request that is not traced, or was aborted with its step in flight, still has a prompt.
        for id in self._untraced:
            count = int(tokens.get(id, 0))
            prompt += count
            attended += count * (int(self._admitted[id][0]) + count // 2)
        return Work(prompt, attended, total - prompt, context)

    def _stop(self, run: Run, error: BaseException | None) -> None:
        ledger = self._engine._ledger
        run.__exit__(None, error, None)
        ledger.busy_ns += max(0, run.end_ns - ledger.step_began_ns)
        ledger.step_began_ns, self._has_ended = 0, True
        if run.detailed and self._sole is not None:
            self._sole.detailed = True
        self._report(run, error)

    def _report(self, run: Run, error: BaseException | None) -> None:
        """Give the ledger and the fit what they need of a step that has ended."""
        try:
            excess_ns = 0 if run._verdict is None else self._note_slow(run._verdict.summary, run)
            if self._own is not None:
                self._learn(self._own, run, excess_ns, failed=error is not None)
        except Exception:
            warn(_UNTRACED, self._engine._name, traceback=True)

    def _note_slow(self, verdict: Mapping[str, Any], run: Run) -> int:
        """Add a slow step to the ledger, and return its excess."""
        slow = SlowStep(verdict, run._span_context)
        if excess_ns := int(verdict.get(names.SLOW_EXCESS_NS, 0)):
            self._engine._ledger.add_slow(slow, run.end_ns)
        else:
            for request, _, _ in self._prefills:
                request.unjudged_step = slow
        return excess_ns

    def _learn(self, estimate: _Estimate, run: Run, excess_ns: int, failed: bool) -> None:
        """Teach the fit, and share the time of the step's prompts out among their requests."""
        work, baseline = estimate
        duration_ns = run.end_ns - run.start_ns
        if baseline and not (failed or run._is_cold or run._is_end_unknown):
            is_usual = run._verdict is None and not baseline.is_slower
            baseline.step_fit.learn(work, duration_ns, run.end_ns, is_usual)
        if work.prompt or self._prefills:  # A prompt that was wholly cached has no tokens here.
            usual_ns = duration_ns - excess_ns
            prefill_ns = max(0, usual_ns - self._decoding_ns(work, usual_ns))
            self._engine._ledger.prefill_ns += prefill_ns
            for request, count, is_last in self._prefills:
                share_ns = prefill_ns * count / max(1, work.prompt)
                request.add_prefill(count, share_ns, run.end_ns, is_last and not failed)

    def _decoding_ns(self, work: Work, usual_ns: int) -> float:
        """Estimate how long the step would have taken without its prompts."""
        decoding = self._engine._baseline(self._engine._decode_spec.step)
        if not (work.decodes and work.prompt):
            return usual_ns if work.decodes else 0
        alone_ns = decoding.step_fit.estimate_ns(Work(0, 0, *work[2:])) if decoding else 0
        return alone_ns or usual_ns * work.decodes / (work.decodes + work.prompt)
