"""Instruments an Interpreter and its signature runners."""

import functools
import os
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Final

from ai_edge_litert.interpreter import Interpreter, SignatureRunner

from otel_infer._adapters import Host, Options, TracedModel, subclassing
from otel_infer._runtimes.litert import construction
from otel_infer._runtimes.litert.construction import HOOK, PATH
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import warn

_UNNAMED: Final = "tflite"
_TENSORS_TO_TRY: Final = 256
RUNTIME: Final = "litert"

_RUNNERS: Final = "_otel_infer_runners"  # on an instrumented interpreter: those that it gave out
_NO_DELEGATE: Final = (
    "the interpreter was made without otel-infer's delegate: use otel_infer.litert.Interpreter"
)
_MISSED_NODES: Final = "one of the interpreter's delegates or custom operators cannot be timed"

# That of the runner's call under way. Threads may share a runner, so it is not kept there.
_buffer: Final[ContextVar[int]] = ContextVar("otel_infer.litert", default=0)


def default_name(host: Host, interpreter: Any) -> str:
    given = getattr(interpreter, PATH, None) or _mapped_file(interpreter)
    if not given:
        return host.names.distinct(_identity(interpreter), _UNNAMED)
    path = Path(os.fsdecode(given)).absolute()
    usual = path.stem
    return host.names.of_file(path, usual)


def _identity(interpreter: Any) -> Hashable:
    content = getattr(interpreter, "_model_content", None)
    if isinstance(content, bytes):
        return hash(content)
    return interpreter._interpreter.NumTensors(0), *named_inputs(interpreter)


def named_inputs(interpreter: Any) -> dict[str, int]:
    """The index of each input's tensor. A file need not give them names, nor distinct ones."""
    graph, found = interpreter._interpreter, {}
    for index in graph.InputIndices().tolist():
        try:
            name = graph.TensorName(index, 0)
        except ValueError:  # It is not UTF-8.
            pass_on_interruption()
            name = ""
        found[name if name and name not in found else f"tensor{index}"] = index
    return found


def _mapped_file(interpreter: Any) -> str | None:
    """For one that we did not see being made: LiteRT maps its file, and the weights lie there."""
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        pass_on_interruption()
        return None
    mapped = [line.split(maxsplit=5) for line in lines if line.endswith(".tflite")]
    files = {range(*(int(end, 16) for end in row[0].split("-"))): row[5] for row in mapped}
    for index in range(
        min(interpreter._interpreter.NumTensors(0), _TENSORS_TO_TRY if files else 0)
    ):
        try:
            address = interpreter.tensor(index)().ctypes.data
        except ValueError:  # It has no memory yet.
            pass_on_interruption()
            continue
        for addresses, path in files.items():
            if address in addresses:
                return path
    return None


class _NoProbe:
    def record(self, _: int, function: Any, /, *given: Any, **keywords: Any) -> Any:
        return function(*given, **keywords)

    def missed_nodes(self) -> bool:
        return False


class _RecordingWrapper:
    """Stands between a runner and LiteRT, since a runner's call may add nodes before it invokes."""

    def __init__(self, wrapped: Any, probe: Any) -> None:
        self.wrapped, self._probe = wrapped, probe

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped":  # It is being copied.
            raise AttributeError(name)
        found = vars(self)[name] = getattr(self.wrapped, name)
        return found

    def Invoke(self, *given: Any) -> Any:  # noqa: N802
        return self._probe.record(_buffer.get(), self.wrapped.Invoke, *given)


