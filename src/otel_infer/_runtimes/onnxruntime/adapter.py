"""Instruments an InferenceSession, and reads its inputs' shapes for each way to run it."""

import functools
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Final

import numpy as np
import onnxruntime
import psutil

from otel_infer._adapters import Host, NativeCall, Options, TracedModel, open_run, subclassing
from otel_infer._model.shapes import Shape
from otel_infer._runtimes import versions
from otel_infer._runtimes.hooks import Kwargs, Method, instrument_new_objects
from otel_infer._runtimes.onnxruntime import layout
from otel_infer._runtimes.onnxruntime.hook import HOOK as HOOK
from otel_infer._runtimes.onnxruntime.jobs import RUNTIME, StepJobs
from otel_infer._util import forks
from otel_infer._util.log import warn

_InputShapes = dict[str, Shape] | None  # None if any of them cannot be told

_ORT_VALUES: Final = (onnxruntime.OrtValue, onnxruntime.capi.onnxruntime_pybind11_state.OrtValue)
_SHARED_OPTIONS: Final = "its nodes cannot be told from another run's, which shares its RunOptions"
_SUBCLASSED_OPTIONS: Final = "its RunOptions is of a subclass"

# The asynchronous calls under way, each with its RunOptions. Only those tell their nodes apart.
_pending_calls: Final[dict[NativeCall, object]] = {}
forks.register(after_in_child=_pending_calls.clear)


def accepts(target: object) -> bool:
    return isinstance(target, onnxruntime.InferenceSession)


