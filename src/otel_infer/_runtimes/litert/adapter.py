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
from otel_infer._runtimes import versions
from otel_infer._runtimes.hooks import Method, instrument_new_objects, mapped_files
from otel_infer._runtimes.litert.hook import (
    HOOK,
    PATH_ATTRIBUTE,
    THREADS_ATTRIBUTE,
    find_probe,
    init_with_probe,
)
from otel_infer._runtimes.litert.jobs import DelegateJobs
from otel_infer._util.interrupts import reraise_signal_exception
from otel_infer._util.log import warn

_RUNTIME: Final = "litert"
_UNNAMED: Final = "tflite"
_MAX_TENSORS_SEARCHED: Final = 256
_RUNNERS: Final = "_otel_infer_runners"  # on an instrumented interpreter: those that it gave out
_NO_DELEGATE: Final = (
    "the interpreter was made without otel-infer's delegate: use otel_infer.litert.Interpreter"
)
_MISSED_NODES: Final = "one of the interpreter's delegates or custom operators cannot be timed"

# The buffer of the runner's call under way. Threads may share a runner, so it is not kept there.
_runner_buffer: Final[ContextVar[int]] = ContextVar("otel_infer.litert", default=0)


def accepts(target: object) -> bool:
    return isinstance(target, (Interpreter, SignatureRunner))


def instrument(host: Host, target: Any, options: Options) -> None:
    options.reject_torch_options("LiteRT interpreters")
    if subclassing.is_instrumented_manually(target, options):
        return
    if isinstance(target, Interpreter):
        _InterpreterTracer(host, target, options).trace_interpreter(target)
    else:
        tracer = _InterpreterTracer(host, target._interpreter, options)
        tracer.trace_runner(target, is_named=bool(options.name))
        _unlink_runner(target)


def uninstrument(target: Any) -> None:
    if isinstance(target, Interpreter):
        subclassing.restore_class(target)
        for runner in list(vars(target).get(_RUNNERS, ())):
            _restore_runner(runner)
    else:
        _restore_runner(target)
        _unlink_runner(target)


def instrument_all(host: Host) -> Callable[[], None]:
    wrap_init = functools.partial(init_with_probe, native_hooks=host.native_hooks)
    return instrument_new_objects(
        host, HOOK, Interpreter, instrument, "a LiteRT interpreter", wrap_init
    )


def named_inputs(interpreter: Any) -> dict[str, int]:
    """Return the index of each input's tensor, by its name.

    A file need not give its inputs names, nor distinct ones, so some may be made up.
    """
    wrapper, inputs = interpreter._interpreter, {}
    for index in wrapper.InputIndices().tolist():
        try:
            name = wrapper.TensorName(index, 0)
        except ValueError:  # It is not UTF-8.
            reraise_signal_exception()
            name = ""
        if not name or name in inputs:
            name = f"tensor{index}"
        inputs[name] = index
    return inputs


def _default_name(host: Host, interpreter: Any) -> str:
    file = getattr(interpreter, PATH_ATTRIBUTE, None) or _find_mapped_file(interpreter)
    if not file:
        return host.names.distinct(_model_identity(interpreter), _UNNAMED)
    path = Path(os.fsdecode(file)).absolute()
    return host.names.of_file(path, path.stem)


def _version(interpreter: Any) -> str | None:
    if isinstance(content := getattr(interpreter, "_model_content", None), bytes):
        return versions.of_bytes(content)
    file = getattr(interpreter, PATH_ATTRIBUTE, None) or _find_mapped_file(interpreter)
    return versions.of_files(os.fsdecode(file)) if file else None


def _model_identity(interpreter: Any) -> Hashable:
    """Return a value that tells a model with no file apart from others."""
    content = getattr(interpreter, "_model_content", None)
    if isinstance(content, bytes):
        return hash(content)
    return interpreter._interpreter.NumTensors(0), *named_inputs(interpreter)


def _find_mapped_file(interpreter: Any) -> str | None:
    """Find the file of an interpreter that we did not see being created.

    LiteRT maps the file into memory, and the weights lie there.
    """
    try:
        files = {at: path for at, path in mapped_files().items() if path.endswith(".tflite")}
    except OSError:
        reraise_signal_exception()
        return None
    if not files:
        return None
    for index in range(min(interpreter._interpreter.NumTensors(0), _MAX_TENSORS_SEARCHED)):
        try:
            address = interpreter.tensor(index)().ctypes.data
        except ValueError:  # It has no memory yet.
            reraise_signal_exception()
            continue
        for addresses, path in files.items():
            if address in addresses:
                return path
    return None


