"""Instruments an `onert.infer.session`.

A session holds a native session of pybind11's, which is called its binding here.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import onert
from onert.native.libnnfw_api_pybind import nnfw_session

from otel_infer._adapters import Host, NativeCall, Options, TracedModel, subclassing
from otel_infer._runtimes import versions
from otel_infer._runtimes.hooks import Args, HookStatus, Kwargs, Method, instrument_new_objects
from otel_infer._runtimes.onert.hook import HOOK, init_and_record_path, model_path
from otel_infer._runtimes.onert.jobs import ObserverJobs

_RUNTIME: Final = "onert"
_FOREIGN_BINDING: Final = "its native session has been replaced by another kind of object"
_SESSION_BUSY: Final = "another run of its session was under way"
_Session: Final = onert.infer.session
# The call that `wait` is to end, and its jobs. It is on the session, to outlast the instrumenting.
_PENDING: Final = "_otel_infer_pending"


def accepts(target: object) -> bool:
    return isinstance(target, onert.infer.session)


def instrument(host: Host, session: Any, options: Options) -> None:
    options.reject_torch_options("onert sessions")
    if subclassing.is_instrumented_manually(session, options):
        return
    status = HOOK.status_or_warn(host.native_hooks)
    path = model_path(session, status)
    model = TracedModel(
        host,
        options.name or _default_name(host, path),
        _RUNTIME,
        version=options.version or _version(path),
        runtime_version=HOOK.version,
        loaded=session,
    )
    tracer = _OnertSessionTracer(model, status)
    methods = {
        "infer": tracer.wrap_blocking(_Session.infer, _argument_shapes),
        "run": tracer.wrap_blocking(_delegating_method("run"), _bound_shapes),
        "run_async": tracer.wrap_async(_delegating_method("run_async")),
        "wait": _wait,
    }
    _add_methods(session, methods, options)


def uninstrument(session: Any) -> None:
    def wait(session: Any, *args: Any, **kwargs: Any) -> Any:
        subclassing.restore_class(session)
        return _wait(session, *args, **kwargs)

    subclassing.restore_class(session)
    if _PENDING in vars(session):  # It has yet to end a run.
        _add_methods(session, {"wait": wait}, Options(automatic=True))


def instrument_all(host: Host) -> Callable[[], None]:
    return instrument_new_objects(
        host, HOOK, onert.infer.session, instrument, "an onert session", init_and_record_path
    )


def _default_name(host: Host, path: Path | None) -> str:
    if path is None:
        return _RUNTIME
    name = path.name if path.is_dir() else path.stem
    return host.names.of_file(path, name or _RUNTIME)


def _version(path: Path | None) -> str | None:
    if path is None:
        return None
    return versions.of_files(*sorted(path.glob("*.*")) if path.is_dir() else [path])


def _add_methods(session: Any, methods: dict[str, Method], options: Options) -> None:
    """Give a session a subclass with these methods, except for those that a mixin has.

    onert's class has only `infer`, so ours would hide a mixin's method that it does not.
    """
    original = subclassing.original_class(session)
    mixins = super(_Session, original)
    members = {
        name: method
        for name, method in methods.items()
        if name == "infer" or not hasattr(mixins, name)
    }
    session.__class__ = subclassing.traced_class_at_base(original, _Session, members, options)


class _OnertSessionTracer:
    """Makes the traced methods of one session. It keeps neither that nor its binding alive."""

    def __init__(self, model: TracedModel, status: HookStatus) -> None:
        self._model = model
        self._hook, self._why_no_jobs = status.module, HOOK.why_no_jobs(status)
        self._jobs: ObserverJobs | None = None

    def wrap_blocking(self, method: Method, read_shapes: Method) -> Method:
        """Return the traced form of a method that returns once the model has run."""

        @functools.wraps(method)
        def traced(*args: Any, **kwargs: Any) -> Any:
            call, jobs, binding = self._new_call(args, kwargs, read_shapes)
            with call:
                if jobs is None:
                    return _call_without_hook(method, args, kwargs)
                return self._hook.call(jobs.graphs, binding, call.buffer, method, args, kwargs)

        return traced

    def wrap_async(self, method: Method) -> Method:
        """Return the traced form of `run_async`, whose run is ended by `wait`."""

        @functools.wraps(method)
        def traced(*args: Any, **kwargs: Any) -> Any:
            call, jobs, binding = self._new_call(args, kwargs, _bound_shapes)
            try:
                call.begin()
                if jobs is None:
                    result = _call_without_hook(method, args, kwargs)
                else:
                    hook = self._hook
                    result = hook.call(jobs.graphs, binding, call.buffer, method, args, kwargs)
                vars(args[0])[_PENDING] = call, jobs
            except BaseException as error:
                call.end(error)
                raise
            return result

        return traced

    def _new_call(
        self, args: Args, kwargs: Kwargs, read_shapes: Method
    ) -> tuple[NativeCall, ObserverJobs | None, Any]:
        """Return a new call, its jobs if the hook is to record it, and the session's binding."""
        members, jobs = args[0].__dict__, self._jobs
        new_call = functools.partial(self._model.native_call, lambda: read_shapes(*args, **kwargs))
        if _PENDING in members and not _is_running(members):
            _end_call(members.pop(_PENDING, None))  # The program has used the native `wait`.
        if self._hook is None or type(binding := members.get("session")) is not nnfw_session:
            return new_call(why_no_jobs=self._why_no_jobs or _FOREIGN_BINDING), None, None
        if _PENDING in members:  # onert will refuse this call, and the hook must keep to that run.
            return new_call(why_no_jobs=_SESSION_BUSY), None, binding
        if jobs is None or jobs.binding() is not binding:
            jobs = self._jobs = ObserverJobs(self._hook, binding)
        return new_call(jobs=jobs), jobs, binding


def _argument_shapes(_: Any, inputs_array: Any, **__: Any) -> list[Any]:
    return [array.shape for array in inputs_array]


def _bound_shapes(session: Any) -> list[Any]:
    return [info.dims[: info.rank] for info in _Session.get_inputs_tensorinfo(session)]


def _is_running(session_members: dict[str, Any]) -> bool:
    """Say whether the hook has yet to see the end of a session's pending call."""
    _, jobs = session_members.get(_PENDING, (None, None))
    if jobs is None or jobs.binding() is not session_members.get("session"):
        return False
    return not jobs.ended_ns()


def _call_without_hook(method: Method, args: Args, kwargs: Kwargs) -> Any:
    result = method(*args, **kwargs)
    # Any pending call is over, or onert would have refused this one.
    _end_call(args[0].__dict__.pop(_PENDING, None))
    return result


def _end_call(pending: tuple[NativeCall, ObserverJobs | None] | None) -> None:
    if pending is not None:
        call, jobs = pending
        call.end(at_ns=jobs.ended_ns() if jobs else 0)


def _delegating_method(name: str) -> Method:
    """Make a method for a name that onert's class lacks, and hands on to the binding."""

    def method(session: Any, *args: Any, **kwargs: Any) -> Any:
        return session.__getattr__(name)(*args, **kwargs)

    method.__name__ = method.__qualname__ = name
    return method


def _wait(session: Any, *args: Any, **kwargs: Any) -> Any:
    """Call onert's `wait`, and end the pending call."""
    pending = vars(session).pop(_PENDING, None)
    try:
        result = session.__getattr__("wait")(*args, **kwargs)
        _end_call(pending)
    except BaseException as error:
        if pending is not None:
            call, _ = pending
            call.end(error)
        raise
    return result
