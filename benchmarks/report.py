"""`otel-infer report` on a large ONNX Runtime profile, against `json.load` of it.

Also how the commands grow with a file's runs and models, and how soon a huge event is refused.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.measuring import Result, Round, interleave
from benchmarks.onnx import feeds_of, load_session
from benchmarks.receiver import Receiver

# With the garbage collector off, as `report` has it.
_LOAD = "import gc, json, os, sys; gc.disable(); events = json.load(open(sys.argv[1])); os._exit(0)"
_REFUSE = """
import subprocess, sys
report = subprocess.run([sys.executable, "-m", "otel_infer", "report", sys.argv[1]])
sys.exit(report.returncode != 2)
"""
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


def _chrome_trace(runs: int, models: int) -> object:
    """Calls of four jobs each, within one slice, so that only `--run` finds them."""
    events = [{"ph": "X", "name": "serve", "ts": 0, "dur": 100 * runs + 1}] * (models == 1)
    for run in range(runs):
        start = 100 * run + 1
        events.append({"ph": "X", "name": f"model{run % models}x", "ts": start, "dur": 90})
        events += [{"ph": "X", "name": f"job{n}", "ts": start + 20 * n, "dur": 9} for n in range(4)]
    return events


def _otlp_trace(runs: int) -> object:
    """One trace of another program's, with a span in each of its calls."""

    def span(name: str, number: int, parent: int, start: int, end: int) -> dict[str, object]:
        ids = {"traceId": "1" * 32, "spanId": f"{number:016x}", "parentSpanId": f"{parent:016x}"}
        return {"name": name, **ids, "startTimeUnixNano": start, "endTimeUnixNano": end}

    spans = [span("serve", 1, 0, 1, 10**5 * (runs + 1))]
    for run in range(1, runs + 1):
        start = 10**5 * run
        spans.append(span("predict", 2 * run, 1, start, start + 9000))
        spans.append(span("job", 2 * run + 1, 2 * run, start, start + 5000))
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def _growth(
    folder: str, measure: str, make: Callable[[int], object], size: int, *arguments: object
) -> Result:
    """A command on a file of this size, against one of a tenth of it."""
    rivals = {}
    for name, count in {"large": size, "small": size // 10}.items():
        path = Path(folder, f"{name}.json")
        path.write_text(json.dumps(make(count)))
        rivals[name] = _process([], "-m", "otel_infer", *arguments, path)
    times = interleave(rivals, 1)
    return Result(measure, times["large"], "a tenth of them", times["small"], at_most=10)


def _growths(receiver: Receiver) -> Iterator[Result]:
    one_model, many_models = lambda n: _chrome_trace(n, 1), lambda n: _chrome_trace(n, n)
    with tempfile.TemporaryDirectory() as folder:
        for kind, make, run in (("Chrome", one_model, "model0x"), ("OTLP", _otlp_trace, "predict")):
            measure = f"`report --run` on 30,000 runs in {kind} JSON"
            yield _growth(folder, measure, make, 30_000, "report", "--run", run)
        for command, *options in (
            ("report",),
            ("convert", "--to", "chrome", "-o", f"{folder}/out.json"),
            ("send", "--otlp-endpoint", receiver.endpoint),
        ):
            measure = f"`{command}` on 3,000 models"
            yield _growth(folder, measure, many_models, 3000, command, *options)
    receiver.take_count()  # so that the next group counts only its own spans


def _refusal() -> Result:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "huge.json")
        path.write_bytes(b'[{"ph": "X", "name": "%b"}]' % (b"a" * 300 * 2**20))
        rivals = {
            "ours": _process([], "-c", _REFUSE, path),
            "json": _process([], "-c", _LOAD, path),
        }
        times = interleave(rivals, 1)
    return Result("Refusing an event of 300 MiB", times["ours"], "`json.load`", times["json"], 2.0)


def results(receiver: Receiver) -> Iterator[Result]:
    yield from _million_events()
    yield from _growths(receiver)
    yield _refusal()


def _million_events() -> Iterator[Result]:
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
