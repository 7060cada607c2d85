"""The work of `profile` and `demo`: load a model, time its runs, and write the results."""

import importlib
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple

import click

from otel_infer._delivery.detail import EVERY_RUN
from otel_infer._exporters.exec_time import ExecTimeTable
from otel_infer._model.records import Record
from otel_infer._setup.settings import Settings, read_settings
from otel_infer._tools.analysis.breakdown import make_report
from otel_infer._tools.analysis.samples import Samples
from otel_infer._tools.cli import common
from otel_infer._tools.profiling.loading import (
    RUNTIMES,
    LoadedModel,
    LoadOptions,
    ProfileTask,
    model_errors,
    runtime_for,
)
from otel_infer._tools.reports.formats import render
from otel_infer._tools.telemetry import CommandTelemetry
from otel_infer._util.environment import Sources
from otel_infer._util.errors import ConfigurationError, ModelError, OtelInferError
from otel_infer._util.files import check_replaceable
from otel_infer._util.text import duration, one_line, printable

_MAX_BAR_WIDTH: Final = 30


@contextmanager
def importing_runtime(runtime: str) -> Iterator[None]:
    """Turn an ImportError in the block into an error that names the extra to install."""
    common.disable_vendor_telemetry()
    try:
        yield
    except ImportError as error:
        title, extra = RUNTIMES[runtime].title, RUNTIMES[runtime].extra
        raise OtelInferError(
            f"{one_line(error)}: this command needs otel-infer's extra [{extra}], or {title}"
        ) from None


class Sweep(NamedTuple):
    """The value of `--sweep`: a named dimension, and the sizes at which to measure."""

    dimension: str
    sizes: tuple[int, ...]

    def name_at(self, model: str, size: int) -> str:
        """Name each size as a model of its own, so that none is called slow beside another."""
        return f"{model} ({self.dimension}={size})"

    def cases(self, model: str, dims: Mapping[str, int]) -> dict[str, Mapping[str, int]]:
        """Return the dimensions at each size, by that size's name."""
        if self.dimension in dims:
            raise ConfigurationError(f"--sweep {self.dimension}: --dim fixes it too")
        return {self.name_at(model, size): {**dims, self.dimension: size} for size in self.sizes}

    def table(self, model: str, durations: Mapping[str, list[int]]) -> str:
        """Render latency against size, from the runs' durations by their model's name."""
        dimension = printable(self.dimension)
        width = max(len(dimension), *(len(str(size)) for size in self.sizes))
        rows = {
            size: (statistics.median(times), min(times), max(times))
            for size in self.sizes
            if (times := durations.get(self.name_at(model, size)))
        }
        longest = max([1, *(median for median, _, _ in rows.values())])
        lines = ["", f"{dimension:>{width}}  {'median':>9}  {'fastest':>9}  {'slowest':>9}"]
        for size, row in rows.items():
            bar = "#" * max(1, round(_MAX_BAR_WIDTH * row[0] / longest))
            lines.append("  ".join([f"{size:>{width}}", *(f"{duration(t):>9}" for t in row), bar]))
        return "\n".join([*lines, "", ""])


