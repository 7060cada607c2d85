"""What `profile` and `demo` both do."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import click

from otel_infer._cli import reading
from otel_infer._cli.progress import progress
from otel_infer._delivery.detail import EVERY_RUN
from otel_infer._exporters.callback import CallbackExporter
from otel_infer._exporters.exec_time.table import ExecTimeTable
from otel_infer._offline.analysis.breakdown import make_report
from otel_infer._offline.analysis.samples import Samples
from otel_infer._offline.reports.formats import render
from otel_infer._run.run import Run
from otel_infer._setup.settings import Settings, read_settings
from otel_infer._setup.telemetry import Telemetry
from otel_infer._util.environment import Sources
from otel_infer._util.errors import ConfigurationError, ModelError, OtelInferError
from otel_infer._util.files import check_replaceable
from otel_infer._util.log import logger
from otel_infer._util.text import one_line, printable

if TYPE_CHECKING:
    from otel_infer._runtimes.onnxruntime.model_file import ModelFile


@contextmanager
def onnx_extra() -> Iterator[None]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        yield
    except ImportError as error:
        raise OtelInferError(
            f"{one_line(error)}: this command needs otel-infer's extra [onnx], or ONNX Runtime"
        ) from None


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
    providers: Sequence[str] = ()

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
        with onnx_extra():
            from otel_infer._runtimes.onnxruntime.access import find_access
            from otel_infer._runtimes.onnxruntime.model_file import ModelFile, resolve_providers
        providers = resolve_providers(self.providers)
        settings = self.check()
        samples = Samples()
        telemetry = Telemetry(settings, None, open_files=False)
        telemetry._destinations.add_local("report", CallbackExporter(samples.add))
        try:
            with tempfile.TemporaryDirectory(prefix="otel-infer-") as scratch:
                folder = None if find_access(settings.native_hooks).hook else Path(scratch)
                model = ModelFile(path, self.name, providers, self.threads, folder)
                self._measure(model, telemetry, settings)
        finally:
            telemetry._destinations.wait_for_files()
            complete = telemetry.shutdown()
        self.report(samples, telemetry, settings, complete)

    def _measure(self, model: "ModelFile", telemetry: Telemetry, settings: Settings) -> None:
        from otel_infer._runtimes.onnxruntime.access import find_access
        from otel_infer._runtimes.onnxruntime.inputs import make_inputs
        from otel_infer._runtimes.onnxruntime.measuring import (
            Plan,
            measure_hooked,
            measure_profiled,
        )

        def keep_load() -> None:
            telemetry._destinations.open_files(settings)
            load.finish()

        def reload() -> object:
            with telemetry.load(**model.described):
                return model.load()

        # A wrong --dim shows only once the model is loaded, and must not cost earlier results.
        load = telemetry.load(**model.described)
        load.prepare()
        load.start()
        try:
            session = model.load()
        except ModelError as error:
            load.stop(error)
            keep_load()
            raise
        load.stop(None)
        inputs = make_inputs(session.get_inputs(), self.dims, self.files)
        keep_load()

        def new_run() -> Run:
            if self.warmup and telemetry._route.judge:  # Its first run was not measured.
                telemetry._route.judge.baseline(self.name).is_cold = False
            return telemetry.run(**model.described, memory=True)

        doing = f"Measuring {self.name}: {self.warmup} warm-up and {self.runs} measured runs"
        if inputs.defaulted_dims:
            doing += f", with {' and '.join(inputs.defaulted_dims)} at 1 (see --dim)"
        switch, hook, problem = find_access(settings.native_hooks)
        if hook is None:
            logger.warning(
                "these times include the profiler's work, for want of the step hook: %s", problem
            )
        with progress(printable(doing), self.runs) as advance:
            plan = Plan(
                model,
                inputs.feeds,
                self.warmup,
                new_run,
                lambda: advance(1),
                telemetry._destinations.wait_for_files,
            )
            if hook is not None and switch is not None:
                measure_hooked(plan, session, self.runs, hook, switch)
            else:
                measure_profiled(plan, session, self.runs, reload)

    def report(
        self, samples: Samples, telemetry: Telemetry, settings: Settings, complete: bool
    ) -> None:
        report, page = make_report(samples), self.out / "report.html"
        click.echo(render(report, width=reading.terminal_width()), nl=False)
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
