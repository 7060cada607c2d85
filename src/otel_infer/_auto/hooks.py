"""Instruments each runtime when, and only if, the program imports it."""

import dataclasses
import os
from collections.abc import Callable
from functools import partial

import wrapt

from otel_infer._adapters import Host
from otel_infer._adapters.registry import Registration, registry
from otel_infer._auto.nowhere import warn_if_nowhere
from otel_infer._delivery.detail import BUDGETED
from otel_infer._setup.routing import global_provider
from otel_infer._setup.settings import read_settings, sdk_disabled
from otel_infer._setup.telemetry import Telemetry
from otel_infer._util.environment import Sources
from otel_infer._util.errors import OtelInferError
from otel_infer._util.files import begin_command
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.locks import new_lock
from otel_infer._util.log import logger


class Hooks:
    """Telemetry is set up at the first such import, so a process with no model opens no file."""

    def __init__(self, writes_tables: bool) -> None:
        self._writes_tables = writes_tables
        self._lock = new_lock()
        self._host: Host | None = None
        self._undo: list[Callable[[], object]] = []
        self._stopped = False

    def install(self) -> None:
        for entry in registry():
            wrapt.register_post_import_hook(partial(self._imported, entry), entry.runtime)

    def remove(self) -> None:
        with self._lock:
            self._stopped = True
            while self._undo:
                self._undo.pop()()

    def _imported(self, entry: Registration, module: object) -> None:
        try:
            with self._lock:
                if not self._stopped:
                    self._host = self._host or self._configure()
                    self._undo.append(entry.load().instrument_all(self._host))
        except Exception as error:
            pass_on_interruption()
            ours = isinstance(error, OtelInferError)
            logger.warning(
                "otel-infer cannot trace %s: %s", entry.runtime, error, exc_info=not ours
            )

    def _configure(self) -> Host:
        provider = global_provider()
        settings = read_settings({}, provider is not None, Sources())
        detail = settings.detail
        if detail is not None and detail.ratio is None and detail.per_second is None:
            detail = dataclasses.replace(detail, per_second=BUDGETED.per_second)
        settings = dataclasses.replace(
            settings, detail=detail, default_detail=BUDGETED, flush_at_exit=self._writes_tables
        )
        if not self._writes_tables and (settings.exec_time or settings.summary):
            logger.warning("exec time and the summary are written only under `otel-infer run`")
            settings = dataclasses.replace(settings, exec_time=None, summary=None)
        telemetry = Telemetry(settings, provider)
        self._undo.append(telemetry.shutdown)
        warn_if_nowhere(telemetry._destinations.worker, settings)
        return telemetry._host


_active: Hooks | None = None


def start(writes_tables: bool) -> None:
    global _active
    if _active is None and not sdk_disabled():
        if os.environ.get("OTEL_INFER_CHROME_TRACE"):
            begin_command(afresh=False)
        _active = Hooks(writes_tables)
        _active.install()


def stop() -> None:
    global _active
    if _active is not None:
        _active.remove()
        _active = None
