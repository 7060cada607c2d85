"""Instruments each runtime when, and only if, the program imports it."""

import dataclasses
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import wrapt

from otel_infer._adapters.registry import REGISTRY, Registration
from otel_infer._auto import STARTED_VARIABLE
from otel_infer._auto.sigterm import call_before_sigterm_kills
from otel_infer._delivery.detail import BUDGETED
from otel_infer._setup.routing import global_provider
from otel_infer._setup.settings import Settings, read_settings, sdk_disabled
from otel_infer._setup.telemetry import Telemetry
from otel_infer._util.environment import Sources
from otel_infer._util.errors import OtelInferError
from otel_infer._util.files import of_this_process, written_at
from otel_infer._util.log import logger


class Hooks:
    """Telemetry is set up at the first such import, so a process with no model opens no file."""

    def __init__(self, writes_tables: bool) -> None:
        self._writes_tables = writes_tables
        self._lock = threading.RLock()
        self._telemetry: Telemetry | None = None
        self._undo: list[Callable[[], None]] = []
        self._stopped = False

    def install(self) -> None:
        for entry in REGISTRY:
            wrapt.register_post_import_hook(partial(self._imported, entry), entry.runtime)

    def remove(self) -> None:
        with self._lock:
            self._stopped = True
            while self._undo:
                self._undo.pop()()
            if self._telemetry is not None:
                self._telemetry.shutdown()

    def _imported(self, entry: Registration, module: object) -> None:
        try:
            with self._lock:
                if not self._stopped:
                    self._telemetry = self._telemetry or self._configure()
                    self._undo.append(entry.load().instrument_all(self._telemetry._host))
        except Exception as error:
            ours = isinstance(error, OtelInferError)
            logger.warning(
                "otel-infer cannot trace %s: %s", entry.runtime, error, exc_info=not ours
            )

    def _configure(self) -> Telemetry:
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
        telemetry = Telemetry(_sparing_siblings_files(settings), provider)
        if self._writes_tables:
            call_before_sigterm_kills(telemetry._at_exit)
        return telemetry


def _sparing_siblings_files(settings: Settings) -> Settings:
    """A worker that starts after another has ended must not replace what that one wrote."""
    started = os.environ.get(STARTED_VARIABLE, "")
    for name in ("chrome_trace", "summary") if started.isdecimal() else ():
        if (path := getattr(settings, name)) and written_at(path) > int(started):
            own: dict[str, Any] = {name: of_this_process(path)}
            settings = dataclasses.replace(settings, **own)
    return settings


_active: Hooks | None = None


def start(writes_tables: bool) -> None:
    global _active
    if _active is None and not sdk_disabled():
        _active = Hooks(writes_tables)
        _active.install()


def stop() -> None:
    global _active
    if _active is not None:
        _active.remove()
        _active = None
