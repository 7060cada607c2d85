"""Decides once, for a model on a route, what the C core needs to start and end its runs alone."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from opentelemetry.context import Context

from otel_infer._core import native
from otel_infer._delivery.route import Route
from otel_infer._model import ids
from otel_infer._model.records import RunSpec
from otel_infer._run.context import current_run, current_stage
from otel_infer._run.events import FORWARD
from otel_infer._run.spans import RunSpan
from otel_infer._util.otel_compat import SUPPRESS_KEY, Guard, context_layout
from otel_infer._util.threads import Thread, current_thread

_context_layout = functools.cache(context_layout)


class Plan(NamedTuple):
    """_core/native/run.c lists the same fields."""

    guards: tuple[Guard, ...]  # While these hold, the rest is right.
    route: Route
    baseline: object
    sampler: object
    budget: object
    unsampled_budget: object
    worker: object
    ring: object
    sampling: tuple[int | None, ...]
    exports_runs: bool
    exports_jobs: bool
    stores_jobs: bool  # whatever the sampler says
    needs_every_run: bool
    looks_back: bool
    always_records: bool
    process: object
    context: ContextVar[Context]
    context_type: type
    span_key: str
    suppress_key: str
    parent_types: tuple[type, ...]
    parent_field: str
    run_span_type: type
    current_run: ContextVar[Any]
    current_stage: ContextVar[Any]
    getrandbits: Callable[[int], int]
    current_thread: Callable[[], Thread]


def make_plan(spec: RunSpec, route: Route) -> Plan | None:
    """Return None if something needs Python as each run begins or ends."""
    judge, worker, bounds = route.judge, route.worker, route.sampler and route.sampler.bounds
    is_special = spec.is_load or spec.memory or spec.detail_slows
    is_observed = route.observers or route.backends or FORWARD._listeners
    if native is None or is_special or is_observed or not (judge and worker and bounds):
        return None
    if (layout := _context_layout()) is None:
        return None
    baseline = judge.baseline(spec.model)
    guards = (
        (route, "is_current", True),
        (judge.models, spec.model, baseline),
        (baseline, "is_cold", False),
        (FORWARD, "_listeners", ()),
        *route.guards,
    )
    return Plan(
        guards,
        route,
        baseline,
        judge.sampler,
        route.policy.budget(spec.model).picked.fields,
        route.policy.budget(spec.model, sampled=False).picked.fields,
        worker,
        worker.ring,
        bounds,
        bool(route.run_channels),
        bool(route.job_channels),
        bool(route.local),
        route.needs_every_run,
        route.policy.looks_back,
        spec.jobs_are_cheap,
        ids.process_mark,
        layout.variable,
        Context,
        layout.span_key,
        SUPPRESS_KEY,
        layout.span_types,
        layout.span_field,
        RunSpan,
        current_run,
        current_stage,
        ids.generator.getrandbits,
        current_thread,
    )
