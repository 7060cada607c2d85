"""Has ONNX Runtime profile single runs, and reads what it wrote."""

import os
import threading
import time
from pathlib import Path
from typing import Any, Final

from otel_infer._runtimes.onnxruntime import profile, scratch
from otel_infer._runtimes.onnxruntime.access import Switch
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import warn
from otel_infer._util.text import one_line

_HUGE_BYTES: Final = 8 * 2**20  # about 12,000 nodes
_UNREADABLE_BYTES: Final = 64 * 2**20
_BACK_OFF_SECONDS: Final = 60  # for each _HUGE_BYTES

# The RunOptions that have profiling switched on, by id. A caller's cannot be copied, since their
# entries and adapters cannot be listed and `terminate` must reach the run. So we borrow them.
_switched_on: Final[dict[int, "RunProfile"]] = {}


def is_profiling(options: object) -> bool:
    return id(options) in _switched_on


class RunProfile:
    """One run's profile, from switching the profiler on until its folder is removed."""

    folder: Path
    thread_id = 0  # that ran it, where others' profiles may lie beside its own
    lost = False  # whether `take` wanted it, and could not have it

    def __init__(self, switch: Switch, options: Any) -> None:
        self._switch = switch
        self._options = options

    def stop(self, borrowed: bool) -> None:
        """Call it on the thread that ran the run."""
        if _switched_on.get(id(self._options)) is self:
            self._switch.disable(self._options)
            del _switched_on[id(self._options)]
        self.thread_id = threading.get_native_id() if borrowed else 0


def _give_options_back() -> None:
    """The threads that would have done so are gone from a forked child."""
    for started in list(_switched_on.values()):
        started.stop(borrowed=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_give_options_back)


class RunProfiler:
    """Profiles runs of one model."""

    def __init__(self, model: str, switch: Switch) -> None:
        self._model = model
        self._switch = switch
        self._reader = profile.ProfileReader()
        self._backed_off_until = 0.0
        self.usual_nodes = 1  # those of the last profile: the best guess at what a lost one held

    def can_profile(self, options: Any) -> bool:
        if self._backed_off_until and time.monotonic() < self._backed_off_until:
            return False
        return options is None or not (is_profiling(options) or self._switch.is_on(options))

    def start(self, options: Any) -> RunProfile | None:
        """None if another run has just borrowed these options, or there is nowhere to write."""
        started = RunProfile(self._switch, options)
        try:
            if _switched_on.setdefault(id(options), started) is not started:
                return None
            started.folder = scratch.make_folder()
            self._switch.enable(options, str(started.folder / "run"))
        except BaseException as error:  # A signal must not leave the caller's options profiling.
            started.stop(borrowed=False)
            if hasattr(started, "folder"):
                scratch.remove_folder(started.folder)
            if not isinstance(error, OSError):
                raise
            pass_on_interruption()  # A request's TimeoutError is an OSError.
            warn("a run of %r cannot be profiled: %s", self._model, one_line(error))
            return None
        return started

    def take(
        self, written: RunProfile, longest_ns: int, wanted: bool, succeeded: bool
    ) -> profile.ProfiledRun | None:
        """Read the profile if it is still `wanted`, and remove it.

        Unless the run is known to have `succeeded`, it may have failed before it wrote anything.
        """
        try:
            return self._read(written, longest_ns, succeeded) if wanted else None
        except (OSError, ValueError) as error:
            written.lost = True
            warn(
                "a run of %r lacks its jobs or their shapes, as its profile in %s is lost: %s",
                self._model,
                written.folder.parent,
                one_line(error),
                topic=self._model,
            )
            return None
        finally:
            scratch.remove_folder(written.folder)

    def _read(
        self, written: RunProfile, longest_ns: int, succeeded: bool
    ) -> profile.ProfiledRun | None:
        files = sorted(written.folder.iterdir())
        alone = len(files) == 1 and not written.thread_id
        problem = "it is empty; is the folder full?" if succeeded else ""
        for file in files:
            if (content := self._content(file)) is None:
                written.lost = True
            if not content:
                continue
            try:
                runs = self._reader.runs(profile.decode(content))
            except ValueError as error:
                if succeeded or len(files) == 1:  # Otherwise it may be another's, still unfinished.
                    problem = f"it is cut short or garbled ({one_line(error)}); is the folder full?"
                continue
            for run in runs:
                is_ours = alone or run.thread_id == written.thread_id
                if is_ours and run.end - run.start <= longest_ns:
                    written.lost, self.usual_nodes = False, len(run.nodes)
                    return run
            problem = "it is another run's; do calls share a RunOptions?" if succeeded else ""
        scratch.check_room(written.folder)
        if problem and not written.lost:
            raise ValueError(problem)
        return None

    def _content(self, file: Path) -> bytes | None:
        """None if it is too large to read."""
        size = file.stat().st_size
        if size > _HUGE_BYTES:
            seconds = _BACK_OFF_SECONDS * size / _HUGE_BYTES
            self._backed_off_until = time.monotonic() + seconds
            message = "a run of %r wrote a profile of %d MiB; none is profiled for %.0f s"
            warn(message, self._model, size >> 20, seconds)
        return file.read_bytes() if size <= _UNREADABLE_BYTES else None
