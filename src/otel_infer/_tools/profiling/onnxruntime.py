"""The loader for ONNX Runtime, which falls back on its profiler if there is no step hook."""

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
from otel_infer._runtimes.onnxruntime.jobs import RUNTIME
from otel_infer._tools.importers import onnxruntime_events
from otel_infer._tools.profiling.loading import (
    InputSpec,
    LoadedModel,
    LoadOptions,
    ProfileTask,
    model_errors,
    version_of,
)
from otel_infer._util.errors import ConfigurationError, ModelError
from otel_infer._util.log import logger, warn
from otel_infer._util.text import one_line
from otel_infer._util.threads import current_thread

_FATAL_ONLY: Final = 4  # Its errors reach us as exceptions; it need not print them too.
# A session's profiler holds 2 KB an event, stops at a million, and cannot be started again.
_MAX_EVENTS_PER_SESSION: Final = 200_000
_RUNS_IN_FIRST_SESSION: Final = 100
_CPU: Final = "CPUExecutionProvider"
_NUMPY_TYPES: Final = {"float": "float32", "double": "float64", "string": "str"}
_TENSOR_TYPE: Final = re.compile(r"(?:optional\()?(seq\()?tensor\((\w+)\)+")
_BFLOAT16: Final = 16  # in ONNX's TensorProto


def check(options: LoadOptions) -> dict[str, Any]:
    backend = ", ".join(_resolve_providers(options.providers))
    HOOK.status(options.native_hooks)
    return {names.BACKEND: backend}


def load(options: LoadOptions) -> LoadedModel:
    if not HOOK.status(options.native_hooks).problem:
        return describe(open_session(options), options)
    scratch = tempfile.TemporaryDirectory()  # It is deleted once nothing refers to it.
    session = open_session(options, Path(scratch.name))
    measure = partial(_measure_with_profiler, options, scratch, [session])
    inputs = _input_specs(session, options.path)
    return LoadedModel(None, inputs, partial(_bind, None), custom_measure=measure)


def describe(session: Any, options: LoadOptions) -> LoadedModel:
    return LoadedModel(session, _input_specs(session, options.path), partial(_bind, session))


def _resolve_providers(requested: Sequence[str]) -> list[str]:
    """Return the providers' full names, such as `CUDAExecutionProvider` for `cuda`."""
    available = onnxruntime.get_available_providers()
    by_key = {name.lower().removesuffix("executionprovider"): name for name in available}
    keys = [name.lower().removesuffix("executionprovider") for name in requested]
    if unknown := [key for key in keys if key not in by_key]:
        known = ", ".join(available)
        raise ConfigurationError(f"--provider {unknown[0]}: this ONNX Runtime has only {known}")
    return [by_key[key] for key in keys] or [_CPU]


def open_session(options: LoadOptions, profile_folder: Path | None = None) -> Any:
    """Make a session, which writes a profile in the folder if one is given."""
    settings, providers = onnxruntime.SessionOptions(), _resolve_providers(options.providers)
    if profile_folder is not None:
        settings.enable_profiling = True
        settings.profile_file_prefix = str(profile_folder / "profile")
    settings.log_severity_level = _FATAL_ONLY
    if options.threads is not None:
        settings.intra_op_num_threads = options.threads
    with model_errors(f"cannot load {options.path}"):
        for library in options.libraries:
            settings.register_custom_ops_library(str(library.absolute()))
        # Left to fall back, it would quietly measure the CPU instead.
        session = onnxruntime.InferenceSession(
            str(options.path), settings, providers=providers, enable_fallback=False
        )
    for provider in providers:
        if provider not in session.get_providers():
            raise ModelError(f"cannot load {options.path}: {provider} failed to start")
    return session


def _input_specs(session: Any, path: Path) -> Iterator[InputSpec]:
    """Describe the inputs. A sequence is one array, whose first dimension is its length."""
    in_file = {} if all(arg.shape for arg in session.get_inputs()) else _shapes_in_file(path)
    for arg in session.get_inputs():
        match = _TENSOR_TYPE.fullmatch(arg.type)
        dtype = _NUMPY_TYPES.get(match[2], match[2]) if match else arg.type
        shape = arg.shape or in_file.get(arg.name)
        if match and match[1]:
            shape = None if shape is None else [None, *shape]
        yield InputSpec(arg.name, dtype, shape, optional=arg.type.startswith("optional"))


def _shapes_in_file(path: Path) -> dict[str, list[int | str | None]]:
    """Read the inputs' shapes from the ONNX file.

    A session gives the same empty shape for a scalar, for any rank, and for a sequence.
    """
    try:
        import onnx

        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except Exception:  # It is in ONNX Runtime's own format, or the package is missing.
        return {}
    shapes = {}
    for value in graph.input:
        type_proto = value.type
        while (inner := type_proto.WhichOneof("value")) in ("optional_type", "sequence_type"):
            type_proto = getattr(type_proto, inner).elem_type
        if type_proto.tensor_type.HasField("shape"):
            dims = type_proto.tensor_type.shape.dim
            shapes[value.name] = [d.dim_value or d.dim_param or None for d in dims]
    return shapes


