"""The work of `profile` and `demo`: load a model, time its runs, and write the results."""

import importlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Final

import click

from otel_infer._delivery.detail import EVERY_RUN
from otel_infer._exporters.exec_time import ExecTimeTable
from otel_infer._model import attributes as names
from otel_infer._model.records import Record
from otel_infer._run.generation import DECODE
from otel_infer._setup.settings import Settings, read_settings
from otel_infer._tools.analysis.breakdown import make_report
from otel_infer._tools.analysis.efficiency import Efficiency
from otel_infer._tools.analysis.results import Report
from otel_infer._tools.analysis.samples import Samples
from otel_infer._tools.cli import advice, common
from otel_infer._tools.cli.sweep import THREADS, Sweep
from otel_infer._tools.profiling.contention import Contention, ContentionMeter
from otel_infer._tools.profiling.loading import (
    RUNTIMES,
    LoadedModel,
    LoadOptions,
    ProfileTask,
    model_errors,
    runtime_for,
)
from otel_infer._tools.profiling.peaks import measure_peaks
from otel_infer._tools.reports.blocks import Section
from otel_infer._tools.reports.efficiency import efficiency_section
from otel_infer._tools.reports.formats import render
from otel_infer._tools.telemetry import CommandTelemetry
from otel_infer._tools.tuning.results import Tuning
from otel_infer._util.environment import Sources
from otel_infer._util.errors import ConfigurationError, ModelError, OtelInferError
from otel_infer._util.files import check_replaceable
from otel_infer._util.text import one_line, printable

_TERMINAL_ROWS: Final = 4
_TUNING_FILE: Final = "tuning.json"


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


