"""What `profile` and `demo` both do."""

import importlib
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from otel_infer._tools.cli import reading
from otel_infer._tools.cli.options import progress, switch_off_vendors_telemetry
from otel_infer._tools.profiling.loading import RUNTIMES, Loaded, LoadOptions, Task, runtime_for
from otel_infer._tools.reports.formats import render
from otel_infer._tools.telemetry import CommandTelemetry
from otel_infer._util.environment import Sources
from otel_infer._util.errors import ConfigurationError, ModelError, OtelInferError
from otel_infer._util.files import check_replaceable
from otel_infer._util.text import duration, one_line, printable

_LONGEST_BAR: Final = 30


@contextmanager
def needing(runtime: str) -> Iterator[None]:
    switch_off_vendors_telemetry()
    try:
        yield
    except ImportError as error:
        title, extra = RUNTIMES[runtime][:2]
        raise OtelInferError(
            f"{one_line(error)}: this command needs otel-infer's extra [{extra}], or {title}"
        ) from None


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


class SweepTimes:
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


@dataclass(frozen=True, slots=True)
class Measurement:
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

    @property
    def trace(self) -> Path:
        return self.out / "trace.json"

    @property
    def exec_time(self) -> Path:
        return self.out / "exec_time.json"

    def check(self) -> Settings:
        """Refuse what can be refused without loading the model or touching earlier results."""
        arguments = {
            "service_name": None if os.environ.get("OTEL_SERVICE_NAME") else "otel-infer",
            "otlp_endpoint": self.otlp_endpoint,
            "otlp_protocol": self.otlp_protocol,
            "chrome_trace": self.trace,
            "exec_time": self.exec_time,
            "summary": self.out / "summary.md",
            "detail": EVERY_RUN,
        }
        settings = read_settings(arguments, False, Sources())
        if settings.disabled:
            raise ConfigurationError("OTEL_SDK_DISABLED is true, so nothing would be measured")
        try:
            check_replaceable(self.trace)
        except OSError as error:
            raise ConfigurationError(
                f"--out: cannot write in {self.out}: {one_line(error)}"
            ) from None
        ExecTimeTable(self.exec_time)
        return settings

    def run(self, path: Path) -> None:
        settings, runtime = self.check(), self.runtime or runtime_for(path)
        if self.libraries and not RUNTIMES[runtime].takes_libraries:
            raise ConfigurationError(f"--custom-ops: {RUNTIMES[runtime].title} cannot load one")
        if self.signature is not None and runtime != "litert":
            raise ConfigurationError(f"--signature is for LiteRT, not {RUNTIMES[runtime].title}")
        options = LoadOptions(
            path,
            self.threads,
            self.providers,
            settings.native_hooks,
            self.libraries,
            self.trusted,
            self.signature,
        )
        samples, durations = Samples(), SweepTimes()
        with needing(runtime):
            name = RUNTIMES[runtime].module or runtime
            loader = importlib.import_module(f"otel_infer._tools.profiling.{name}")
            attributes = loader.check(options) or {}
        telemetry = CommandTelemetry(settings, report=samples.add, sweep=durations.add)
        try:
            # A wrong --dim shows only once the model is loaded, and must not cost earlier results.
            # So the load's span waits until the files are open.
            with telemetry.held():
                try:
                    with telemetry.load(self.name, runtime=runtime, attributes=attributes):
                        loaded: Loaded = loader.load(options)
                except ModelError:
                    telemetry.open_files()
                    raise
                try:
                    inputs = self._make_inputs(loaded)
                except BaseException:
                    telemetry.discard_held()
                    raise
                telemetry.open_files()
            self._measure(path, loaded, inputs, partial(Task, telemetry, attributes=attributes))
        finally:
            complete = telemetry.shutdown()
        table = self.sweep and durations.table(self.name, self.sweep)
        self.report(samples, telemetry, settings, complete, table)

    def _measure(
        self, path: Path, loaded: Loaded, inputs: dict[str, Any], make_task: Callable[..., Task]
    ) -> None:
        for note in loaded.notes:
            click.echo(printable(note))
        for name, one in inputs.items():
            click.echo(printable(f"Inputs of {name}: {one.text}"))
            doing = f"Measuring {name}: {self.warmup} warm-up and {self.runs} measured runs"
            doing += f", with {' and '.join(one.assumed)}" if one.assumed else ""
            with progress(printable(doing), self.runs) as advance:
                on_run = partial(advance, 1)
                task = make_task(name, warmup=self.warmup, runs=self.runs, on_run=on_run)
                try:
                    loaded.measure(one.feeds, task)
                except OtelInferError:
                    raise
                except Exception as error:
                    raise ModelError(f"{path} failed to run: {one_line(error)}") from error

    def _make_inputs(self, loaded: Loaded) -> dict[str, Any]:
        from otel_infer._tools.profiling.inputs import make_inputs

        declared = list(loaded.inputs)
        cases = self.sweep.cases(self.name, self.dims) if self.sweep else {self.name: self.dims}
        inputs = {
            name: make_inputs(declared, dims, self.shapes, self.files)
            for name, dims in cases.items()
        }
        if len({one.text for one in inputs.values()}) < len(inputs):
            raise ConfigurationError("--sweep: some of these sizes give the same inputs")
        return inputs

    def report(
        self,
        samples: Samples,
        telemetry: CommandTelemetry,
        settings: Settings,
        complete: bool,
        instead: str | None = None,
    ) -> None:
        """`instead` is printed in place of the report, which is still written."""
        report, page = make_report(samples), self.out / "report.html"
        click.echo(instead or render(report, width=reading.terminal_width()), nl=False)
        reading.write_text(render(report, "html"), page, "html")
        stats = telemetry.stats()
        written = [path.name for path in (*telemetry.written, page)]
        click.echo(f"Wrote {', '.join(written)} in {self.out}")
        if settings.otlp and stats["otlp"].exported:
            click.echo(f"Sent {stats['otlp'].exported} spans to {settings.otlp.address}")
        click.echo(f"To see the report, open {page} in a browser")
        click.echo(f"To see the timeline, open {self.out / written[0]} at https://ui.perfetto.dev")
        if not complete:
            lost = [f"{own.dropped} spans for {name}" for name, own in stats.items() if own.dropped]
            raise OtelInferError(f"not delivered: {', '.join(lost) or self.exec_time}")