def _bind(session: Any, arrays: Mapping[str, Any]) -> Callable[[], object]:
    """Return a function that runs the session once on these arrays."""
    types = {arg.name: arg.type for arg in session.get_inputs()}
    feeds = {name: _to_feed(array, types[name]) for name, array in arrays.items()}
    if not any("bfloat16" in arg.type for arg in session.get_outputs()):
        return lambda: session.run(None, feeds)
    # `run` cannot turn such an output into an array.
    if any("seq(" in types[name] or "string" in types[name] for name in feeds):
        raise ConfigurationError("ONNX Runtime cannot give bfloat16 for sequences or strings")
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy
    values = {name: wrap(v) if isinstance(v, np.ndarray) else v for name, v in feeds.items()}
    return lambda: session.run_with_ort_values(None, values)


def _to_feed(array: Any, onnx_type: str) -> Any:
    if "seq(" in onnx_type:
        return [np.asarray(part) for part in np.atleast_1d(array)]
    if "bfloat16" in onnx_type:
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


def _timed_jobs(
    run: Any, profiled: onnxruntime_events.ProfiledRun, origin_unix_ns: int
) -> TimedJobs:
    """Put a run's nodes on its clock, as jobs. `origin_unix_ns` is the profile's time zero."""
    last_end = max(profiled.end, profiled.nodes[-1][1])
    earliest, latest = run.start_ns - profiled.start, run.end_ns - last_end
    if not earliest <= (origin := origin_unix_ns - run.wall_offset_ns) <= latest:
        origin = earliest  # ONNX Runtime does far less before its clock starts than after.
        run.set_attribute(names.ESTIMATED_START, True)
    indices: dict[int, int] = {}  # of the threads, in the order of their first nodes
    entries = b"".join(
        ENTRY.pack(origin + start, origin + end, parent, indices.setdefault(tid, len(indices)))
        for start, end, tid, _, parent in profiled.nodes
    )
    caller = {profiled.thread_id: current_thread()}
    threads = [caller.get(tid) or onnxruntime_events.thread_named(tid) for tid in indices]
    return TimedJobs([node[3] for node in profiled.nodes], entries, threads)


class _SessionProfile:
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
        for (run, jobs), profile in zip(self._runs, measured, strict=False):
            if profile.nodes:
                jobs.timed = _timed_jobs(run, profile, origin)
                if error is not None and run is self._runs[-1][0]:
                    jobs.timed.failures = dict.fromkeys(profile.failed_nodes(error_message(error)))
        return max(1, len(events) // max(1, len(profiled)))

    def _take_events(self) -> list[onnxruntime_events.ProfileEvent]:
        path = Path(self._session.end_profiling())
        try:
            events = onnxruntime_events.decode(path.read_bytes())
            path.unlink()
        except (OSError, ValueError) as error:
            warn("ONNX Runtime's profile cannot be read, so runs have no jobs: %s", one_line(error))
            return []
        return events


def _measure_with_profiler(
    options: LoadOptions,
    scratch: tempfile.TemporaryDirectory[str],
    unused_sessions: list[Any],
    feeds: Mapping[str, Any],
    task: ProfileTask,
) -> None:
    """Measure in batches, with a new session for each, since a profiler's room is limited."""
    why = HOOK.status(options.native_hooks).problem
    logger.warning("these times include the profiler's work, for want of the step hook: %s", why)
    model = TracedModel(
        task.telemetry.host(task.attributes),
        task.name,
        RUNTIME,
        version=version_of(options.path),
        runtime_version=onnxruntime.__version__,
        threads=options.threads,
    )
    reader = onnxruntime_events.ProfileReader()
    remaining, batch = task.runs, _RUNS_IN_FIRST_SESSION
    while batch := min(batch, remaining):
        if not unused_sessions:
            with task.telemetry.load(task.name, runtime=RUNTIME, attributes=task.attributes):
                unused_sessions.append(open_session(options, Path(scratch.name)))
        session, remaining = unused_sessions.pop(), remaining - batch
        call, runs = _bind(session, feeds), _SessionProfile(model, session, reader)
        unmeasured = task.warm_up(call)
        with task.telemetry.exports_paused():
            try:
                for _ in range(batch):
                    runs.measure(call, lambda: {name: a.shape for name, a in feeds.items()})
                    task.on_run()
            finally:
                events_per_run = runs.end(unmeasured, sys.exception())
        batch = max(1, _MAX_EVENTS_PER_SESSION // events_per_run - task.warmup)
