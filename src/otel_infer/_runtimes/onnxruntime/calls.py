"""One call of an instrumented session: its run, and its profile if it is detailed."""

import contextvars
import os
import threading
import time
from dataclasses import replace
from typing import Any, Final

import onnxruntime

from otel_infer._log import warn
from otel_infer._observers.route import RunRequest
from otel_infer._observers.spans import current
from otel_infer._runtimes.onnxruntime import profile, scratch
from otel_infer._runtimes.onnxruntime.placing import complete_run
from otel_infer._runtimes.onnxruntime.repeats import RepeatReader
from otel_infer._runtimes.onnxruntime.switch import Switch
from otel_infer._telemetry import Telemetry
from otel_infer._text import one_line

_HUGE_BYTES: Final = 8 * 2**20  # about 12,000 nodes
_UNREADABLE_BYTES: Final = 64 * 2**20
_BACK_OFF_SECONDS: Final = 60  # for each _HUGE_BYTES

# Callers' RunOptions that have profiling switched on, by id. They cannot be copied, since their
# entries and adapters cannot be listed and `terminate` must reach the run. So we borrow them.
_borrowed: dict[int, "Call"] = {}


class TracedModel:
    def __init__(self, telemetry: Telemetry, name: str, switch: Switch | None) -> None:
        self.telemetry = telemetry
        self.name = name
        self.switch = switch
        self.backlog = telemetry._destinations.backlog
        self.backlog.when_idle(scratch.remove_spare_folders)
        self._reader = RepeatReader()
        self._backed_off_until = 0.0
        self._with_jobs = RunRequest.of_adapter(name, profile.RUNTIME, detail_slows=True)
        self._without_jobs = replace(self._with_jobs, has_jobs=False)
        self._slowed = replace(self._without_jobs, slowed=True)

    @property
    def is_running(self) -> bool:
        """Whether the caller is directly within a run of this model."""
        spans = current.get()
        if spans is None or spans.run is None:
            return False
        return spans.run._request.described is self._with_jobs.described

    def request(self, options: Any) -> RunRequest:
        if options is not None and id(options) in _borrowed:
            return self._slowed
        return self._with_jobs if self._can_profile(options) else self._without_jobs

    def _can_profile(self, options: Any) -> bool:
        if self.switch is None or not self.backlog.has_room:
            return False
        if self._backed_off_until and time.monotonic() < self._backed_off_until:
            return False
        # The layout is proven only for the class itself.
        return options is None or (
            type(options) is onnxruntime.RunOptions and not self.switch.is_on(options)
        )

    def read(
        self, folder: str, thread_id: int, longest_ns: int, plain: bool
    ) -> profile.ProfiledRun | None:
        """Other runs that shared the caller's options may have left files here too.

        Nobody needs the nodes of a `plain` run one by one.
        """
        files = sorted(os.listdir(folder))
        for file in files:
            if not (content := self._content(f"{folder}/{file}")):
                continue
            try:
                runs = self._reader.runs(content, may_stay_skimmed=plain)
            except ValueError as error:
                if len(files) == 1:  # Otherwise it is likely to be another's, still unfinished.
                    warn("a profile of %r cannot be read: %s", self.name, one_line(error))
                continue
            for run in runs:
                alone = len(files) == 1 and not thread_id
                if (alone or run.thread_id == thread_id) and run.end - run.start <= longest_ns:
                    return run
        return None

    def _content(self, path: str) -> bytes:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            size = os.fstat(descriptor).st_size
            if size > _HUGE_BYTES:
                seconds = _BACK_OFF_SECONDS * size / _HUGE_BYTES
                self._backed_off_until = time.monotonic() + seconds
                message = "a run of %r wrote a profile of %d MiB; none is profiled for %.0f s"
                warn(message, self.name, size >> 20, seconds)
            return os.read(descriptor, size) if size <= _UNREADABLE_BYTES else b""
        finally:
            os.close(descriptor)


class Call:
    """`begin`, run with `options`, then `end`, which may be on another thread."""

    __slots__ = ("_borrows", "_folder", "_model", "options", "run")

    def __init__(self, model: TracedModel, options: Any) -> None:
        self.options = options
        self._model = model
        self._folder: str | None = None
        self._borrows = options is not None
        self.run = model.telemetry._adapter_run(model.request(options))

    def begin(self) -> None:
        self.run.__enter__()
        switch = self._model.switch
        if not self.run.detailed or switch is None:
            return
        if self._borrows and _borrowed.setdefault(id(self.options), self) is not self:
            return
        try:
            self._folder = scratch.take_folder()
            options = self.options or onnxruntime.RunOptions()
            switch.enable(options, f"{self._folder}/run")
            self.options = options
            self.run._defer()
        except Exception as error:
            warn("a run of %r cannot be profiled: %s", self._model.name, one_line(error))
            _borrowed.pop(id(self.options), None)
            if self._folder is not None:
                scratch.release_folder(self._folder, reusable=False)
            self._folder = None

    def end(self, error: BaseException | None) -> None:
        folder, switch = self._folder, self._model.switch
        if folder is not None and switch is not None:
            switch.disable(self.options)
            _borrowed.pop(id(self.options), None)
        self.run.__exit__(None, error, None)
        if folder is not None:
            thread_id = threading.get_native_id() if self._borrows else 0
            # A copy, because the exception's frames hold the caller's tensors.
            failure = None if error is None else _without_frames(error)
            self._model.backlog.submit(
                lambda properly: self._complete(folder, thread_id, failure, properly)
            )

    def _complete(
        self, folder: str, thread_id: int, error: BaseException | None, properly: bool
    ) -> None:
        profiled, spans = None, self.run._spans
        try:
            if properly and spans is not None:
                plain = error is None and not self.run._subject.observers
                profiled = self._model.read(folder, thread_id, spans.end_ns - spans.start_ns, plain)
        finally:
            scratch.release_folder(folder, reusable=profiled is not None and not self._borrows)
            complete_run(self.run, profiled, None, error)


class AsyncCall:
    """A call that ends in a callback. Its run is current in a context of its own."""

    def __init__(self, model: TracedModel, options: Any) -> None:
        self._context = contextvars.copy_context()
        self._call = self._context.run(Call, model, options)
        self._context.run(self._call.begin)
        self.options = self._call.options

    def end(self, error: BaseException | None) -> None:
        self._context.run(self._call.end, error)


def _without_frames(error: BaseException) -> BaseException:
    try:
        return type(error)(*error.args)
    except Exception:
        return error
