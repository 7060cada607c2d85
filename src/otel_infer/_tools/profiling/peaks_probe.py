"""Times NumPy's BLAS, as a program: its threads can be set only before it is loaded.

It prints a JSON list: its FLOP/s by precision, its bytes a second by the size of what it reads, and
whether it was short of cores.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final

# Of the matrices. A product then takes a millisecond or two, so some escape any interruption.
WIDTH: Final = 512
_SMALLEST, _LARGEST = 18, 28  # powers of two, in bytes: from an inner cache to well past the last
_DISTURBED: Final = 0.15  # of a thread's time, spent waiting for a core


def rows_for(threads: int) -> int:
    return WIDTH * min(threads, 32)


def fastest_seconds(call: Callable[[], object], seconds: float) -> float:
    """Repeat a call for about this long, and return its least time, which others disturb least.

    It is always made twice, since the first call may compile a kernel or start threads.
    """
    least, deadline = math.inf, time.perf_counter() + seconds
    for made in range(1, 100_000):
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        least = min(least, end - start)
        if end > deadline and made > 1:
            break
    return least


def product_rate(multiply: Callable[[], object], threads: int) -> float:
    """Return the FLOP/s of a product of `rows_for(threads)` rows and a square of `WIDTH`."""
    return 2 * rows_for(threads) * WIDTH**2 / fastest_seconds(multiply, 0.15)


def _seconds_without_a_core() -> float:
    """Return how long this process's threads have waited for cores, or 0 where that is not told."""
    with suppress(OSError):
        files = Path("/proc/self/task").glob("*/schedstat")
        return sum(int(file.read_text().split()[1]) for file in files) / 1e9
    return 0


def main(threads: int, *precisions: str) -> None:
    import numpy as np

    arithmetic, bandwidths = {}, {}
    start, waited = time.perf_counter(), _seconds_without_a_core()
    for precision in precisions:
        left, right = (np.ones((rows, WIDTH), precision) for rows in (rows_for(threads), WIDTH))
        multiply = partial(np.matmul, left, right, out=np.empty_like(left))
        arithmetic[precision] = product_rate(multiply, threads)
    vector = np.ones(1024, np.float32)
    data = np.ones((2**_LARGEST // vector.nbytes, len(vector)), np.float32)
    for power in range(_SMALLEST, _LARGEST + 1):
        read = partial(np.dot, data[: 2**power // vector.nbytes], vector)
        bandwidths[2**power] = 2**power / fastest_seconds(read, 0.025)
    waiting = (_seconds_without_a_core() - waited) / (time.perf_counter() - start) / threads
    sys.stdout.write(json.dumps([arithmetic, bandwidths, waiting > _DISTURBED]))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
