"""Instruments an InferenceSession."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import onnxruntime

from otel_infer._adapters import Host, Options, subclassing
from otel_infer._runtimes.onnxruntime import scratch, signatures
from otel_infer._runtimes.onnxruntime.access import access_or_warn
from otel_infer._runtimes.onnxruntime.calls import AsyncCall, Call, TracedModel
from otel_infer._runtimes.onnxruntime.signatures import Signature
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import logger, warn
from otel_infer._util.text import encodable

# For each method that runs the model: how to tell its signature, and from which arguments.
_METHODS: Final[dict[str, tuple[Callable[..., Signature], tuple[str, ...]]]] = {
    "run": (signatures.of_feed, ("input_feed",)),
    "run_async": (signatures.of_feed, ("input_feed",)),
    "run_with_iobinding": (signatures.of_binding, ("iobinding",)),
    "run_with_ort_values": (signatures.of_feed, ("input_dict_ort_values",)),
    "run_with_ortvaluevector": (signatures.of_vector, ("feed_names", "feeds")),
}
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


def _signature_reader(name: str, method: _Method) -> Callable[[_Given, dict[str, Any]], Signature]:
    if method is not getattr(onnxruntime.InferenceSession, name):
        return lambda given, keywords: None  # A subclass's method may feed the model anything.
    read, argument_names = _METHODS[name]
    first, *others = (_Argument(method, argument) for argument in argument_names)

    def signature(given: _Given, keywords: dict[str, Any]) -> Signature:
        try:
            if not others:
                return read(first.get(given, keywords))
            return read(*[argument.get(given, keywords) for argument in (first, *others)])
        except Exception:
            pass_on_interruption()
            return None  # The inputs are wrong, which is for ONNX Runtime to say.

    return signature


def _traced(name: str, method: _Method, model: TracedModel) -> _Method:
    options, signature = _Argument(method, "run_options"), _signature_reader(name, method)
    copies_options = name == "run_with_ortvaluevector"

    @functools.wraps(method)
    def traced(session: Any, *given: Any, **keywords: Any) -> Any:
        if model.subclassed and model.is_running:
            # A subclass's method is calling another.
            return method(session, *given, **keywords)
        theirs = options.get(given, keywords)
        call = Call(model, theirs, copies_options=copies_options)
        try:
            call.begin(session, signature(given, keywords))
            if call.options is not theirs:
                given = options.replaced(given, keywords, call.options)
            result = method(session, *given, **keywords)
            call.end(None)
        except BaseException as error:
            call.end(error)
            raise
        return result

    return traced


def _traced_async(method: _Method, model: TracedModel) -> _Method:
    options, callback = _Argument(method, "run_options"), _Argument(method, "callback")
    signature = _signature_reader("run_async", method)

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
            call.begin(session, signature(given, keywords))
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


def _distinct_name(host: Host, session: Any) -> str:
    usual, given = _default_name(session), getattr(session, "_model_path", None)
    if not isinstance(given, str):
        return host.names.distinct(hash(getattr(session, "_model_bytes", None)), usual)
    return host.names.of_file(Path(given), usual)


def accepts(target: object) -> bool:
    return isinstance(target, onnxruntime.InferenceSession)


def instrument(host: Host, session: Any, options: Options) -> None:
    options.refuse_those_for_modules("ONNX Runtime sessions")
    if subclassing.must_yield(session, options):
        return
    name = options.name or (
        _distinct_name(host, session) if options.automatic else _default_name(session)
    )
    model = TracedModel(host, name, access_or_warn(host.native_hooks))
    if session.get_session_options().enable_profiling:
        lacking = "job spans" if model.hook is None else "shapes or sizes"
        logger.warning(
            "runs of %r will have no %s: its session has enable_profiling", name, lacking
        )
        model.session_profiles = True
    scratch.remove_stale_folders()

    original = subclassing.original_class(session)

    def io_binding(self: Any, *given: Any, **keywords: Any) -> Any:
        return signatures.noting_shapes(original.io_binding(self, *given, **keywords))

    def end_profiling(self: Any, *given: Any, **keywords: Any) -> Any:
        model.session_profiles = False
        return original.end_profiling(self, *given, **keywords)

    members: dict[str, _Method] = {"io_binding": io_binding, "end_profiling": end_profiling}
    model.subclassed = original is not onnxruntime.InferenceSession
    for method in _METHODS:
        try:
            if method == "run_async":
                members[method] = _traced_async(original.run_async, model)
            else:
                members[method] = _traced(method, getattr(original, method), model)
        except ValueError:
            warn("%s.%s is not traced: it takes no run_options", original.__name__, method)
    session.__class__ = subclassing.traced_class(original, members, options)


uninstrument = subclassing.restore_class


def instrument_all(host: Host) -> Callable[[], None]:
    return subclassing.after_each_init(
        onnxruntime.InferenceSession,
        lambda session: instrument(host, session, Options(automatic=True)),
        "an ONNX Runtime session",
    )
