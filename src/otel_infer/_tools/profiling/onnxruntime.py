"""Loads and feeds an ONNX Runtime session, and measures it by its profiler if there is no hook."""

import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np
import onnxruntime

from otel_infer._adapters import JobSource, RunTimes, TimedJobs, TracedModel, error_message
from otel_infer._model import attributes as names
from otel_infer._model.records import ENTRY
from otel_infer._runtimes.onnxruntime.adapter import HOOK
from otel_infer._runtimes.onnxruntime.nodes import RUNTIME
from otel_infer._tools.importers import onnxruntime_events
from otel_infer._tools.profiling.loading import Declared, Loaded, LoadOptions, Task
from otel_infer._util.errors import ConfigurationError, ModelError
from otel_infer._util.log import logger, warn
from otel_infer._util.text import one_line
from otel_infer._util.threads import current_thread

_FATAL_ONLY: Final = 4  # Its errors reach us as exceptions; it need not print them too.
# A session's profiler holds 2 KB an event, stops at a million, and cannot be started again.
_EVENTS_A_SESSION: Final = 200_000
_RUNS_IN_FIRST_SESSION: Final = 100
_CPU: Final = "CPUExecutionProvider"
_NAMES: Final = {"float": "float32", "double": "float64", "string": "str"}
_TENSORS: Final = re.compile(r"(?:optional\()?(seq\()?tensor\((\w+)\)+")
_BFLOAT16: Final = 16  # in ONNX's TensorProto


def check(options: LoadOptions) -> dict[str, Any]:
    backend = ", ".join(resolve_providers(options.providers))
    HOOK.status(options.native_hooks)
    return {names.BACKEND: backend}


def load(options: LoadOptions) -> Loaded:
    # It is deleted once nothing refers to it.
    scratch = HOOK.status(options.native_hooks).problem and tempfile.TemporaryDirectory()
    session = open_session(options, Path(scratch.name) if scratch else None)
    inputs = declared_inputs(session, options.path)
    if not scratch:
        return Loaded(session, inputs, partial(runner, session))
    measure = partial(_measure_profiled, options, scratch, [session])
    return Loaded(None, inputs, partial(runner, None), own_measure=measure)


def resolve_providers(asked: Sequence[str]) -> list[str]:
    """Takes `cuda` for `CUDAExecutionProvider`."""
    available = onnxruntime.get_available_providers()
    by_word = {name.lower().removesuffix("executionprovider"): name for name in available}
    try:
        return [by_word[name.lower().removesuffix("executionprovider")] for name in asked] or [_CPU]
    except KeyError as missing:
        raise ConfigurationError(
            f"--provider {missing.args[0]}: this ONNX Runtime has only {', '.join(available)}"
        ) from None


def open_session(options: LoadOptions, profile_folder: Path | None = None) -> Any:
    """With a folder, the session profiles itself."""
    settings, providers = onnxruntime.SessionOptions(), resolve_providers(options.providers)
    if profile_folder is not None:
        settings.enable_profiling = True
        settings.profile_file_prefix = str(profile_folder / "profile")
    settings.log_severity_level = _FATAL_ONLY
    if options.threads is not None:
        settings.intra_op_num_threads = options.threads
    try:
        for library in options.libraries:
            settings.register_custom_ops_library(str(library.absolute()))
        # Left to fall back, it would quietly measure the CPU instead.
        session = onnxruntime.InferenceSession(
            str(options.path), settings, providers=providers, enable_fallback=False
        )
    except Exception as error:
        raise ModelError(f"cannot load {options.path}: {one_line(error)}") from error
    for provider in providers:
        if provider not in session.get_providers():
            raise ModelError(f"cannot load {options.path}: {provider} failed to start")
    return session


def declared_inputs(session: Any, path: Path) -> Iterator[Declared]:
    """A sequence is taken as one array, whose first dimension is the sequence's length."""
    unclear = [one.name for one in session.get_inputs() if not one.shape]
    in_file = _shapes_in_file(path, unclear) if unclear else {}
    for one in session.get_inputs():
        found = _TENSORS.fullmatch(one.type)
        kind = _NAMES.get(found[2], found[2]) if found else one.type
        shape = one.shape or in_file.get(one.name)
        if found and found[1]:
            shape = None if shape is None else [None, *shape]
        yield Declared(one.name, kind, shape, optional=one.type.startswith("optional"))


