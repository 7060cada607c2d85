"""Latency against the size of one dimension."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Final, NamedTuple

from otel_infer._model.records import Record
from otel_infer._util.errors import ConfigurationError
from otel_infer._util.text import printable
from otel_infer._util.units import duration

_LONGEST_BAR: Final = 30


class Sweep(NamedTuple):
    dimension: str
    sizes: tuple[int, ...]

    def name_at(self, model: str, size: int) -> str:
        """Each size is a model of its own in the results, so that none is slow beside another."""
        return f"{model} ({self.dimension}={size})"

    def cases(self, model: str, dims: Mapping[str, int]) -> dict[str, Mapping[str, int]]:
        if self.dimension in dims:
            raise ConfigurationError(f"--sweep {self.dimension}: --dim fixes it too")
        return {self.name_at(model, size): {**dims, self.dimension: size} for size in self.sizes}


class Durations:
    def __init__(self) -> None:
        self._by_model = defaultdict[str, list[int]](list)

    def add(self, record: Record) -> None:
        if not record.is_load:
            self._by_model[record.model].append(record.end_ns - record.start_ns)

    def table(self, model: str, sweep: Sweep) -> str:
        times = {size: self._by_model[sweep.name_at(model, size)] for size in sweep.sizes}
        medians = {size: statistics.median(own) for size, own in times.items() if own}
        dimension = printable(sweep.dimension)
        width = max(len(dimension), *(len(str(size)) for size in times))
        lines = ["", f"{dimension:>{width}}  {'median':>9}  {'fastest':>9}  {'slowest':>9}"]
        for size, median in medians.items():
            cells = (f"{duration(ns):>9}" for ns in (median, min(times[size]), max(times[size])))
            bar = "#" * max(1, round(_LONGEST_BAR * median / max(1, *medians.values())))
            lines.append("  ".join([f"{size:>{width}}", *cells, bar]))
        return "\n".join([*lines, "", ""])
