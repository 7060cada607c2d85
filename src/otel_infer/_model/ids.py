"""Random trace and span ids, and the span ids of jobs, which are derived from their run's."""

import random
from typing import Final

from otel_infer._util import forks

# Our own generator: `random.seed(0)` must not repeat ids, nor tracing advance the user's numbers.
generator: Final = random.Random()
# Replaced in each forked child, so that a run can tell whether it began in this process.
process_token = object()

RANDOM_TRACE_ID: Final = 2  # W3C's flag


def _after_fork() -> None:
    global process_token
    process_token = object()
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
    """Return the span id of a run's entry. Index -1 (`NO_PARENT`) gives the run's own id."""
    return (run_span_id + (index + 1) * _STEP) & _MASK or 1


def job_span_ids(run_span_id: int, first: int, last: int) -> list[int]:
    """Return the `job_span_id` of each index in `range(first, last)`."""
    unmasked = range(run_span_id + (first + 1) * _STEP, run_span_id + (last + 1) * _STEP, _STEP)
    return [number & _MASK or 1 for number in unmasked]


def job_index(run_span_id: int, span_id: int) -> int:
    """Invert `job_span_id`. A span of another run gives some huge number."""
    return ((span_id - run_span_id) * _STEP_INVERSE & _MASK) - 1
