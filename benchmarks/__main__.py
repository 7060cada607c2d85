"""Prints one table of ratios. Name groups to run only those: `make bench ARGS=spans`."""

import importlib
import os
import platform
import statistics
import sys

from benchmarks.measuring import Result
from benchmarks.receiver import running_receiver
from otel_infer._core import core
from otel_infer._util.units import duration

GROUPS = (
    "spans",
    "hot_path",
    "events",
    "pytorch",
    "generation",
    "onnx",
    "report",
    "stress",
    "endurance",
    "verdicts",
)


def _amount(values: list[float], unit: str) -> str:
    middle = statistics.median(values)
    return duration(middle) if unit == "ns" else f"{middle:,.0f} {unit}"


def _row(result: Result) -> str:
    ratio, target = f"{result.ratio:.3f}×", f"{result.at_most}×" if result.at_most else ""
    if result.times_cheaper:
        ratio, target = f"{1 / result.ratio:.0f}× cheaper", f"{result.times_cheaper}×"
    verdict = {True: " met", False: " **missed**", None: ""}[result.met]
    rival = f"{result.rival_name}, {_amount(result.rival, result.unit)}"
    cells = (result.measure, _amount(result.ours, result.unit), rival, ratio, target + verdict)
    return f"| {' | '.join(cells)} |"


def main(groups: list[str]) -> int:
    if unknown := set(groups) - set(GROUPS):
        sys.exit(f"no such group: {', '.join(unknown)}; there are {', '.join(GROUPS)}")
    for variable in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[variable]
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", no_proxy="127.0.0.1")
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1")
    print(f"Python {platform.python_version()}, {core.NAME}, {os.cpu_count()} cores\n")
    print("| Measure | Cost | Against | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    missed = 0
    with running_receiver() as receiver:
        for group in groups or GROUPS:
            for result in importlib.import_module(f"benchmarks.{group}").results(receiver):
                print(_row(result), flush=True)
                missed += result.met is False
    return 1 if missed else 0


sys.exit(main(sys.argv[1:]))
