"""A run's counters, on a core that another process wants too."""

import os
import subprocess
import sys
import time
from pathlib import Path

from otel_infer._core.fallback import OUTERMOST_RUN
from support.needs import need


def test_a_wait_for_a_core_while_the_counters_are_read_is_not_the_runs(native):
    need(Path("/proc/thread-self/schedstat").exists(), "Linux's schedstat")
    cores, runs = os.sched_getaffinity(0), []
    os.sched_setaffinity(0, {min(cores)})
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline:
            runs.append(counters := native.RunCounters(OUTERMOST_RUN))
            sum(range(2000))
            counters.stop()
    finally:
        rival.kill()
        rival.wait()
        os.sched_setaffinity(0, cores)
    assert min(run.end_ns - run.start_ns - sum(run.figures()[:2]) for run in runs) >= 0
