"""Runs a model many times for `otel-infer profile`.

Runs are finished in batches, so that exporting one does not compete with measuring the next.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final

import onnxruntime

from otel_infer._adapters import Run
from otel_infer._runtimes.onnxruntime import feeding, profile, signatures
from otel_infer._runtimes.onnxruntime.access import Switch
from otel_infer._runtimes.onnxruntime.model_file import ModelFile
from otel_infer._runtimes.onnxruntime.nodes import Nodes, Recorded
from otel_infer._runtimes.onnxruntime.placing import place_nodes
from otel_infer._runtimes.onnxruntime.private_api import StepHook
from otel_infer._runtimes.onnxruntime.run_profiles import RunProfiler
from otel_infer._util.errors import ModelError
from otel_infer._util.log import warn
from otel_infer._util.text import one_line

# The first batch tells how many nodes a run has.
_NODES_A_BATCH: Final = 200_000
_RUNS_IN_FIRST_BATCH: Final = 100
_MOST_NODES_PROFILED: Final = 90_000  # The profile of more would be too large to read.


@dataclass(frozen=True, slots=True)
class Plan:
    model: ModelFile
    feeds: Mapping[str, Any]
    warmup: int
    new_run: Callable[[], Run]
    on_run: Callable[[], None]
    wait_for_export: Callable[[], None]

    def warm_up(self, session: Any) -> int:
        """Returns how many runs succeeded. A failure is left for a measured run to show."""
        call = feeding.runner(session, self.feeds)
        for done in range(self.warmup):
            try:
                call(None)
            except Exception:
                return done
        return self.warmup

    def time(
        self,
        call: Callable[[Any], object],
        options: Any = None,
        watch: Callable[[Run], None] = lambda run: None,
    ) -> tuple[Run, BaseException | None]:
        """One run, stopped but not finished."""
        run = self.new_run()
        run.shapes = signatures.of_feed(self.feeds)
        run.prepare()
        watch(run)
        run.start()
        try:
            call(options)
        except (Exception, KeyboardInterrupt) as error:
            run.stop(error)
            return run, error
        run.stop(None)
        self.on_run()
        return run, None

    def raise_if(self, failure: BaseException | None) -> None:
        if isinstance(failure, Exception):
            raise ModelError(f"{self.model.path} failed to run: {one_line(failure)}") from failure
        if failure is not None:
            raise failure


def measure_hooked(plan: Plan, session: Any, count: int, hook: StepHook, switch: Switch) -> None:
    """Raises ModelError at the first run that fails, having recorded it."""
    nodes, options = Nodes(hook, session, plan.model.name), onnxruntime.RunOptions()
    signature, has_learned = signatures.of_feed(plan.feeds), False
    call = feeding.runner(session, plan.feeds)
    plan.warm_up(session)
    while count:
        batch: list[tuple[Run, Recorded, BaseException | None]] = []
        held, failure = 0, None
        while count and held < _NODES_A_BATCH and failure is None:
            tap = nodes.tap(options, blocking=True)
            watch = partial(
                Run.watch_buffer, buffer=tap.buffer, name_of=nodes.name_of, needs_gil=False
            )
            run, failure = plan.time(call, options, watch)
            held += (node_count := tap.close()) + 1
            batch.append((run, tap.read(), failure))
            count -= 1
        is_wanted = not (has_learned or isinstance(failure, KeyboardInterrupt))
        if is_wanted and node_count <= _MOST_NODES_PROFILED:
            _learn_shapes(plan, call, nodes, RunProfiler(plan.model.name, switch))
        has_learned = True
        for run, recorded, error in batch:
            recorded.give_to(run, nodes.jobs(signature, recorded), error)
            run.finish()
        plan.raise_if(failure)
        plan.wait_for_export()


def _learn_shapes(
    plan: Plan, call: Callable[[Any], object], nodes: Nodes, profiler: RunProfiler
) -> None:
    """From one more run, which is not measured. It comes late, so that it warms nothing up."""
    options = onnxruntime.RunOptions()
    if (written := profiler.start(options)) is None:
        return
    tap = nodes.tap(options, blocking=True)
    try:
        with suppress(Exception):  # A measured run has failed in the same way.
            call(options)
    finally:
        written.stop(borrowed=False)
        profiled = profiler.take(written, sys.maxsize, wanted=True, succeeded=True)
    nodes.learn(signatures.of_feed(plan.feeds), tap.read(), profiled, same_values=True)


def measure_profiled(plan: Plan, session: Any, count: int, reload: Callable[[], Any]) -> None:
    """The same without the hook, under the session's own profiler.

    That holds 2 KB an event, stops at a million, and cannot be restarted. So each batch takes a
    session of its own.
    """
    reader, batch = profile.ProfileReader(), min(count, _RUNS_IN_FIRST_BATCH)
    while True:
        events_a_run = _profile_batch(plan, session, batch, reader)
        count -= batch
        if not count:
            return
        plan.wait_for_export()
        batch = min(count, max(1, _NODES_A_BATCH // events_a_run - plan.warmup))
        session = reload()


def _profile_batch(plan: Plan, session: Any, count: int, reader: profile.ProfileReader) -> int:
    """Returns the number of events that a run makes."""
    call, warm = feeding.runner(session, plan.feeds), plan.warm_up(session)
    runs: list[Run] = []
    failure = None
    while len(runs) < count and failure is None:
        run, failure = plan.time(call)
        run.mark_profiled()
        runs.append(run)

    origin = session.get_profiling_start_time_ns()
    events = _take_events(session)
    profiled = reader.runs(events)
    succeeded = len(runs) - (failure is not None)
    failed_warmup = warm < plan.warmup and len(profiled) > warm + succeeded
    measured = profiled[warm + failed_warmup :]
    if len(measured) < succeeded:
        warn("ONNX Runtime's profiler filled up: %d runs have no jobs", succeeded - len(measured))
    for index, run in enumerate(runs):
        error = failure if index == succeeded else None
        place_nodes(run, measured[index] if index < len(measured) else None, origin, error)
        run.finish()
    plan.raise_if(failure)
    return max(1, len(events) // max(1, len(profiled)))


def _take_events(session: Any) -> list[profile.Event]:
    path = Path(session.end_profiling())
    try:
        events = profile.decode(path.read_bytes())
        path.unlink()
    except (OSError, ValueError) as error:
        warn("ONNX Runtime's profile cannot be read, so runs have no jobs: %s", one_line(error))
        return []
    return events
