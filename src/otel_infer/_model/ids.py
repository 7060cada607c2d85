"""Trace and span ids, and the randomness behind them."""

import random
from typing import Final

from otel_infer._util import forks

# Our own generator: `random.seed(0)` must not repeat ids, nor tracing advance the user's numbers.
generator: Final = random.Random()
# A new object in each forked child.
process_mark = object()

RANDOM_TRACE_ID: Final = 2  # W3C's flag


def _after_fork() -> None:
    global process_mark
    process_mark = object()
    generator.seed()


forks.register(after_in_child=_after_fork)

# Odd, so the ids of one run never repeat. native/encode.c holds the same number.
_STEP: Final = 0x9E3779B97F4A7C15
_STEP_INVERSE: Final = pow(_STEP, -1, 2**64)
_MASK: Final = 2**64 - 1


def new_trace_id() -> int:
    return generator.getrandbits(128) or 1


def new_span_id() -> int:
    return generator.getrandbits(64) or 1


def job_span_id(run_span_id: int, index: int) -> int:
    """The span id of a run's entry. Index -1, the parent of outermost jobs, is the run itself."""
    return (run_span_id + (index + 1) * _STEP) & _MASK or 1


def job_span_ids(run_span_id: int, first: int, last: int) -> list[int]:
    """`job_span_id` of each index in a range."""
    unmasked = range(run_span_id + (first + 1) * _STEP, run_span_id + (last + 1) * _STEP, _STEP)
    return [number & _MASK or 1 for number in unmasked]


def job_index(run_span_id: int, span_id: int) -> int:
    """The inverse of `job_span_id`. For a span of another run it is some huge number."""
    return ((span_id - run_span_id) * _STEP_INVERSE & _MASK) - 1
