"""Times a run and its modules with pooled CUDA events, and never waits for the device."""

import ctypes
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, Final

import torch

from otel_infer._adapters import DeviceReading
from otel_infer._util import forks
from otel_infer._util.log import warn
from otel_infer._util.threads import rest_if_due

_MAX_EVENTS: Final = 65_536  # of one device
_MAX_EVENTS_FOR_JOBS: Final = 49_152  # so that some are left for the runs
_RELAXED: Final = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class _EventPool:
    """One device's events. None is ever destroyed, and one that is still queued can be reused."""

    def __init__(self) -> None:
        self.made: list[Any] = []
        self.free: list[Any] = []

    def take(self, limit: int) -> Any:
        """Return an event, or None if so many are in use."""
        if len(self.made) - len(self.free) >= limit:
            return None
        try:
            return self.free.pop()
        except IndexError:
            self.made.append(event := torch.cuda.Event(enable_timing=True))
            return event


_pools: Final[dict[int, _EventPool]] = {}  # by the device's index
_is_forked = False  # from a process that had used CUDA, which a child then cannot


def _after_fork() -> None:
    global _is_forked
    for pool in _pools.values():
        _is_forked = True
        # Destroying an event calls CUDA, which would abort the child, even as it exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool.made))


forks.register(after_in_child=_after_fork)


@functools.cache
def _capture_mode_exchanger() -> Callable[[Any], int] | None:
    """Return the driver's function that sets this thread's capture mode, which PyTorch lacks."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return None if torch.version.hip else driver.cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        return None


def can_time(device: Any) -> bool:
    """Say whether events can time a device, and warn if not."""
    if device.type == "cuda" and not _is_forked and _capture_mode_exchanger() is not None:
        return True
    if device.type != "meta":
        warn("device_time needs NVIDIA's CUDA, so runs on %s hold launch time", device)
    return False


@contextmanager
def _reading_on(index: int) -> Iterator[None]:
    """Let this thread query a device's events, which would void a graph that another captures."""
    exchange, mode = _capture_mode_exchanger(), ctypes.c_int(_RELAXED)
    with torch.cuda.device(index):  # Or CUDA would make a context on the first device.
        torch.cuda.is_current_stream_capturing()  # This gives a new thread the device's context.
        if exchange is None or exchange(ctypes.pointer(mode)):
            raise RuntimeError("CUDA's driver refused to set the thread's capture mode")
        try:
            yield
        finally:
            exchange(ctypes.pointer(mode))


def _elapsed_ns(start: Any, end: Any) -> int:
    return round(float(start.elapsed_time(end)) * 1e6)


class EventTimer:
    """Puts a pair of events around one run on each of its devices, and around its jobs.

    Each goes on the stream that is current at the time. Only `read` raises for a fault of CUDA's.
    """

    def __init__(self) -> None:
        self._taken: list[tuple[_EventPool, Any]] = []
        self._starts: dict[int, Any] = {}  # by device
        self._ends: dict[int, Any] = {}
        self._jobs: dict[int, list[tuple[int, Any, Any]]] = {}  # each with its index and its pair
        self._times_jobs = True

    def start(self, devices: Collection[int]) -> bool:
        """Mark the run's start, and return whether that could be done."""
        self._starts = {index: self._record(index, _MAX_EVENTS) for index in devices}
        return None not in self._starts.values()

    def stop(self) -> bool:
        """Mark the run's end, and return whether that could be done."""
        self._ends = {index: self._record(index, _MAX_EVENTS) for index in self._starts}
        return None not in self._ends.values()

    def start_job(self, device: Any) -> Any:
        """Mark a job's start. Return what `stop_job` needs, or None if it is not timed."""
        if self._times_jobs and device.type == "cuda" and device.index in self._starts:
            return self._record(device.index, _MAX_EVENTS_FOR_JOBS)
        return None

    def stop_job(self, device: Any, start: Any, job_index: int) -> None:
        if (end := self._record(device.index, _MAX_EVENTS_FOR_JOBS)) is not None and job_index >= 0:
            self._jobs.setdefault(device.index, []).append((job_index, start, end))

    def _record(self, index: int, limit: int) -> Any:
        """Record an event, or return None. No job is then timed, so that all mean the same."""
        try:
            with torch.cuda.device(index):
                # In a capture the event would become part of the graph.
                if not (_is_forked or torch.cuda.is_current_stream_capturing()):
                    pool = _pools.get(index) or _pools.setdefault(index, _EventPool())
                    if (event := pool.take(limit)) is not None:
                        self._taken.append((pool, event))
                        event.record(torch.cuda.current_stream(index))
                        return event
                    warn("too many CUDA events are in use, so some spans hold launch time")
        except Exception:
            warn("a CUDA event could not be recorded", traceback=True)
        self._times_jobs = False
        return None

    def read(self) -> DeviceReading | None:
        jobs = self._jobs if self._times_jobs else {}
        for index, end in self._ends.items():
            with _reading_on(index):
                # A job may be on a stream of its own.
                events = (event for _, *pair in jobs.get(index, ()) for event in pair)
                if not (end.query() and all(event.query() for event in events)):
                    return None
        duration_ns, times = 0, {}
        for index, start in self._starts.items():
            with _reading_on(index):
                duration_ns = max(duration_ns, _elapsed_ns(start, self._ends[index]))
                for job_index, began, ended in jobs.get(index, ()):
                    rest_if_due()
                    began_ns = _elapsed_ns(start, began)
                    times[job_index] = began_ns, max(began_ns, _elapsed_ns(start, ended))
        return DeviceReading(duration_ns, times)

    def release(self) -> None:
        taken, self._taken = self._taken, []
        for pool, event in taken:
            pool.free.append(event)
