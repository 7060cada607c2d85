"""Runs one group of benchmarks, and prints its rows."""

import importlib
import statistics

from benchmarks.measuring import Result
from benchmarks.receiver import Receiver
from otel_infer._util.text import duration


def _amount(values: list[float], unit: str) -> str:
    middle = statistics.median(values)
    return duration(middle) if unit == "ns" else f"{middle:,.0f} {unit}"


def _spread(result: Result) -> str:
    """The range of the middle half of the rounds' ratios."""
    if len(ratios := result.ratios) < 3:
        return ""
    low, _, high = statistics.quantiles(ratios, method="inclusive")
    return (
        f"{1 / high:.0f} to {1 / low:.0f}" if result.times_cheaper else f"{low:.3f} to {high:.3f}"
    )


def _row(result: Result) -> str:
    ratio, target = (
        f"{result.ratio:.3f}×",
        f"{round(result.at_most, 4):g}×" if result.at_most else "",
    )
    if result.times_cheaper:
        ratio, target = f"{1 / result.ratio:.0f}× cheaper", f"{result.times_cheaper}×"
    verdict = {True: " met", False: " **missed**", None: ""}[result.met]
    rival = f"{result.rival_name}, {_amount(result.rival, result.unit)}"
    ours = _amount(result.ours, result.unit)
    cells = (result.measure, ours, rival, ratio, _spread(result), target + verdict)
    return f"| {' | '.join(cells)} |"


def print_rows(group: str, receiver: Receiver) -> int:
    """Returns how many of its targets were missed."""
    missed = 0
    for result in importlib.import_module(f"benchmarks.{group}").results(receiver):
        print(_row(result), flush=True)
        missed += result.met is False
    return missed
