"""A job that native code writes through `otel_infer.h`, against its two clock reads."""

import ctypes
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import otel_infer as oi
from benchmarks.measuring import Result, interleave
from benchmarks.receiver import Receiver
from otel_infer import adapters
from otel_infer._core import native

_JOBS = 200_000  # in one run, which all the threads write to
_CLOCKS = "two clock reads from C"


def results(receiver: Receiver) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/header.so"
        flags = ["-O2", "-shared", "-fPIC", "-pthread", f"-I{oi.get_include()}"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        time_jobs = ctypes.CDLL(library).time_jobs
    time_jobs.argtypes = [ctypes.c_uint64] * 2 + [ctypes.c_int] * 3
    time_jobs.restype = ctypes.c_double
    measure = partial(time_jobs, adapters.c_table())

    def recorded(threads: int) -> float:
        buffer = native.Buffer()
        cost = measure(buffer.handle(), threads, _JOBS, False)
        if len(buffer.read(0, 2**62)[4]) != _JOBS:
            raise SystemExit("jobs were dropped: the measurement is void")
        return cost

    for threads, case in ((1, ""), (8, ", 8 threads writing to one run")):
        rivals = {
            "ours": partial(recorded, threads),
            "clocks": partial(measure, 0, threads, _JOBS, True),
        }
        costs = interleave(rivals, 31)
        yield Result(
            f"A job through the header{case}", costs["ours"], _CLOCKS, costs["clocks"], 1.5
        )
    rivals = {"ours": False, "clocks": True}
    costs = interleave({k: partial(measure, 0, 1, _JOBS, v) for k, v in rivals.items()}, 31)
    yield Result(
        "A job through the header, nobody tracing", costs["ours"], _CLOCKS, costs["clocks"]
    )