@dataclass(slots=True)
class _Observations:
    """What the measured runs leave for the report."""

    samples: Samples = field(default_factory=Samples)
    efficiency: Efficiency = field(default_factory=Efficiency)
    durations: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # by model
    feeds: Mapping[str, Any] = field(default_factory=dict)  # of the latest runs
    contention: Contention | None = None

    def add(self, record: Record) -> None:
        self.samples.add(record)
        self.efficiency.add(record)
        if record.model and not record.is_load:
            durations, duration_ns = self.durations[record.model], record.end_ns - record.start_ns
            if durations and record.run.attributes.get(names.STEP_KIND) == DECODE:
                duration_ns += durations.pop()  # A generation counts whole.
            durations.append(duration_ns)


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
    tuning_seconds: int | None = None
    hints: Sequence[str] = ()  # printed with the names of the files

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
        """Load the model, measure it at each size, tune it if asked to, and report."""
        settings, runtime = self.checked_settings(), self.runtime or runtime_for(path)
        options = self._load_options(path, runtime, settings)
        threads = self.sweep.threads(self.name, self.threads) if self.sweep else None
        loads = {
            name: options._replace(threads=count)
            for name, count in (threads or {self.name: self.threads}).items()
        }
        with importing_runtime(runtime):
            loader = importlib.import_module(f"otel_infer._tools.profiling.{runtime}")
            attributes = loader.check(next(iter(loads.values()))) or {}
        seen = _Observations()
        telemetry = CommandTelemetry(settings, report=seen.add)

        def load(name: str) -> LoadedModel:
            with telemetry.load(name, runtime=runtime, attributes=attributes):
                model: LoadedModel = loader.load(loads[name])
            return model

        try:
            for name in loads:
                self._load_and_measure(name, path, partial(load, name), telemetry, attributes, seen)
        finally:
            delivered = telemetry.shutdown()
        self._conclude(seen, runtime, options, telemetry, settings)
        self.check_delivered(telemetry, delivered)

    def _load_and_measure(
        self,
        name: str,
        path: Path,
        load: Callable[[], LoadedModel],
        telemetry: CommandTelemetry,
        attributes: dict[str, Any],
        seen: _Observations,
    ) -> None:
        # A wrong --dim shows only once the model is loaded, and must not cost earlier results.
        # So the load's span waits until the files are open.
        with telemetry.exports_paused():
            try:
                model = load()
            except ModelError:
                telemetry.open_files()
                raise
            try:
                cases = self._make_inputs(name, model)
            except BaseException:
                telemetry.discard_pending()
                raise
            telemetry.open_files()
        for note in () if seen.feeds else model.notes:
            click.echo(printable(note))
        for case, inputs in cases.items():
            with self._announce(case, inputs) as advance:
                on_run, meter = partial(advance, 1), ContentionMeter()
                task = ProfileTask(telemetry, case, attributes, self.warmup, self.runs, on_run)
                with model_errors(f"{path} failed to run"):
                    model.measure(inputs.feeds, task)
                seen.contention = seen.contention or meter.busy()
            seen.feeds = inputs.feeds

    def _load_options(self, path: Path, runtime: str, settings: Settings) -> LoadOptions:
        if self.libraries and not RUNTIMES[runtime].takes_libraries:
            raise ConfigurationError(f"--custom-ops: {RUNTIMES[runtime].title} cannot load one")
        if self.signature is not None and runtime != "litert":
            raise ConfigurationError(f"--signature is for LiteRT, not {RUNTIMES[runtime].title}")
        if self.tuning_seconds and not RUNTIMES[runtime].is_tunable:
            title = RUNTIMES[runtime].title
            raise ConfigurationError(f"--tune has no variants for {title}: try --sweep threads=1,2")
        # The providers of LiteRT and onert are all for the CPU.
        devices = {name.lower().removesuffix("executionprovider") for name in self.providers}
        if self.tuning_seconds and runtime not in ("litert", "onert") and devices - {"cpu"}:
            raise ConfigurationError("--tune tries settings for the CPU, so it takes no --provider")
        return LoadOptions(
            path,
            self.threads,
            self.providers,
            settings.native_hooks,
            self.libraries,
            self.trusted,
            self.signature,
        )

    def _make_inputs(self, name: str, model: LoadedModel) -> dict[str, Any]:
        """Return the `Inputs` at each size, by the name under which that size is measured."""
        from otel_infer._tools.profiling.inputs import make_inputs  # NumPy comes with a runtime.

        specs = list(model.inputs)
        sizes = self.sweep.dims(name, self.dims) if self.sweep else {name: self.dims}
        cases = {
            case: make_inputs(specs, dims, self.shapes, self.files) for case, dims in sizes.items()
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

    def _tune(self, runtime: str, options: LoadOptions, seen: _Observations) -> Tuning | None:
        if self.tuning_seconds is None:
            return None
        from otel_infer._tools.tuning.search import tune

        with common.status() as announce:
            tuning = tune(runtime, options, seen.feeds, self.tuning_seconds, announce)
        common.write_text(json.dumps(tuning.as_json(), indent=2) + "\n", self.out / _TUNING_FILE)
        return tuning

    def _conclude(
        self,
        seen: _Observations,
        runtime: str,
        options: LoadOptions,
        telemetry: CommandTelemetry,
        settings: Settings,
    ) -> None:
        """Print where the time went, write the page, and end with what to change."""
        report = make_report(seen.samples)
        # On a busy machine, a job that lost its core can look like one that is always slow.
        changes = list(advice.from_findings(() if seen.contention else telemetry.findings()))
        sections: list[Section] = []  # Both the page and the terminal show these.
        if self.sweep:
            times = self.sweep.times(self.name, seen.durations)
            sections.append(self.sweep.section(self.name, times))
            if self.sweep.dimension == THREADS:
                changes += advice.from_thread_sweep(times, runtime, options)
            elif "batch" in self.sweep.dimension.lower():
                changes += advice.from_batch_sweep(times)
        # The findings are left to the conclusion.
        shown = [] if self.sweep else [replace(model, findings=[]) for model in report.models]
        rated = seen.efficiency.assess(measure_peaks)
        briefly = [efficiency_section(one, _TERMINAL_ROWS) for one in rated if not self.sweep]
        print_sections([*sections, *briefly], Report(shown, []))
        sections += map(efficiency_section, rated)
        if tuning := self._tune(runtime, options, seen):
            print_sections([advice.tuning_section(tuning, with_code=False)])
            sections.append(advice.tuning_section(tuning, with_code=True))
            changes += advice.from_tuning(tuning)
        contention = seen.contention or (tuning.contention if tuning else None)
        is_tunable = RUNTIMES[runtime].is_tunable
        conclusion = partial(
            advice.conclusion, report.models, changes, tuning, contention, is_tunable
        )
        self.write_page(report, [conclusion(for_page=True), *sections], telemetry, settings)
        click.echo()
        print_sections([conclusion()], is_last=True)

    def write_page(
        self,
        report: Report,
        sections: Sequence[Section],
        telemetry: CommandTelemetry,
        settings: Settings,
    ) -> None:
        """Write the HTML report, and say where all the results are."""
        page, stats = self.out / "report.html", telemetry.stats()
        common.write_text(render(report, "html", profile=sections), page)
        written = [path.name for path in (*telemetry.written, page)]
        written += [_TUNING_FILE] if self.tuning_seconds else []
        click.echo(f"Wrote {', '.join(written)} in {self.out}")
        if settings.otlp and stats["otlp"].exported:
            click.echo(f"Sent {stats['otlp'].exported} spans to {settings.otlp.address}")
        click.echo(f"To see the whole report, open {page} in a browser")
        click.echo(f"To see the timeline, open {self.out / written[0]} at https://ui.perfetto.dev")
        for hint in self.hints:
            click.echo(hint)

    def check_delivered(self, telemetry: CommandTelemetry, delivered: bool) -> None:
        if not delivered:
            stats = telemetry.stats()
            lost = ", ".join(f"{s.dropped} spans for {to}" for to, s in stats.items() if s.dropped)
            raise OtelInferError(f"not delivered: {lost or self.out / 'exec_time.json'}")


def print_sections(
    sections: Sequence[Section], report: Report | None = None, is_last: bool = False
) -> None:
    """Print a report in brief, and then the sections."""
    width = common.terminal_width()
    text = render(report or Report([], []), width=width, brief=True, profile=sections)
    click.echo(text.rstrip("\n") if is_last else text, nl=is_last)