def instrument(host: Host, session: Any, options: Options) -> None:
    options.reject_torch_options("ONNX Runtime sessions")
    if subclassing.is_instrumented_manually(session, options):
        return
    tracer = _InferenceSessionTracer(host, session, options)
    original = subclassing.original_class(session)

    def io_binding(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _track_shapes(original.io_binding(self, *args, **kwargs))

    def end_profiling(self: Any, *args: Any, **kwargs: Any) -> Any:
        tracer.is_profiling = False
        return original.end_profiling(self, *args, **kwargs)

    members: dict[str, Method] = {"io_binding": io_binding, "end_profiling": end_profiling}
    for name in _RUN_METHODS.keys() - {"run_async"}:
        members[name] = tracer.wrap_blocking(name, getattr(original, name))
    try:
        members["run_async"] = tracer.wrap_async(original.run_async)
    except ValueError:
        warn("%s.run_async is not traced: it takes no callback or run_options", original.__name__)
    session.__class__ = subclassing.traced_class(original, members, options)


uninstrument = subclassing.restore_class


def instrument_all(host: Host) -> Callable[[], None]:
    return instrument_new_objects(
        host, HOOK, onnxruntime.InferenceSession, instrument, "an ONNX Runtime session"
    )


def _default_name(host: Host, session: Any) -> str:
    source, provider = layout.source_of(session), session.get_providers()[0]
    if isinstance(source, str):
        return host.names.of_file(source, Path(source).stem or "onnx", provider)
    graph_name = session.get_modelmeta().graph_name or "onnx"
    return host.names.distinct((hash(source), provider), graph_name)


def _version(session: Any) -> str | None:
    source = layout.source_of(session)
    if isinstance(source, str):  # Large weights lie beside it, under one of these names.
        return versions.of_files(source, f"{source}.data", f"{source}_data")
    return versions.of_bytes(source) if source else None


@functools.cache
def _default_threads() -> int | None:
    """Return ONNX Runtime's default, which is the machine's cores whichever the process may use."""
    return psutil.cpu_count(logical=False)


class _Parameter:
    """Reads and replaces one argument of a method's call, however it was passed."""

    def __init__(self, method: Method, name: str) -> None:
        self._name = name
        self._position = list(inspect.signature(method).parameters).index(name)

    def get(self, args: Any, kwargs: Kwargs) -> Any:
        return args[self._position] if len(args) > self._position else kwargs.get(self._name)

    def replace(self, args: list[Any], kwargs: Kwargs, value: Any) -> None:
        if len(args) > self._position:
            args[self._position] = value
        else:
            kwargs[self._name] = value


class _InferenceSessionTracer:
    """Makes the traced methods of one session. It does not keep the session alive."""

    def __init__(self, host: Host, session: Any, options: Options) -> None:
        settings = session.get_session_options()
        self._model = TracedModel(
            host,
            options.name or _default_name(host, session),
            RUNTIME,
            version=options.version or _version(session),
            runtime_version=onnxruntime.__version__,
            threads=settings.intra_op_num_threads or _default_threads(),
            loaded=session,
            has_pool=True,
        )
        status = HOOK.status_or_warn(host.native_hooks)
        self._hook, self._offsets = status.module, status.layout
        self._jobs: Any = self._hook and StepJobs(self._hook)
        self._why_no_jobs = HOOK.why_no_jobs(status)
        self._required_inputs = [declared.name for declared in session.get_inputs()]
        inputs = (*session.get_inputs(), *session.get_overridable_initializers())
        self._input_names = frozenset(declared.name for declared in inputs)
        self.is_profiling = bool(settings.enable_profiling)

    def wrap_blocking(self, name: str, method: Method) -> Method:
        """Return the traced form of a method that returns once the model has run."""
        read_shapes = self._shape_reader(name, method)
        call = self._mark_profiled_runs(method) if self.is_profiling else method
        wrap = functools.partial(
            self._model.wrap,
            input_shapes=read_shapes,
            feed="input_feed" if name == "run" and read_shapes else None,
            input_names=self._required_inputs,
        )
        if self._hook is None:
            return wrap(call, why_no_jobs=self._why_no_jobs)
        record = functools.partial(self._hook.record, self._jobs.session, call)
        return wrap(method, call=record, jobs=self._jobs)

    def wrap_async(self, method: Method) -> Method:
        """Return the traced form of `run_async`, whose run ends in its callback."""
        options_parameter = _Parameter(method, "run_options")
        callback_parameter = _Parameter(method, "callback")
        read_shapes = self._shape_reader("run_async", method)

        @functools.wraps(method)
        def traced(*original_args: Any, **kwargs: Any) -> Any:
            if not callable(callback := callback_parameter.get(original_args, kwargs)):
                return method(*original_args, **kwargs)
            args, claims = list(original_args), list[object]()
            options = options_parameter.get(args, kwargs) or onnxruntime.RunOptions()
            is_plain = type(options) is onnxruntime.RunOptions  # The trial proves only its layout.
            call = self._model.native_call(
                read_shapes and functools.partial(read_shapes, *args, **kwargs),
                jobs=self._jobs,
                why_no_jobs=self._why_no_jobs or (None if is_plain else _SUBCLASSED_OPTIONS),
                target=args[0],
            )

            def end(error: BaseException | None) -> None:
                claims.clear()
                _pending_calls.pop(call, None)
                call.end(error)

            def done(outputs: Any, user_data: Any, error: str, kept_alive: object = options) -> Any:
                end(RuntimeError(error) if error else None)
                return callback(outputs, user_data, error)

            try:
                options_parameter.replace(args, kwargs, options)
                callback_parameter.replace(args, kwargs, done)
                call.begin()
                claims.append(self._claim(call, args[0], options))
                return method(*args, **kwargs)
            except BaseException as error:
                end(error)
                raise

        return traced

    def _claim(self, call: NativeCall, session: Any, options: object) -> object:
        """Have the hook record an asynchronous call, until the result is freed."""
        if self.is_profiling:
            call.run.mark_profiled()
        _pending_calls[call] = options
        sharing = [other for other, used in _pending_calls.copy().items() if used is options]
        if len(sharing) > 1 and call.buffer:
            warn("a run of %r has no job spans: %s", self._model.name, _SHARED_OPTIONS)
            for other in sharing:
                other.discard_jobs(_SHARED_OPTIONS)
        if not call.buffer:
            return None
        terminate = layout.address_of(options) + self._offsets.terminate
        claim = self._hook.claim(self._jobs.session, session, call.buffer, terminate)
        if isinstance(claim, str):
            call.discard_jobs(claim)
        return claim

    def _shape_reader(self, name: str, method: Method) -> Callable[..., _InputShapes] | None:
        """Return a function from the method's arguments to the inputs' shapes, if there is one."""
        read, parameter_names = _RUN_METHODS[name]
        is_stock = method is getattr(onnxruntime.InferenceSession, name)
        if not (is_stock and inspect.signature(method).parameters.keys() >= set(parameter_names)):
            return None  # A subclass's method, or a patch, may feed the model anything.
        parameters = [_Parameter(method, parameter) for parameter in parameter_names]
        input_names, symptoms = self._input_names, self._model.symptoms

        def read_shapes(*args: Any, **kwargs: Any) -> _InputShapes:
            inputs = [parameter.get(args, kwargs) for parameter in parameters]
            if read is _feed_shapes and type(feed := inputs[0]) is dict:
                symptoms.note_inputs({key: feed[key] for key in input_names if key in feed})
            return read(input_names, *inputs)

        return read_shapes

    def _mark_profiled_runs(self, method: Method) -> Method:
        """Wrap a method so that its runs say that the session's own profiler slows them."""

        @functools.wraps(method)
        def mark_and_call(*args: Any, **kwargs: Any) -> Any:
            if self.is_profiling and (run := open_run()) is not None:
                run.mark_profiled()
            return method(*args, **kwargs)

        return mark_and_call


class _ShapeTrackingBinding(onnxruntime.IOBinding):  # type: ignore[misc]
    """An IOBinding that remembers its inputs' shapes, which ONNX Runtime's cannot be asked for."""

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        super().bind_cpu_input(name, arr_on_cpu)
        self._otel_infer_shapes[name] = _shape_of(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_input(name, ortvalue)
        self._otel_infer_shapes[name] = _shape_of(ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        super().bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)
        self._otel_infer_shapes[name] = tuple(map(int, shape))

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self._otel_infer_shapes.clear()


def _track_shapes(binding: Any) -> Any:
    """Have a new IOBinding remember the shapes of its inputs, and return it."""
    if type(binding) is onnxruntime.IOBinding:
        binding._otel_infer_shapes = {}  # A copy shares them, as it does the native binding.
        binding.__class__ = _ShapeTrackingBinding
    return binding


def _shape_of(value: Any) -> Shape | None:
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    return tuple(value.shape()) if isinstance(value, _ORT_VALUES) and value.is_tensor() else None


def _exportable(input_names: frozenset[str], pairs: Iterable[tuple[str, Any]]) -> _InputShapes:
    """Return the shapes by name, if each is known and is that of an input that the model declares.

    Any other name is the caller's text, and is never exported.
    """
    shapes = dict(pairs)
    return shapes if None not in shapes.values() and input_names >= shapes.keys() else None


def _feed_shapes(input_names: frozenset[str], feed: Any) -> _InputShapes:
    return _exportable(input_names, zip(feed, map(_shape_of, feed.values()), strict=True))


def _vector_shapes(input_names: frozenset[str], feed_names: Any, feeds: Any) -> _InputShapes:
    return _exportable(input_names, zip(feed_names, map(_shape_of, feeds), strict=True))


def _binding_shapes(input_names: frozenset[str], binding: Any) -> _InputShapes:
    if type(binding) is not _ShapeTrackingBinding:
        return None
    return _exportable(input_names, binding._otel_infer_shapes.items())


# For each method that runs the model: what reads its inputs' shapes, and from which parameters.
_RUN_METHODS: Final[dict[str, tuple[Callable[..., _InputShapes], tuple[str, ...]]]] = {
    "run": (_feed_shapes, ("input_feed",)),
    "run_async": (_feed_shapes, ("input_feed",)),
    "run_with_iobinding": (_binding_shapes, ("iobinding",)),
    "run_with_ort_values": (_feed_shapes, ("input_dict_ort_values",)),
    "run_with_ortvaluevector": (_vector_shapes, ("feed_names", "feeds")),
}