def _shapes_in_file(path: Path, inputs: list[str]) -> dict[str, list[int | str | None]]:
    """A session gives an empty shape for a scalar, for any rank, and for a sequence."""
    try:
        import onnx

        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except Exception:  # It is in ONNX Runtime's own format, or the package is missing.
        return {}
    shapes = {}
    for one in (one for one in graph.input if one.name in inputs):
        kind = one.type
        while (inner := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
            kind = getattr(kind, inner).elem_type
        if kind.tensor_type.HasField("shape"):
            dims = kind.tensor_type.shape.dim
            shapes[one.name] = [d.dim_value or d.dim_param or None for d in dims]
    return shapes


def runner(session: Any, arrays: Mapping[str, Any]) -> Callable[[], object]:
    """What runs the session once on these."""
    types = {one.name: one.type for one in session.get_inputs()}
    feeds = {name: _as_fed(array, types[name]) for name, array in arrays.items()}
    if not any("bfloat16" in one.type for one in session.get_outputs()):
        return lambda: session.run(None, feeds)
    # `run` cannot turn such an output into an array.
    if any("seq(" in types[name] or "string" in types[name] for name in feeds):
        raise ConfigurationError("ONNX Runtime cannot give bfloat16 for sequences or strings")
    values = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(fed) if isinstance(fed, np.ndarray) else fed
        for name, fed in feeds.items()
    }
    return lambda: session.run_with_ort_values(None, values)


def _as_fed(array: Any, kind: str) -> Any:
    if "seq(" in kind:
        return [np.asarray(part) for part in np.atleast_1d(array)]
    if "bfloat16" in kind:
        halves = np.asarray(array.view(np.uint32) >> 16, np.uint16, order="C")
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(halves, _BFLOAT16)
    return array


class _ProfiledJobs(JobSource):
    """The jobs of one run, which are known once the session's profile has been read."""

    late = True
    has_buffer = False
    timed: TimedJobs | None = None

    def read(self, buffer: object, run: RunTimes, runtime: str, run_failed: bool) -> TimedJobs:
        return self.timed or TimedJobs()


def _place(run: Any, profiled: onnxruntime_events.ProfiledRun, origin_unix_ns: int) -> TimedJobs:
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
    threads = [
        own if id == profiled.thread_id else onnxruntime_events.thread_named(id) for id in places
    ]
    return TimedJobs([node[3] for node in profiled.nodes], entries, threads)


class SessionProfile:
    """Makes runs of a session that has `enable_profiling`. Deliver none of them before `end`."""

    def __init__(
        self, model: TracedModel, session: Any, reader: onnxruntime_events.ProfileReader
    ) -> None:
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

    def _take_events(self) -> list[onnxruntime_events.Event]:
        path = Path(self._session.end_profiling())
        try:
            events = onnxruntime_events.decode(path.read_bytes())
            path.unlink()
        except (OSError, ValueError) as error:
            warn("ONNX Runtime's profile cannot be read, so runs have no jobs: %s", one_line(error))
            return []
        return events


def _measure_profiled(
    options: LoadOptions,
    scratch: tempfile.TemporaryDirectory[str],
    unused_sessions: list[Any],
    feeds: Mapping[str, Any],
    task: Task,
) -> None:
    why = HOOK.status(options.native_hooks).problem
    logger.warning("these times include the profiler's work, for want of the step hook: %s", why)
    model, reader = TracedModel(task.host, task.name, RUNTIME), onnxruntime_events.ProfileReader()
    left, batch = task.runs, _RUNS_IN_FIRST_SESSION
    while batch := min(batch, left):
        if not unused_sessions:
            with task.telemetry.load(task.name, runtime=RUNTIME, attributes=task.attributes):
                unused_sessions.append(open_session(options, Path(scratch.name)))
        session, left = unused_sessions.pop(), left - batch
        call, runs = runner(session, feeds), SessionProfile(model, session, reader)
        unmeasured = task.warm_up(call)
        with task.telemetry.held():
            try:
                for _ in range(batch):
                    runs.measure(call, lambda: {key: one.shape for key, one in feeds.items()})
                    task.on_run()
            finally:
                events_a_run = runs.end(unmeasured, sys.exception())
        batch = max(1, _EVENTS_A_SESSION // events_a_run - task.warmup)
