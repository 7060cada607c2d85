"""Runs a step of a serving engine, so that the modules that it calls are the step's jobs."""

from collections.abc import Callable
from typing import Any

import torch

from otel_infer._adapters import Host, Step, TracedModel
from otel_infer._runtimes.torch import calls, compat, devices, inspection, slot
from otel_infer._runtimes.torch.calls import Call, InstrumentedModel, OutermostCall
from otel_infer._runtimes.torch.operators.hook import OperatorSource
from otel_infer._util.log import warn


def traced_model(host: Host, name: str, module: Any, version: str | None) -> TracedModel:
    """Describe a module for the `TracedEngine` whose steps call it."""
    model = _instrumented(module)
    return TracedModel(
        host,
        name,
        calls.RUNTIME,
        detail_slows=model is not None and model.synchronize,
        jobs_are_cheap=False,
        compile_ns=compat.compile_ns,
        version=version or inspection.version_of(module),
        runtime_version=str(torch.__version__),
        threads=torch.get_num_threads(),
    )


def _instrumented(module: Any) -> InstrumentedModel | None:
    interceptor = slot.interceptors.get(id(module))
    if interceptor is not None and interceptor.model is not None:
        return interceptor.model
    return None if (instrument := calls.auto_instrument) is None else instrument(module)


def call_untraced(call: Call) -> Any:
    """Make a call within which no module is a run or a job."""
    return calls._call_untraced(call, (), {})


def call_as_step(module: Any, make_step: Callable[..., Step], call: Call, wait: bool) -> Any:
    """Make a call, which runs the module, within the step that `make_step(jobs=...)` returns.

    `wait` says that the call returns before its device has done the work.
    """
    outer, operators = OutermostCall(None), None
    try:
        if (model := _instrumented(module)) is not None:
            outer.model, outer.root = model, slot.interceptors[id(module)]
            outer.device = devices.first_device((model.first_weight(module),), devices.CPU)
            if model.job_table is not None:
                operators = OperatorSource(model.job_table, outer.device)
    except Exception:
        warn("the steps of a %s have no jobs", type(module).__name__, traceback=True)
        outer.model = None
    try:
        with make_step(jobs=operators) as step:
            if step.run is None or outer.model is None:
                return call_untraced(call)
            outer.run, outer.sink = step.run, operators or step.run
            output = _call_with_jobs(outer, outer.model, call)
            if wait and devices.is_asynchronous(outer.device):
                devices.wait_for(outer.device)
            return output
    finally:
        if operators is not None:
            operators.clear_errors()


def _call_with_jobs(outer: OutermostCall, model: InstrumentedModel, call: Call) -> Any:
    run, sink, callback = outer.run, outer.sink, compat.current_callback()
    outer.skips_jobs, outer.synchronizes = not run.takes_jobs, model.synchronize and run.detailed
    try:
        if run.takes_jobs:
            calls._prepare_jobs(outer, model)
        return calls._call_within(outer, callback, call, (), {})
    finally:
        outer.notes = None
        if isinstance(sink, OperatorSource):
            sink.close()
        compat.swap_callback(callback)
