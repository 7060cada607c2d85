"""Instruments an InferenceSession."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import onnxruntime

from otel_infer._adapters import (
    Host,
    NativeCall,
    Options,
    TracedModel,
    native,
    open_run,
    subclassing,
)
from otel_infer._runtimes.hooks import NativeHook, run_trial
from otel_infer._runtimes.onnxruntime import layout, shapes
from otel_infer._runtimes.onnxruntime.nodes import RUNTIME, Nodes
from otel_infer._util import forks
from otel_infer._util.log import warn

# For each method that runs the model: how to tell its inputs' shapes, and from which arguments.
_METHODS: Final[dict[str, tuple[Callable[..., shapes.Shapes], tuple[str, ...]]]] = {
    "run": (shapes.of_feed, ("input_feed",)),
    "run_async": (shapes.of_feed, ("input_feed",)),
    "run_with_iobinding": (shapes.of_binding, ("iobinding",)),
    "run_with_ort_values": (shapes.of_feed, ("input_dict_ort_values",)),
    "run_with_ortvaluevector": (shapes.of_vector, ("feed_names", "feeds")),
}
_SHARED_OPTIONS: Final = "its nodes cannot be told from another run's, which shares its RunOptions"
_ODD_OPTIONS: Final = "its RunOptions is of a subclass"
_Method = Callable[..., Any]

# The asynchronous calls under way, with their options. Only those tell their nodes apart.
_under_way: Final[dict[NativeCall, object]] = {}

forks.register(after_in_child=_under_way.clear)


_TRIAL: Final = Path(__file__).with_name("trial.py")


def _install_hook(module: Any) -> layout.Offsets:
    quiet = {"ORT_DISABLE_TELEMETRY": "1"}
    offsets = layout.Offsets(*run_trial(_TRIAL, onnxruntime, [layout, native, module], (), quiet))
    layout.install(module, native.API, onnxruntime, offsets)
    return offsets


HOOK: Final = NativeHook(
    "ONNX Runtime", "step hook", onnxruntime.__version__, f"{__package__}._step_hook", _install_hook
)


class _Argument:
    """Reads and replaces one argument of a method's call, however it was passed."""

    def __init__(self, method: _Method, name: str) -> None:
        self._name, self._position = name, list(inspect.signature(method).parameters).index(name)

    def get(self, given: Any, keywords: dict[str, Any]) -> Any:
        return given[self._position] if len(given) > self._position else keywords.get(self._name)

    def replace(self, given: list[Any], keywords: dict[str, Any], value: Any) -> None:
        if len(given) > self._position:
            given[self._position] = value
        else:
            keywords[self._name] = value