class _NullProbe:
    """Stands in for the probe of an interpreter that has none."""

    def record(self, _: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def missed_nodes(self) -> bool:
        return False


class _RecordingWrapper:
    """Stands between a runner and LiteRT's native interpreter, and records its `Invoke`.

    Recording cannot begin sooner, since a runner's call may add nodes before it invokes.
    """

    def __init__(self, wrapped: Any, probe: Any) -> None:
        self.wrapped, self._probe = wrapped, probe

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped":  # It is being copied.
            raise AttributeError(name)
        member = vars(self)[name] = getattr(self.wrapped, name)
        return member

    def Invoke(self, *args: Any) -> Any:  # noqa: N802
        return self._probe.record(_runner_buffer.get(), self.wrapped.Invoke, *args)


class _InterpreterTracer:
    """Traces one interpreter and its runners.

    It holds nothing of the interpreter's, since LiteRT refuses to run one that is referred to.
    """

    def __init__(self, host: Host, interpreter: Any, options: Options) -> None:
        self._options = options
        self._name = options.name or _default_name(host, interpreter)
        self._new_model = functools.partial(
            TracedModel,
            host,
            runtime=_RUNTIME,
            version=options.version or _version(interpreter),
            runtime_version=HOOK.version,
            threads=getattr(interpreter, THREADS_ATTRIBUTE, None),
            has_pool=True,
        )
        self._runner_classes: dict[tuple[type, str], type] = {}
        status = HOOK.status_or_warn(host.native_hooks)
        self._why_no_jobs = HOOK.why_no_jobs(status)
        self._probe: Any = _NullProbe()
        if status.module is None:
            return
        if (probe := find_probe(interpreter, status.module.Probe)) is not None:
            self._probe = probe
        else:
            self._why_no_jobs = _NO_DELEGATE
            warn("runs of %r will have no job spans: %s", self._name, _NO_DELEGATE)

    def trace_interpreter(self, interpreter: Any) -> None:
        """Trace its `invoke`, and the runners that it gives out."""
        original, probe = subclassing.original_class(interpreter), self._probe
        new_call = self._call_factory(self._new_model(self._name, loaded=interpreter))
        inputs = named_inputs(interpreter).items()

        @functools.wraps(Interpreter.invoke)
        def invoke(self: Any) -> Any:
            with new_call(functools.partial(_tensor_shapes, self, inputs)) as call:
                try:
                    return probe.record(call.buffer, Interpreter.invoke, self)
                finally:
                    if probe.missed_nodes():
                        call.discard_jobs(_MISSED_NODES)

        @functools.wraps(Interpreter.get_signature_runner)
        def get_signature_runner(interpreter: Any, *args: Any, **kwargs: Any) -> Any:
            runner = Interpreter.get_signature_runner(interpreter, *args, **kwargs)
            try:
                self._link_runner(interpreter, runner)
            except Exception:
                warn("a signature runner of %r is not traced", self._name, traceback=True)
            return runner

        members = {"invoke": invoke, "get_signature_runner": get_signature_runner}
        interpreter.__class__ = subclassing.traced_class_at_base(
            original, Interpreter, members, self._options
        )
        for runner in list(vars(interpreter).setdefault(_RUNNERS, weakref.WeakSet())):
            self._link_runner(interpreter, runner)

    def trace_runner(self, runner: Any, is_named: bool) -> None:
        """Trace a runner's calls. `is_named` says that the program has named this very runner."""
        name, original = self._name, subclassing.original_class(runner)
        if not is_named and len(runner._interpreter._signature_defs) > 1:
            name = f"{name}/{runner._signature_key}"  # Each needs its own baseline.
        if (original, name) not in self._runner_classes:
            self._runner_classes[original, name] = self._runner_class(
                original, name, runner._interpreter
            )
        _restore_runner(runner)
        runner._interpreter_wrapper = _RecordingWrapper(runner._interpreter_wrapper, self._probe)
        runner.__class__ = self._runner_classes[original, name]

    def _link_runner(self, interpreter: Any, runner: Any) -> None:
        """Trace a runner, and have it follow any later change to its interpreter's tracing."""
        self.trace_runner(runner, is_named=False)
        vars(interpreter)[_RUNNERS].add(runner)

    def _call_factory(self, model: TracedModel) -> Method:
        """Return the function that makes a `NativeCall` for each run of a model."""
        native_call = model.native_call
        if self._why_no_jobs:
            return functools.partial(native_call, why_no_jobs=self._why_no_jobs)
        return functools.partial(native_call, jobs=DelegateJobs(self._probe))

    def _runner_class(self, original: Any, name: str, interpreter: Any) -> type:
        model = self._new_model(name, loaded=interpreter)
        new_call, probe = self._call_factory(model), self._probe

        @functools.wraps(SignatureRunner.__call__)
        def call_runner(self: Any, /, *args: Any, **inputs: Any) -> Any:
            outer_buffer = _runner_buffer.get()
            with new_call(functools.partial(_argument_shapes, self, inputs, model)) as call:
                try:
                    _runner_buffer.set(call.buffer)
                    return SignatureRunner.__call__(self, *args, **inputs)
                finally:
                    _runner_buffer.set(outer_buffer)
                    if probe.missed_nodes():
                        call.discard_jobs(_MISSED_NODES)

        members = {"__call__": call_runner}
        return subclassing.traced_class_at_base(original, SignatureRunner, members, self._options)


def _tensor_shapes(interpreter: Any, inputs: Iterable[tuple[str, int]]) -> dict[str, list[int]]:
    return {name: interpreter._interpreter.TensorSize(index, 0).tolist() for name, index in inputs}


def _argument_shapes(runner: Any, inputs: dict[str, Any], model: TracedModel) -> dict[str, Any]:
    """Return the shapes of the signature's inputs. Any other name is the caller's private text."""
    model.symptoms.note_inputs({name: inputs[name] for name in runner._inputs})
    return {name: inputs[name].shape for name in sorted(runner._inputs)}


def _restore_runner(runner: Any) -> None:
    subclassing.restore_class(runner)
    if isinstance(runner._interpreter_wrapper, _RecordingWrapper):
        runner._interpreter_wrapper = runner._interpreter_wrapper.wrapped


def _unlink_runner(runner: Any) -> None:
    """Stop a runner from following its interpreter, once the program has dealt with it directly."""
    vars(runner._interpreter).get(_RUNNERS, set()).discard(runner)