@dataclass(frozen=True, slots=True)
class Measurement:
    """One call of `profile` or `demo`. The fields are the command's options."""

    name: str
    runs: int
    warmup: int
    threads: int | None
    out: Path
    otlp_endpoint: str | None
    otlp_protocol: str | None
    dims: Mapping[str, int] = field(default_factory=dict)
    files: Mapping[str, Path] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    providers: Sequence[str] = ()
    libraries: Sequence[Path] = ()
    trusted: bool = False
    signature: str | None = None
    runtime: str | None = None
    sweep: Sweep | None = None

    def checked_settings(self) -> Settings:
        """Return the settings, or raise if the results cannot be written. Earlier ones are kept."""
        trace, exec_time = self.out / "trace.json", self.out / "exec_time.json"
        arguments = {
            "service_name": None if os.environ.get("OTEL_SERVICE_NAME") else "otel-infer",
            "otlp_endpoint": self.otlp_endpoint,
            "otlp_protocol": self.otlp_protocol,
            "chrome_trace": trace,
            "exec_time": exec_time,
            "summary": self.out / "summary.md",
            "detail": EVERY_RUN,
        }
        settings = read_settings(arguments, False, Sources())
        if settings.disabled:
            raise ConfigurationError("OTEL_SDK_DISABLED is true, so nothing would be measured")
        try:
            check_replaceable(trace)
        except OSError as error:
            raise ConfigurationError(
                f"--out: cannot write in {self.out}: {one_line(error)}"
            ) from None
        ExecTimeTable(exec_time)  # It raises if the file is no table.
        return settings

    def run(self, path: Path) -> None:
        """Load the model, measure it at each size, and report."""
        settings, runtime = self.checked_settings(), self.runtime or runtime_for(path)
        options = self._load_options(path, runtime, settings)
        with importing_runtime(runtime):
            loader = importlib.import_module(f"otel_infer._tools.profiling.{runtime}")
            attributes = loader.check(options) or {}
        samples, durations = Samples(), defaultdict[str, list[int]](list)

        def add_duration(record: Record) -> None:
            if not record.is_load:
                durations[record.model].append(record.end_ns - record.start_ns)

        telemetry = CommandTelemetry(settings, report=samples.add, sweep=add_duration)
        try:
            # A wrong --dim shows only once the model is loaded, and must not cost earlier results.
            # So the load's span waits until the files are open.
            with telemetry.exports_paused():
                try:
                    with telemetry.load(self.name, runtime=runtime, attributes=attributes):
                        model: LoadedModel = loader.load(options)
                except ModelError:
                    telemetry.open_files()
                    raise
                try:
                    cases = self._make_inputs(model)
                except BaseException:
                    telemetry.discard_pending()
                    raise
                telemetry.open_files()
            for note in model.notes:
                click.echo(printable(note))
            for name, inputs in cases.items():
                with self._announce(name, inputs) as advance:
                    on_run = partial(advance, 1)
                    task = ProfileTask(telemetry, name, attributes, self.warmup, self.runs, on_run)
                    with model_errors(f"{path} failed to run"):
                        model.measure(inputs.feeds, task)
        finally:
            delivered = telemetry.shutdown()
        table = self.sweep and self.sweep.table(self.name, durations)
        self.report(samples, telemetry, settings, delivered, table)

    def _load_options(self, path: Path, runtime: str, settings: Settings) -> LoadOptions:
        if self.libraries and not RUNTIMES[runtime].takes_libraries:
            raise ConfigurationError(f"--custom-ops: {RUNTIMES[runtime].title} cannot load one")
        if self.signature is not None and runtime != "litert":
            raise ConfigurationError(f"--signature is for LiteRT, not {RUNTIMES[runtime].title}")
        return LoadOptions(
            path,
            self.threads,
            self.providers,
            settings.native_hooks,
            self.libraries,
            self.trusted,
            self.signature,
        )

    def _make_inputs(self, model: LoadedModel) -> dict[str, Any]:
        """Return the `Inputs` at each size, by the name under which that size is measured."""
        from otel_infer._tools.profiling.inputs import make_inputs  # NumPy comes with a runtime.

        specs = list(model.inputs)
        sizes = self.sweep.cases(self.name, self.dims) if self.sweep else {self.name: self.dims}
        cases = {
            name: make_inputs(specs, dims, self.shapes, self.files) for name, dims in sizes.items()
        }
        if len({inputs.description for inputs in cases.values()}) < len(cases):
            raise ConfigurationError("--sweep: some of these sizes give the same inputs")
        return cases

    def _announce(self, name: str, inputs: Any) -> AbstractContextManager[Callable[[int], None]]:
        """Say what is about to be measured, and return its progress bar."""
        click.echo(printable(f"Inputs of {name}: {inputs.description}"))
        text = f"Measuring {name}: {self.warmup} warm-up and {self.runs} measured runs"
        if inputs.assumptions:
            text += f", with {' and '.join(inputs.assumptions)}"
        return common.progress(printable(text), self.runs)

    def report(
        self,
        samples: Samples,
        telemetry: CommandTelemetry,
        settings: Settings,
        delivered: bool,
        table: str | None = None,
    ) -> None:
        """Write the HTML report, and print the report or else `table`. Raise if not `delivered`."""
        report, page = make_report(samples), self.out / "report.html"
        click.echo(table or render(report, width=common.terminal_width()), nl=False)
        common.write_text(render(report, "html"), page)
        stats = telemetry.stats()
        written = [path.name for path in (*telemetry.written, page)]
        click.echo(f"Wrote {', '.join(written)} in {self.out}")
        if settings.otlp and stats["otlp"].exported:
            click.echo(f"Sent {stats['otlp'].exported} spans to {settings.otlp.address}")
        click.echo(f"To see the report, open {page} in a browser")
        click.echo(f"To see the timeline, open {self.out / written[0]} at https://ui.perfetto.dev")
        if not delivered:
            lost = ", ".join(f"{s.dropped} spans for {to}" for to, s in stats.items() if s.dropped)
            raise OtelInferError(f"not delivered: {lost or self.out / 'exec_time.json'}")
