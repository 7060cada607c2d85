"""Decides once, for a model on a route, what the C core needs to start and end its runs alone."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

from opentelemetry.context import Context

from otel_infer._core import native
from otel_infer._delivery.route import Route
from otel_infer._model import ids
from otel_infer._model.records import RunSpec
from otel_infer._run.context import current_run, current_stage
from otel_infer._run.events import FORWARD
from otel_infer._run.recording import recorder_arguments
from otel_infer._run.spans import RunSpan
from otel_infer._util.otel_compat import SUPPRESS_KEY, Guard, context_layout
from otel_infer._util.threads import this_thread
from otel_infer._verdict.baseline import Baseline

_context_layout = functools.cache(context_layout)


class Plan(NamedTuple):
    """All that the C core reads to start and end a run. run.c lists the same fields, in order."""

    guards: tuple[Guard, ...]  # While these hold, the rest is right.
    route: Route
    model: Baseline  # the baseline of the whole model
    baseline: object  # the same, or that of its kind of step
    note_run: object  # appends to that baseline's `unlearned`
    job_shares: object
    sampler: object  # of the process's counters
    budget: memoryview  # of the array of the token bucket by which runs are picked
    unsampled_budget: memoryview
    jobs_per_token: int  # A detailed run with more must pay for them as it ends.
    worker: object
    ring: object
    put_in_ring: object
    sampling: tuple[int | None, ...]  # the highest sampled trace id, for each kind of parent
    exports_runs: bool
    exports_jobs: bool
    stores_jobs: bool  # in a file or in metrics, even if the run is not sampled
    needs_every_run: bool
    has_tail_rules: bool
    keeps_unsampled: bool
    always_records: bool  # even a run that will not be detailed, for the jobs' baseline
    throttles_jobs: bool
    may_compile: bool  # without saying so
    is_step: bool  # of an engine, which gets a span only if it is detailed
    steps: dict[str, Any]  # a plan for each kind of step that a stage has made of its runs
    recorder: tuple[Any, ...]  # the arguments for one
    process: object
    # The rest is the same in every plan, and spares the C core any import.
    context: ContextVar[Context]
    context_type: type
    span_key: str
    suppress_key: str
    parent_types: tuple[type, ...]
    parent_field: str
    start_field: str
    run_span_type: type
    current_run: ContextVar[Any]
    current_stage: ContextVar[Any]
    getrandbits: Callable[[int], int]
    this_thread: object

    def of_step(self, kind: str | None) -> "Plan":
        """Return the plan for the runs that a stage has made steps of this kind."""
        if kind is None:
            return self
        if (plan := self.steps.get(kind)) is None:
            own = self.model.of_step(kind)
            plan = self.steps[kind] = self._replace(
                baseline=own, note_run=own.unlearned.append, job_shares=own.job_shares, steps={}
            )
        return cast(Plan, plan)


def make_plan(spec: RunSpec, route: Route) -> Plan | None:
    """Make a model's plan, or return None if something needs Python at each of its runs."""
    judge, worker, bounds = route.judge, route.worker, route.sampler and route.sampler.bounds
    is_special = spec.is_load or spec.memory or spec.detail_slows
    is_observed = route.observers or route.backends or FORWARD._listeners
    if native is None or is_special or is_observed or not (judge and worker and bounds):
        return None
    if (layout := _context_layout()) is None:
        return None
    baseline = judge.baseline(spec.model)
    own = baseline.of_step(spec.step)
    guards = (
        (route, "is_current", True),
        (judge.models, spec.model, baseline),
        (baseline, "is_cold", False),
        (FORWARD, "_listeners", ()),
        *route.guards,
    )
    return Plan(
        guards=guards,
        route=route,
        model=baseline,
        baseline=own,
        note_run=own.unlearned.append,
        job_shares=own.job_shares,
        sampler=judge.sampler,
        budget=memoryview(route.policy.budget(spec.model).picked.fields),
        unsampled_budget=memoryview(route.policy.budget(spec.model, sampled=False).picked.fields),
        jobs_per_token=route.policy.jobs_per_token,
        worker=worker,
        ring=worker.ring,
        put_in_ring=worker.ring.append,
        sampling=bounds,
        exports_runs=bool(route.run_channels),
        exports_jobs=bool(route.job_channels),
        stores_jobs=bool(route.local_channels),
        needs_every_run=route.needs_every_run,
        has_tail_rules=route.policy.has_tail_rules,
        keeps_unsampled=route.keeps_unsampled,
        always_records=spec.jobs_are_cheap,
        throttles_jobs=route.throttles_jobs,
        may_compile=spec.compile_ns is not None,
        is_step=spec.step is not None,
        steps={},
        recorder=recorder_arguments(route),
        process=ids.process_token,
        context=layout.variable,
        context_type=Context,
        span_key=layout.span_key,
        suppress_key=SUPPRESS_KEY,
        parent_types=layout.span_types,
        parent_field=layout.span_field,
        start_field=layout.start_field,
        run_span_type=RunSpan,
        current_run=current_run,
        current_stage=current_stage,
        getrandbits=ids.generator.getrandbits,
        this_thread=this_thread,
    )
