"""`DeviceRun`, a run that is judged and ended only once its device has finished its work."""

from typing import NamedTuple, Protocol

from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.jobs import Job
from otel_infer._model.shapes import InputShapes
from otel_infer._run.run import Run
from otel_infer._run.stage import ChildOutcome, Stage
from otel_infer._util.log import warn
from otel_infer._verdict.evidence import extended_to


class DeviceReading(NamedTuple):
    """A run's times on its device, in nanoseconds from when the device came to it."""

    duration_ns: int
    jobs: dict[int, tuple[int, int]]  # the start and end of each that was timed, by its index


class DeviceTimer(Protocol):
    """Has marked the start and the end of one run's work in a device's queue."""

    def read(self) -> DeviceReading | None:
        """Return the times, or None if the device is still working. It never waits."""

    def release(self) -> None:
        """Give back what it holds. It is not read again."""


class DeviceRun(Run):
    """A run whose caller goes on while the worker waits for the reading of a `DeviceTimer`.

    It lasts for the device's time, or for the host's if that is longer. If it gets no reading, it
    holds launch time and is not judged, since its model's baseline is of the device's times.
    """

    timer: DeviceTimer | None = None  # set by the adapter, once it has begun to time the run
    _is_deferred = _has_reading = _has_timed_jobs = _was_withheld = False

    @property
    def can_wait(self) -> bool:
        """Whether there is a worker to read a timer, with room for one more."""
        if not self._is_open or (worker := self._route.worker) is None:
            return False
        if not (has_room := worker.deferred.has_room) and len(worker.deferred):
            warn("too many runs await their device, so those of %r hold launch time", self.model)
        return has_room

    def index_of(self, job: Job) -> int:
        """Return the index of a job that `begin` has left open, or -1 if it is not recorded."""
        return self._get_recording().recorder.find(job)

    def _end(self, error: BaseException | None) -> None:
        if self._is_deferred:
            return
        # A failure does not wait, since its exception would keep the device's memory in use.
        if self.timer and self._is_open and error is None and self._process is ids.process_token:
            try:
                self._defer()
                return
            except Exception:
                warn("a run of %r could not wait for its device", self.model, traceback=True)
        self._conclude(error)

    def _defer(self) -> None:
        """Do all that belongs on the caller's thread, and leave the rest to the worker."""
        self._stop_clock(None)
        self._announce_end(None)
        self._leave_context()
        self._plan = None  # From here on, the C core leaves it alone.
        if self._in_stage:
            stage, role = self._in_stage
            role.shapes, self._was_withheld = self._shapes, self._is_withheld
            stage.on_child_end(self._as_child(role, {}, failed=False))
            stage.awaited.add(self)
        self._is_deferred = True
        if worker := self._route.worker:
            worker.defer(self)

    def _try_to_end(self, must_end: bool) -> bool:
        try:
            if reading := self.timer and self.timer.read():
                self._take(reading)
            elif must_end:
                warn("a run of %r holds launch time, as its device had not finished", self.model)
            else:
                return False
        except Exception:
            warn("the device's time for a run of %r could not be read", self.model, traceback=True)
        self._conclude(None)
        return True

    def _take(self, reading: DeviceReading) -> None:
        start_ns = self.start_ns
        self._set_attributes(
            {
                names.TIME_KIND: names.DEVICE_TIME,
                names.DEVICE_NS: reading.duration_ns,
                names.LAUNCH_NS: self.end_ns - start_ns,
            }
        )
        for index, (began_ns, ended_ns) in reading.jobs.items():
            self._get_recording().retime(index, start_ns + began_ns, ended_ns - began_ns)
        if self._counters is not None:
            self._counters = extended_to(self._counters, start_ns + reading.duration_ns)
        self._has_reading, self._has_timed_jobs = True, bool(reading.jobs)

    def _conclude(self, error: BaseException | None) -> None:
        timer, self.timer = self.timer, None
        try:
            if timer is not None:
                timer.release()
            if self._is_open and not self._has_reading:
                self.set_attribute(names.TIME_KIND, names.LAUNCH_TIME)
            super()._end(error)
        finally:
            if self._in_stage:
                self._in_stage[0].awaited.discard(self)

    def _judging_ns(self) -> int:
        return 0  # A worker judges it.

    def _find_verdict(self, shapes: InputShapes | None, failed: bool) -> None:
        if self._has_reading:
            super()._find_verdict(shapes, failed)
        if self._verdict is not None and self._has_timed_jobs:
            self._verdict.of_jobs = {}  # They describe the launches.

    def _announce_end(self, error: BaseException | None) -> None:
        if not self._is_deferred:
            super()._announce_end(error)

    def _tell_stage(self, stage: Stage, child: ChildOutcome) -> None:
        if self._is_deferred:
            stage.on_child_judged(child, self._was_withheld and not self._is_withheld)
        else:
            super()._tell_stage(stage, child)
