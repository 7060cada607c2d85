"""Measures a session under its own profiler, for `otel-infer profile` where there is no hook."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from otel_infer._adapters import JobSource, RunTimes, TimedJobs, TracedModel, error_message
from otel_infer._model import attributes as names
from otel_infer._model.records import ENTRY
from otel_infer._runtimes.onnxruntime import profile
from otel_infer._util.log import warn
from otel_infer._util.text import one_line
from otel_infer._util.threads import current_thread


class _ProfiledJobs(JobSource):
    """The jobs of one run, which are known once the session's profile has been read."""

    late = True
    has_buffer = False
    timed: TimedJobs | None = None

    def read(self, buffer: object, run: RunTimes, runtime: str, run_failed: bool) -> TimedJobs:
        return self.timed or TimedJobs()


def _place(run: Any, profiled: profile.ProfiledRun, origin_unix_ns: int) -> TimedJobs:
    """`origin_unix_ns` is the zero of the profile's clock."""
    last_end = max(profiled.end, profiled.nodes[-1][1])
    earliest, latest = run.start_ns - profiled.start, run.end_ns - last_end
    if not earliest <= (origin := origin_unix_ns - run.wall_offset_ns) <= latest:
        origin = earliest  # ONNX Runtime does far less before its clock starts than after.
        run.set_attribute(names.ESTIMATED_START, True)
    places = {id: n for n, id in enumerate(dict.fromkeys(node[2] for node in profiled.nodes))}
    entries = b"".join(
        ENTRY.pack(origin + start, origin + end, parent, places[thread_id])
        for start, end, thread_id, _, parent in profiled.nodes
    )
    own = current_thread()
    threads = [own if id == profiled.thread_id else profile.thread_named(id) for id in places]
    return TimedJobs([node[3] for node in profiled.nodes], entries, threads)


class SessionProfile:
    """Makes runs of a session that has `enable_profiling`. Deliver none of them before `end`."""

    def __init__(self, model: TracedModel, session: Any, reader: profile.ProfileReader) -> None:
        self._model, self._session, self._reader = model, session, reader
        self._runs: list[tuple[Any, _ProfiledJobs]] = []

    def measure(self, call: Callable[[], object], shapes: Callable[[], Mapping[str, Any]]) -> None:
        with self._model.run(shapes, jobs=(jobs := _ProfiledJobs())) as run:
            self._runs.append((run, jobs))
            run.mark_profiled()
            call()

    def end(self, unmeasured: int, error: BaseException | None) -> int:
        """Give the runs their jobs, and return how many events a run makes.

        `unmeasured` runs came before them, and `error` is that of the last one.
        """
        origin, events = self._session.get_profiling_start_time_ns(), self._take_events()
        profiled = self._reader.runs(events)
        measured = profiled[unmeasured:]
        if (lost := len(self._runs) - (error is not None) - len(measured)) > 0:
            warn("ONNX Runtime's profiler filled up: %d runs have no jobs", lost)
        for (run, jobs), one in zip(self._runs, measured, strict=False):
            if one.nodes:
                jobs.timed = _place(run, one, origin)
                if error is not None and run is self._runs[-1][0]:
                    jobs.timed.failures = dict.fromkeys(one.failed_nodes(error_message(error)))
        return max(1, len(events) // max(1, len(profiled)))

    def _take_events(self) -> list[profile.Event]:
        path = Path(self._session.end_profiling())
        try:
            events = profile.decode(path.read_bytes())
            path.unlink()
        except (OSError, ValueError) as error:
            warn("ONNX Runtime's profile cannot be read, so runs have no jobs: %s", one_line(error))
            return []
        return events
