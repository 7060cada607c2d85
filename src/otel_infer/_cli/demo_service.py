"""A small service in which a few requests are really slowed, each in another way."""

import gc
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Final

import click
import numpy as np

from otel_infer._cli.measuring import Measurement
from otel_infer._exporters.callback import CallbackExporter
from otel_infer._model import attributes as names
from otel_infer._model.records import Record
from otel_infer._offline.analysis.samples import Samples
from otel_infer._runtimes.model_files import Wishes
from otel_infer._runtimes.onnxruntime.demo_model import BOXES
from otel_infer._runtimes.onnxruntime.model_file import open_session
from otel_infer._setup.telemetry import Telemetry
from otel_infer._util.text import printable

_RUNS_FOR_A_BASELINE: Final = 20
_IMAGES: Final = 8


class _Service:
    def __init__(self, measurement: Measurement, path: Path, telemetry: Telemetry) -> None:
        session = open_session(Wishes(path, measurement.threads or 1, (), True))
        self._session = telemetry.instrument(session, name=measurement.name)
        self._images = np.random.default_rng(0).random((8 * _IMAGES, 3, 96, 96), np.float32)

    def request(
        self, images: int = _IMAGES, boxes: int = 1, beside: Callable[[], object] = int
    ) -> None:
        """Another thread does the work `beside`, from the moment that the model runs."""
        feeds = {"image": self._images[:images], "most": np.array([boxes])}
        started = threading.Event()
        thread = threading.Thread(target=lambda: started.wait() and beside(), name="parser")
        thread.start()
        started.set()
        self._session.run(None, feeds)
        thread.join()

    def collect(self) -> None:
        heap: list[list[int]] = [[] for _ in range(500_000)]
        self.request(beside=gc.collect)
        del heap


def serve(measurement: Measurement, path: Path) -> None:
    settings, samples, records = measurement.check(), Samples(), list[Record]()
    telemetry = Telemetry(settings, None)
    telemetry._destinations.add_local("report", CallbackExporter(samples.add))
    telemetry._destinations.add_local("verdicts", CallbackExporter(records.append))
    try:
        service = _Service(measurement, path, telemetry)
        plants: dict[str, Callable[[], None]] = {
            "A batch of eight times the usual size": lambda: service.request(images=8 * _IMAGES),
            "A garbage collection": service.collect,
            "A busy Python thread": lambda: service.request(beside=lambda: sum(range(4_000_000))),
            "Thousands of boxes to keep": lambda: service.request(boxes=BOXES // 2),
        }
        ordinary = max(measurement.runs, _RUNS_FOR_A_BASELINE)
        click.echo(f"Serving {measurement.name}: {ordinary} ordinary requests before each slow one")
        for plant in plants.values():
            for _ in range(ordinary):
                service.request()
            plant()
    finally:
        complete = telemetry.shutdown()
    measurement.report(samples, telemetry, settings, complete)
    records.sort(key=lambda record: record.start_ns)
    click.echo("\nWhat was done to four requests, and the verdict on each one's span:")
    for done, record in zip(plants, records[ordinary :: ordinary + 1], strict=False):
        own = record.run.attributes
        click.echo(f"\n{done}: {own.get(names.SLOW_CAUSE, 'not called slow')}")
        click.echo(printable(f"  {own.get(names.SLOW_EXPLANATION, '')}"))
    click.echo(f"\nTo look into the slowest: otel-infer explain {measurement.out}")