class _Tracing:
    """Makes the traced methods of one session, which it does not hold."""

    def __init__(self, host: Host, session: Any, name: str) -> None:
        self._model = TracedModel(host, name, RUNTIME)
        status = HOOK.status_or_warn(host.native_hooks)
        self._hook, self._offsets = status.module, status.layout
        self._jobs: Any = self._hook and Nodes(self._hook)
        self._why_no_jobs = HOOK.why_no_jobs(status)
        declared = (*session.get_inputs(), *session.get_overridable_initializers())
        self._inputs = frozenset(one.name for one in declared)
        self.is_profiling = bool(session.get_session_options().enable_profiling)

    def blocking(self, name: str, method: _Method) -> _Method:
        find_shapes, call = self._shapes_finder(name, method), self._marking_if_profiled(method)
        if self._hook is not None:
            call = functools.partial(self._hook.record, self._jobs.session, call)
        return self._model.wrap(
            method if self._hook else call,
            find_shapes,
            call=call if self._hook else None,
            feed="input_feed" if name == "run" and find_shapes else None,
            input_names=self._inputs,
            jobs=self._jobs,
            why_no_jobs=self._why_no_jobs,
        )

    def asynchronous(self, method: _Method) -> _Method:
        options, callback = _Argument(method, "run_options"), _Argument(method, "callback")
        find_shapes = self._shapes_finder("run_async", method)

        @functools.wraps(method)
        def traced(*arguments: Any, **keywords: Any) -> Any:
            if not callable(theirs := callback.get(arguments, keywords)):
                return method(*arguments, **keywords)
            given, claims = list(arguments), list[object]()
            own = options.get(given, keywords) or onnxruntime.RunOptions()
            is_plain = type(own) is onnxruntime.RunOptions  # The layout is proven only for that.
            call = self._model.native_call(
                find_shapes and functools.partial(find_shapes, *given, **keywords),
                jobs=self._jobs,
                why_no_jobs=self._why_no_jobs or (None if is_plain else _ODD_OPTIONS),
                target=given[0],
            )

            def end(error: BaseException | None) -> None:
                claims.clear()
                _under_way.pop(call, None)
                call.end(error)

            def done(outputs: Any, user_data: Any, message: str, kept_alive: object = own) -> Any:
                end(RuntimeError(message) if message else None)
                return theirs(outputs, user_data, message)

            try:
                options.replace(given, keywords, own)
                callback.replace(given, keywords, done)
                call.begin()
                claims.append(self._claim(call, given[0], own))
                return method(*given, **keywords)
            except BaseException as error:
                end(error)
                raise

        return traced

    def _claim(self, call: NativeCall, session: Any, options: object) -> object:
        """Have the hook record an asynchronous call, until the result is freed."""
        if self.is_profiling:
            call.run.mark_profiled()
        _under_way[call] = options
        sharing = [other for other, its in _under_way.copy().items() if its is options]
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

    def _shapes_finder(self, name: str, method: _Method) -> Callable[..., shapes.Shapes] | None:
        read, names = _METHODS[name]
        is_usual = method is getattr(onnxruntime.InferenceSession, name)
        if not (is_usual and inspect.signature(method).parameters.keys() >= set(names)):
            return None  # A subclass's method, or a patch, may feed the model anything.
        arguments, inputs = [_Argument(method, one) for one in names], self._inputs
        return lambda *given, **named: read(inputs, *[one.get(given, named) for one in arguments])

    def _marking_if_profiled(self, method: _Method) -> _Method:
        @functools.wraps(method)
        def marking(*given: Any, **keywords: Any) -> Any:
            if self.is_profiling and (run := open_run()) is not None:
                run.mark_profiled()
            return method(*given, **keywords)

        return marking if self.is_profiling else method


def _name(host: Host, session: Any) -> str:
    source, provider = layout.source_of(session), session.get_providers()[0]
    if isinstance(source, str):
        return host.names.of_file(source, (Path(source).stem or "onnx"), provider)
    usual = session.get_modelmeta().graph_name or "onnx"
    return host.names.distinct((hash(source), provider), usual)


def accepts(target: object) -> bool:
    return isinstance(target, onnxruntime.InferenceSession)


def instrument(host: Host, session: Any, options: Options) -> None:
    options.refuse_those_for_modules("ONNX Runtime sessions")
    if subclassing.is_instrumented_manually(session, options):
        return
    tracing = _Tracing(host, session, options.name or _name(host, session))
    original = subclassing.original_class(session)

    def io_binding(self: Any, *given: Any, **keywords: Any) -> Any:
        return shapes.noting_shapes(original.io_binding(self, *given, **keywords))

    def end_profiling(self: Any, *given: Any, **keywords: Any) -> Any:
        tracing.is_profiling = False
        return original.end_profiling(self, *given, **keywords)

    members: dict[str, _Method] = {"io_binding": io_binding, "end_profiling": end_profiling}
    for name in _METHODS.keys() - {"run_async"}:
        members[name] = tracing.blocking(name, getattr(original, name))
    try:
        members["run_async"] = tracing.asynchronous(original.run_async)
    except ValueError:
        warn("%s.run_async is not traced: it takes no callback or run_options", original.__name__)
    session.__class__ = subclassing.traced_class(original, members, options)


uninstrument = subclassing.restore_class


def instrument_all(host: Host) -> Callable[[], None]:
    HOOK.status(host.native_hooks)  # Now, or a request that loads a model would wait for it.
    return subclassing.after_each_init(
        onnxruntime.InferenceSession,
        lambda session: instrument(host, session, Options(automatic=True)),
        "an ONNX Runtime session",
    )
