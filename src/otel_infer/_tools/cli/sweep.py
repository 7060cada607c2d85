"""`profile --sweep`, which measures a model at several sizes or numbers of threads."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from otel_infer._tools.reports.blocks import Cell, Section, Table, count_cell, time_cell
from otel_infer._util.errors import ConfigurationError
from otel_infer._util.text import printable

THREADS: Final = "threads"
_MAX_BAR_WIDTH: Final = 30


class Sweep(NamedTuple):
    """The value of `--sweep`: a named dimension or `THREADS`, and the sizes at which to measure."""

    dimension: str
    sizes: tuple[int, ...]

    def name_at(self, model: str, size: int) -> str:
        """Name each size as a model of its own, so that none is called slow beside another."""
        return f"{model} ({self.dimension}={size})"

    def threads(self, model: str, given: int | None) -> dict[str, int | None]:
        """Return the threads with which to load the model, by the name of each load."""
        if self.dimension != THREADS:
            return {model: given}
        if given is not None:
            raise ConfigurationError("--sweep threads: --threads fixes it too")
        return {self.name_at(model, size): size for size in self.sizes}

    def dims(self, model: str, given: Mapping[str, int]) -> dict[str, Mapping[str, int]]:
        """Return the dimensions at which to measure one load, by the name of each measurement."""
        if self.dimension == THREADS:
            return {model: given}
        if self.dimension in given:
            raise ConfigurationError(f"--sweep {self.dimension}: --dim fixes it too")
        return {self.name_at(model, size): {**given, self.dimension: size} for size in self.sizes}

    def times(self, model: str, durations: Mapping[str, list[int]]) -> dict[int, list[int]]:
        """Return the runs' durations by size, given them by their model's name."""
        return {n: times for n in self.sizes if (times := durations.get(self.name_at(model, n)))}

    def section(self, model: str, times: Mapping[int, Sequence[int]]) -> Section:
        """Lay latency out against size."""
        longest = max([1, *(statistics.median(runs) for runs in times.values())])
        rows: list[list[Cell]] = []
        for size, runs in times.items():
            median = statistics.median(runs)
            bar = "#" * max(1, round(_MAX_BAR_WIDTH * median / longest))
            rows.append([count_cell(size), *map(time_cell, (median, min(runs), max(runs))), bar])
        columns = [self.dimension, "median", "fastest", "slowest", ""]
        return Section(model, "", [Table(printable(f"Latency by {self.dimension}"), columns, rows)])
