"""`otel-infer report` on a large ONNX Runtime profile, against `json.load` of it."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import Result, Round, interleave
from benchmarks.onnx import feeds_of, load_session
from benchmarks.receiver import Receiver

# With the garbage collector off, as `report` has it.
_LOAD = "import gc, json, os, sys; gc.disable(); events = json.load(open(sys.argv[1])); os._exit(0)"
# A small process between, since a child's peak starts from the size of its parent.
_PEAK_OF = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], capture_output=True, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _write_profile(path: Path, real: list[bytes], count: int) -> None:
    """Real runs of MiniLM, over and over, each time later."""
    parts = [re.split(rb'(?<="ts" :)(\d+)', line.rstrip(b",")) for line in real]
    period = max(int(start) for _, start, _ in parts) + 10**6
    with path.open("wb") as file:
        for number in range(count):
            before, start, after = parts[number % len(parts)]
            later = int(start) + number // len(parts) * period
            file.write(b"%b\n%b%d%b" % (b"," if number else b"[", before, later, after))
        file.write(b"\n]\n")


def _process(peaks: list[float], *arguments: object) -> Round:
    """Wall time, start-up included. Its peak memory goes to `peaks`, in MiB."""

    def measure() -> float:
        command = [sys.executable, "-c", _PEAK_OF, sys.executable, *map(str, arguments)]
        started = time.perf_counter_ns()
        peaks.append(int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) / 1024)
        return time.perf_counter_ns() - started

    return measure


def results(receiver: Receiver) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        session = load_session(profile_prefix=f"{folder}/real")
        for _ in range(20):
            session.run(None, feeds_of(16))
        lines = Path(session.end_profiling()).read_bytes().splitlines()[3:-1]
        large, small = Path(folder, "large.json"), Path(folder, "small.json")
        _write_profile(large, lines, 10**6)
        _write_profile(small, lines, 10**5)
        size = large.stat().st_size / 1e6
        ours: list[float] = []
        theirs: list[float] = []
        rivals = {
            "large": _process(ours, "-m", "otel_infer", "report", large),
            "small": _process([], "-m", "otel_infer", "report", small),
            "json": _process(theirs, "-c", _LOAD, large),
        }
        times = interleave(rivals, 2)
    measure = f"`report` on a million events ({size:.0f} MB)"
    yield Result(f"{measure}, time", times["large"], "`json.load`", times["json"], at_most=1.0)
    yield Result(f"{measure}, peak memory", ours, "`json.load`", theirs, at_most=0.25, unit="MiB")
    yield Result(
        f"{measure}, growth", times["large"], "a tenth of them", times["small"], at_most=10
    )
