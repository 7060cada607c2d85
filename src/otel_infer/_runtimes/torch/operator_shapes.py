"""Learns the shapes of the operators whose arithmetic is counted, by watching a warm-up.

The operator hook sees no tensors, and asking PyTorch for them would slow every operator. So this is
only for `profile`, whose runs all have the same inputs.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from opentelemetry import context as context_api

from otel_infer._model.jobs import Job
from otel_infer._runtimes.torch import compat, devices, slot
from otel_infer._runtimes.torch.flops import COUNTED_OPERATORS, operator_flops
from otel_infer._runtimes.torch.shapes import sized_job, tensors_in
from otel_infer._util.otel_compat import SUPPRESS_KEY


def learning_operators(module: Any, call: Callable[[], object]) -> Callable[[], object]:
    """Wrap a call of a module, whose runs' operators then get the shapes of the first call.

    That one must be untraced, since watching slows it. Otherwise nothing is learnt.
    """
    interceptor = slot.interceptors.get(id(module))
    table = interceptor and interceptor.model and interceptor.model.job_table
    if not table:
        return call
    table.learn(())
    is_first = True

    def watch_first() -> object:
        nonlocal is_first
        is_watched, is_first = is_first and context_api.get_value(SUPPRESS_KEY), False
        if is_watched:
            with suppress(Exception):  # A model may refuse to be watched, and run well otherwise.
                jobs, output = _watch(call)
                table.learn(jobs)
                return output
        return call()

    return watch_first


def _watch(call: Callable[[], object]) -> tuple[list[Job], object]:
    """Make a call, and return the jobs of its counted operators, and its output."""
    jobs = []

    def note(name: str, args: Any, output: Any) -> None:
        if name not in COUNTED_OPERATORS:
            return
        job = devices.make_job(name, name, devices.CPU, waited=False)
        inputs, outputs = tensors_in(args), tensors_in(output)
        if inputs is not None and outputs is not None:
            taken, given = ([shape for _, shape in side] for side in (inputs, outputs))
            job = sized_job(job, inputs, outputs, 0, operator_flops(name, taken, given, args))
        jobs.append(job)

    with compat.watching_operators(note):
        return jobs, call()
