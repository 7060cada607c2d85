"""A run's counters, on a core that another process wants too."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from otel_infer._core.fallback import OUTERMOST_RUN, Vitals
from support.needs import need


def test_a_wait_for_a_core_while_the_counters_are_read_is_not_the_runs(native):
    need(Path("/proc/thread-self/schedstat").exists(), "Linux's schedstat")
    cores, runs = os.sched_getaffinity(0), []
    os.sched_setaffinity(0, {min(cores)})
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline:
            runs.append(counters := native.RunCounters(OUTERMOST_RUN))
            sum(range(20_000))
            counters.stop()
        switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw - switches
    finally:
        rival.kill()
        rival.wait()
        os.sched_setaffinity(0, cores)
    vitals = [(run.end_ns - run.start_ns, Vitals(*run.counts())) for run in runs]
    assert all(own.cpu + own.queue_wait <= took for took, own in vitals)
    # A tick can still fall between a reading and the run.
    assert sum(own.involuntary for took, own in vitals if own.cpu == took) <= switches / 4
