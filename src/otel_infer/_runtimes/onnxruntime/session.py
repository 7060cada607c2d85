"""Instruments an InferenceSession, by giving it a subclass of its own class.

Methods set on the instance would hold it in a cycle, and so keep a replaced model in memory.
"""

import copyreg
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import onnxruntime

from otel_infer._log import logger, warn
from otel_infer._runtimes.onnxruntime import scratch
from otel_infer._runtimes.onnxruntime.calls import AsyncCall, Call, TracedModel
from otel_infer._runtimes.onnxruntime.switch import find_switch
from otel_infer._telemetry import Telemetry
from otel_infer._text import encodable

_BLOCKING_METHODS: Final = ("run", "run_with_iobinding", "run_with_ort_values")
_ORIGINAL_CLASS: Final = "_otel_infer_original_class"
_Method = Callable[..., Any]
_Given = tuple[Any, ...]


class _Argument:
    """Reads and replaces one argument of a method's call, however it was passed."""

    def __init__(self, method: _Method, name: str) -> None:
        self._name = name
        self._position = list(inspect.signature(method).parameters).index(name) - 1

    def get(self, given: _Given, keywords: dict[str, Any]) -> Any:
        return given[self._position] if len(given) > self._position else keywords.get(self._name)

    def replaced(self, given: _Given, keywords: dict[str, Any], value: Any) -> _Given:
        """`keywords` is changed in place."""
        if len(given) > self._position:
            return (*given[: self._position], value, *given[self._position + 1 :])
        if value is not None:
            keywords[self._name] = value
        return given


def _traced(method: _Method, model: TracedModel, subclassed: bool) -> _Method:
    options = _Argument(method, "run_options")

    @functools.wraps(method)
    def traced(session: Any, *given: Any, **keywords: Any) -> Any:
        if subclassed and model.is_running:
            # A subclass's method is calling another.
            return method(session, *given, **keywords)
        theirs = options.get(given, keywords)
        call = Call(model, theirs)
        call.begin()
        try:
            if call.options is not theirs:
                given = options.replaced(given, keywords, call.options)
            result = method(session, *given, **keywords)
        except BaseException as error:
            call.end(error)
            raise
        call.end(None)
        return result

    return traced


def _traced_async(method: _Method, model: TracedModel) -> _Method:
    options, callback = _Argument(method, "run_options"), _Argument(method, "callback")

    @functools.wraps(method)
    def traced(session: Any, *given: Any, **keywords: Any) -> Any:
        theirs = callback.get(given, keywords)
        if not callable(theirs):
            return method(session, *given, **keywords)
        call = AsyncCall(model, options.get(given, keywords))

        # It also keeps the options alive, of which ONNX Runtime holds only the address.
        def done(outputs: Any, user_data: Any, message: str) -> Any:
            call.end(RuntimeError(message) if message else None)
            return theirs(outputs, user_data, message)

        try:
            given = options.replaced(given, keywords, call.options)
            given = callback.replaced(given, keywords, done)
            return method(session, *given, **keywords)
        except BaseException as error:
            call.end(error)
            raise

    return traced


def _default_name(session: Any) -> str:
    path = getattr(session, "_model_path", None)
    name = Path(path).stem if isinstance(path, str) else session.get_modelmeta().graph_name
    return encodable(name or "onnx")


def instrument(
    telemetry: Telemetry, session: Any, name: str | None, depth: int | None, synchronize: bool
) -> None:
    if depth is not None or synchronize:
        raise TypeError("depth and synchronize are for PyTorch modules, not ONNX Runtime sessions")
    name = name or _default_name(session)
    switch = find_switch()
    if session.get_session_options().enable_profiling:
        logger.warning("runs of %r will have no job spans: its session has enable_profiling", name)
        switch = "the session's own profiler takes the events"
    model = TracedModel(telemetry, name, None if isinstance(switch, str) else switch)
    scratch.remove_stale_folders()

    original: Any = getattr(session, _ORIGINAL_CLASS, type(session))

    def reduce_as_original(self: Any, protocol: int) -> Any:
        make, arguments, *rest = original.__reduce_ex__(self, protocol)
        if arguments[:1] == (type(self),):
            make, arguments = copyreg._reconstructor, (original, object, None)  # type: ignore[attr-defined]
        return make, arguments, *rest

    members = {_ORIGINAL_CLASS: original, "__module__": original.__module__, "__slots__": ()}
    members["__reduce_ex__"] = reduce_as_original
    for method in (*_BLOCKING_METHODS, "run_async"):
        try:
            theirs = getattr(original, method)
            if method in _BLOCKING_METHODS:
                subclassed = original is not onnxruntime.InferenceSession
                members[method] = _traced(theirs, model, subclassed)
            else:
                members[method] = _traced_async(theirs, model)
        except ValueError:
            warn("%s.%s is not traced: it takes no run_options", original.__name__, method)
    session.__class__ = type(original.__name__, (original,), members)


def uninstrument(session: Any) -> None:
    session.__class__ = getattr(session, _ORIGINAL_CLASS, type(session))


def instrument_all(telemetry: Telemetry) -> Callable[[], None]:
    """Instrument each session as it is made. Returns the function that stops this."""
    make = onnxruntime.InferenceSession.__init__

    @functools.wraps(make)
    def make_and_instrument(session: Any, *arguments: Any, **keywords: Any) -> None:
        make(session, *arguments, **keywords)
        try:
            instrument(telemetry, session, None, None, False)
        except Exception:
            warn("an ONNX Runtime session could not be instrumented", traceback=True)

    onnxruntime.InferenceSession.__init__ = make_and_instrument
    return lambda: setattr(onnxruntime.InferenceSession, "__init__", make)