class _Tracing:
    """It holds nothing of the interpreter's: LiteRT refuses to run one that is referred to."""

    def __init__(self, host: Host, interpreter: Any, options: Options) -> None:
        self._host, self._options = host, options
        self._name = options.name or default_name(host, interpreter)
        self._runner_classes: dict[tuple[type, str], type] = {}
        status = HOOK.status_or_warn(host.native_hooks)
        self._probe = status.module and construction.probe_of(interpreter, status.module.Probe)
        self._why_no_jobs = HOOK.why_no_jobs(status)
        if self._probe is None:
            self._probe = _NoProbe()
            if status.module is not None:
                self._why_no_jobs = _NO_DELEGATE
                warn("runs of %r will have no job spans: %s", self._name, _NO_DELEGATE)

    def trace_interpreter(self, interpreter: Any) -> None:
        original, probe = subclassing.original_class(interpreter), self._probe
        new_call = self._calls_of(self._name)
        inputs = named_inputs(interpreter).items()

        @functools.wraps(Interpreter.invoke)
        def invoke(self: Any) -> Any:
            with new_call(functools.partial(_shapes_of, self, inputs)) as call:
                try:
                    return probe.record(call.buffer, Interpreter.invoke, self)
                finally:
                    if probe.missed_nodes():
                        call.discard_jobs(_MISSED_NODES)

        @functools.wraps(Interpreter.get_signature_runner)
        def get_signature_runner(interpreter: Any, *given: Any, **keywords: Any) -> Any:
            runner = Interpreter.get_signature_runner(interpreter, *given, **keywords)
            try:
                self._adopt(interpreter, runner)
            except Exception:
                warn("a signature runner of %r is not traced", self._name, traceback=True)
            return runner

        members = {"invoke": invoke, "get_signature_runner": get_signature_runner}
        interpreter.__class__ = subclassing.traced_beneath(
            original, Interpreter, members, self._options
        )
        for runner in list(vars(interpreter).setdefault(_RUNNERS, weakref.WeakSet())):
            self._adopt(interpreter, runner)

    def trace_runner(self, runner: Any, name_is_its_own: bool) -> None:
        name, original = self._name, subclassing.original_class(runner)
        if not name_is_its_own and len(runner._interpreter._signature_defs) > 1:
            name = f"{name}/{runner._signature_key}"  # Each needs its own baseline.
        if (original, name) not in self._runner_classes:
            self._runner_classes[original, name] = self._runner_class(original, name)
        _restore_runner(runner)
        runner._interpreter_wrapper = _RecordingWrapper(runner._interpreter_wrapper, self._probe)
        runner.__class__ = self._runner_classes[original, name]

    def _adopt(self, interpreter: Any, runner: Any) -> None:
        self.trace_runner(runner, name_is_its_own=False)
        vars(interpreter)[_RUNNERS].add(runner)

    def _calls_of(self, name: str) -> Callable[..., Any]:
        native_call = TracedModel(self._host, name, RUNTIME).native_call
        if self._why_no_jobs:
            return functools.partial(native_call, why_no_jobs=self._why_no_jobs)
        # Only now, since it needs a module that the oldest versions of LiteRT lack.
        from otel_infer._runtimes.litert.jobs import DelegateJobs

        return functools.partial(native_call, jobs=DelegateJobs(self._probe))

    def _runner_class(self, original: Any, name: str) -> type:
        new_call, probe = self._calls_of(name), self._probe

        @functools.wraps(SignatureRunner.__call__)
        def call_runner(self: Any, /, *given: Any, **inputs: Any) -> Any:
            before = _buffer.get()
            with new_call(functools.partial(_shapes_given, self, inputs)) as call:
                try:
                    _buffer.set(call.buffer)
                    return SignatureRunner.__call__(self, *given, **inputs)
                finally:
                    _buffer.set(before)
                    if probe.missed_nodes():
                        call.discard_jobs(_MISSED_NODES)

        members = {"__call__": call_runner}
        return subclassing.traced_beneath(original, SignatureRunner, members, self._options)


def _shapes_of(interpreter: Any, inputs: Iterable[tuple[str, int]]) -> dict[str, list[int]]:
    return {name: interpreter._interpreter.TensorSize(at, 0).tolist() for name, at in inputs}


def _shapes_given(runner: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Any name that the signature lacks is the caller's text, and is never exported."""
    return {name: inputs[name].shape for name in sorted(runner._inputs)}


def _restore_runner(runner: Any) -> None:
    subclassing.restore_class(runner)
    if isinstance(runner._interpreter_wrapper, _RecordingWrapper):
        runner._interpreter_wrapper = runner._interpreter_wrapper.wrapped


def accepts(target: object) -> bool:
    return isinstance(target, (Interpreter, SignatureRunner))


def instrument(host: Host, target: Any, options: Options) -> None:
    options.refuse_those_for_modules("LiteRT interpreters")
    if subclassing.is_instrumented_manually(target, options):
        return
    if isinstance(target, Interpreter):
        _Tracing(host, target, options).trace_interpreter(target)
    else:
        _Tracing(host, target._interpreter, options).trace_runner(target, bool(options.name))
        _disown(target)


def uninstrument(target: Any) -> None:
    if isinstance(target, Interpreter):
        subclassing.restore_class(target)
        for runner in list(vars(target).get(_RUNNERS, ())):
            _restore_runner(runner)
    else:
        _restore_runner(target)
        _disown(target)


def _disown(runner: Any) -> None:
    """Once the program has spoken for a runner, it no longer follows its interpreter."""
    vars(runner._interpreter).get(_RUNNERS, set()).discard(runner)


def instrument_all(host: Host) -> Callable[[], None]:
    HOOK.status(host.native_hooks)  # Now, or a request that loads a model would wait for it.
    init = Interpreter.__init__

    @functools.wraps(init)
    def init_with_delegate(*given: Any, **keywords: Any) -> None:
        construction.initialize(init, given, keywords, host.native_hooks)

    Interpreter.__init__ = init_with_delegate
    subclassing.after_each_init(
        Interpreter,
        lambda interpreter: instrument(host, interpreter, Options(automatic=True)),
        "a LiteRT interpreter",
    )
    return lambda: setattr(Interpreter, "__init__", init)
