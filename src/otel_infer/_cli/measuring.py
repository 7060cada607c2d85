"""What `profile` and `demo` both do."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import click

from otel_infer._cli import reading
from otel_infer._cli.progress import progress
from otel_infer._cli.subjects import RUNTIMES, Subject, Task, runtime_for, subject_for
from otel_infer._cli.sweep import Durations, Sweep
from otel_infer._delivery.detail import EVERY_RUN
from otel_infer._exporters.callback import CallbackExporter
from otel_infer._exporters.exec_time.table import ExecTimeTable
from otel_infer._offline.analysis.breakdown import make_report
from otel_infer._offline.analysis.samples import Samples
from otel_infer._offline.reports.formats import render
from otel_infer._runtimes.model_files import Wishes
from otel_infer._setup.settings import Settings, read_settings
from otel_infer._setup.telemetry import Telemetry
from otel_infer._util.environment import Sources
from otel_infer._util.errors import ConfigurationError, ModelError, OtelInferError
from otel_infer._util.files import check_replaceable
from otel_infer._util.text import one_line, printable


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
        wishes = Wishes(
            path,
            self.threads,
            self.providers,
            settings.native_hooks,
            self.libraries,
            self.trusted,
            self.signature,
        )
        samples, durations = Samples(), Durations()
        telemetry = Telemetry(settings, None, open_files=False)
        telemetry._destinations.add_local("report", CallbackExporter(samples.add))
        telemetry._destinations.add_local("sweep", CallbackExporter(durations.add))
        try:
            with tempfile.TemporaryDirectory(prefix="otel-infer-") as scratch:
                subject = subject_for(runtime, self.name, wishes, Path(scratch))
                self._measure(subject, telemetry, settings)
        finally:
            telemetry._destinations.wait_for_files()
            complete = telemetry.shutdown()
        table = self.sweep and durations.table(self.name, self.sweep)
        self.report(samples, telemetry, settings, complete, table)

    def _measure(self, subject: Subject, telemetry: Telemetry, settings: Settings) -> None:
        # A wrong --dim shows only once the model is loaded, and must not cost earlier results.
        # So the load's span waits until the files are open.
        with telemetry._destinations.held():
            try:
                with telemetry.load(**subject.described):
                    subject.load()
            except ModelError:
                telemetry._destinations.open_files(settings)
                raise
            try:
                inputs = self._make_inputs(subject)
            except BaseException:
                telemetry._destinations.worker.ring.clear()
                raise
            telemetry._destinations.open_files(settings)

        for note in subject.notes:
            click.echo(printable(note))
        for name, one in inputs.items():
            click.echo(printable(f"Inputs of {name}: {one.text}"))
            doing = f"Measuring {name}: {self.warmup} warm-up and {self.runs} measured runs"
            doing += f", with {' and '.join(one.assumed)}" if one.assumed else ""
            with progress(printable(doing), self.runs) as advance:
                task = Task(telemetry, name, self.warmup, self.runs, partial(advance, 1))
                subject.measure(one.feeds, task)

    def _make_inputs(self, subject: Subject) -> dict[str, Any]:
        from otel_infer._runtimes.inputs import make_inputs

        declared = subject.inputs()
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
        telemetry: Telemetry,
        settings: Settings,
        complete: bool,
        instead: str | None = None,
    ) -> None:
        """`instead` is printed in place of the report, which is still written."""
        report, page = make_report(samples), self.out / "report.html"
        click.echo(instead or render(report, width=reading.terminal_width()), nl=False)
        reading.write_text(render(report, "html"), page, "html")
        stats = telemetry.stats()
        written = [path.name for path in (*telemetry._destinations.written, page)]
        click.echo(f"Wrote {', '.join(written)} in {self.out}")
        if settings.otlp and stats["otlp"].exported:
            click.echo(f"Sent {stats['otlp'].exported} spans to {settings.otlp.address}")
        click.echo(f"To see the report, open {page} in a browser")
        click.echo(f"To see the timeline, open {self.out / written[0]} at https://ui.perfetto.dev")
        if not complete:
            lost = [f"{own.dropped} spans for {name}" for name, own in stats.items() if own.dropped]
            raise OtelInferError(f"not delivered: {', '.join(lost) or self.exec_time}")
