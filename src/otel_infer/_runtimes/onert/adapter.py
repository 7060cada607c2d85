"""Instruments an `onert.infer.session`."""

import functools
import importlib.metadata
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final

import onert
from onert.native.libnnfw_api_pybind import nnfw_session

from otel_infer._adapters import (
    Host,
    NativeCall,
    Options,
    TracedModel,
    c_table,
    native,
    subclassing,
)
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, Operation
from otel_infer._runtimes.hooks import HookStatus, NativeHook, run_trial

_UNSIZED: Final = {names.SIZE_UNKNOWN: True}
_RUNTIME: Final = "onert"
_NOT_ONERTS: Final = "its native session has been replaced by another kind of object"
_UNDER_WAY: Final = "another run of its session was under way"
_Session: Final = onert.infer.session
# On a session, so that it outlasts the instrumenting: the run that `wait` is to end.
_AWAITED: Final = "_otel_infer_awaited"
_Method = Callable[..., Any]

# What native sessions were loaded from, so that zero-code mode can name them without the hook.
_paths: Final = weakref.WeakKeyDictionary[Any, str]()


_TRIAL: Final = Path(__file__).with_name("trial.py")


class SessionJobs:
    """The jobs of one native session. They have the names that an imported trace gives them."""

    def __init__(self, hook: Any, binding: Any) -> None:
        self.binding = weakref.ref(binding)
        self.graphs = hook.new_graphs()
        self._hook = hook
        self._made: tuple[dict[int, Job], ...] = ({}, {})  # as compiled, and with resized inputs

    def __call__(self, ids: Sequence[int]) -> list[Job]:
        resized, incomplete = self._hook.latest_run(self.graphs)
        if incomplete:
            raise RuntimeError("the hook could not observe all of the run")
        made = self._made[resized]
        return [made.get(id) or made.setdefault(id, self._job(id, resized)) for id in ids]

    def ended_ns(self) -> int:
        """When the latest asynchronous run ended, or 0."""
        return int(self._hook.ended_ns(self.graphs))

    def _job(self, id: int, resized: bool) -> Job:
        return _described(*self._hook.describe(self.graphs, id), resized)


# So that a model that is loaded again has the same jobs, and takes no new room in the exporters.
@functools.lru_cache(maxsize=16384)
def _described(number: int, node: tuple[Any, ...] | None, resized: bool) -> Job:
    subgraph = f"${number} subg"
    if node is None:
        return Job(subgraph, "onert", [Operation("Subgraph")], _UNSIZED)
    index, kind, backend, size, quantized, inputs, outputs = node
    name = f"{subgraph} @{index} {kind}" if number else f"@{index} {kind}"
    if resized or size < 0:
        return Job(name, backend, [Operation(kind, 0, quantized)], _UNSIZED)
    shapes = {names.INPUT_SHAPES: inputs, names.OUTPUT_SHAPES: outputs}
    return Job(name, backend, [Operation(kind, size, quantized)], shapes)


def _install_hook(module: Any) -> None:
    run_trial(_TRIAL, onert, [native, module])
    module.install(c_table())


def _version() -> str:
    try:
        return importlib.metadata.version("onert")
    except importlib.metadata.PackageNotFoundError:
        return "(of an unknown version)"


HOOK: Final = NativeHook(
    "onert", "observer hook", _version(), f"{__package__}._observer_hook", _install_hook
)


class _Tracing:
    """It holds neither the session nor the native one within it, which pybind11 binds."""

    def __init__(self, model: TracedModel, status: HookStatus) -> None:
        self._model = model
        self._hook, self._problem = status.module, HOOK.why_no_jobs(status)
        self._jobs: SessionJobs | None = None

    def blocking(self, method: _Method, shapes_of: _Method) -> _Method:
        @functools.wraps(method)
        def traced(*given: Any, **keywords: Any) -> Any:
            call, jobs, binding = self._new_call(given, keywords, shapes_of)
            with call:
                if jobs is None:
                    return _without_hook(method, given, keywords)
                return self._hook.call(jobs.graphs, binding, call.buffer, method, given, keywords)

        return traced

    def starting(self, method: _Method) -> _Method:
        @functools.wraps(method)
        def traced(*given: Any, **keywords: Any) -> Any:
            call, jobs, binding = self._new_call(given, keywords, _bound_shapes)
            try:
                call.begin()
                if jobs is None:
                    result = _without_hook(method, given, keywords)
                else:
                    hook = self._hook
                    result = hook.call(jobs.graphs, binding, call.buffer, method, given, keywords)
                vars(given[0])[_AWAITED] = call, jobs
            except BaseException as error:
                call.end(error)
                raise
            return result

        return traced

    def _new_call(
        self, given: tuple[Any, ...], keywords: dict[str, Any], shapes_of: _Method
    ) -> tuple[NativeCall, SessionJobs | None, Any]:
        own, jobs = vars(given[0]), self._jobs
        new_call = functools.partial(self._model.native_call, lambda: shapes_of(*given, **keywords))
        if _AWAITED in own and not _is_under_way(own):  # The program may use the native `wait`.
            _end(own.pop(_AWAITED, None))
        if self._hook is None or type(binding := own.get("session")) is not nnfw_session:
            jobs = binding = None
            call = new_call(why_no_jobs=self._problem or _NOT_ONERTS)
        elif _AWAITED in own:  # onert will refuse this call, and the hook must keep to that run.
            jobs, call = None, new_call(why_no_jobs=_UNDER_WAY)
        else:
            if jobs is None or jobs.binding() is not binding:
                jobs = self._jobs = SessionJobs(self._hook, binding)
            call = new_call(jobs=jobs)
        return call, jobs, binding


def _given_shapes(_: Any, inputs_array: Any, **__: Any) -> list[Any]:
    return [one.shape for one in inputs_array]


def _bound_shapes(session: Any) -> list[Any]:
    return [info.dims[: info.rank] for info in _Session.get_inputs_tensorinfo(session)]


def _is_under_way(own: dict[str, Any]) -> bool:
    """Whether the hook has yet to see the end of the run that a session awaits."""
    _, jobs = own.get(_AWAITED, (None, None))
    return jobs is not None and jobs.binding() is own.get("session") and not jobs.ended_ns()


def _without_hook(method: _Method, given: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    result = method(*given, **keywords)
    _end(vars(given[0]).pop(_AWAITED, None))  # It is over, or onert would have refused this call.
    return result


def _end(awaited: tuple[NativeCall, SessionJobs | None] | None) -> None:
    if awaited is not None:
        call, jobs = awaited
        call.end(at_ns=jobs.ended_ns() if jobs else 0)


def _delegated(name: str) -> _Method:
    """onert's class has only `infer`, and hands the other names on to the native session."""

    def method(session: Any, *given: Any, **keywords: Any) -> Any:
        return session.__getattr__(name)(*given, **keywords)

    method.__name__ = method.__qualname__ = name
    return method


def _wait(session: Any, *given: Any, **keywords: Any) -> Any:
    awaited = vars(session).pop(_AWAITED, None)
    try:
        result = session.__getattr__("wait")(*given, **keywords)
        _end(awaited)
    except BaseException as error:
        if awaited is not None:
            awaited[0].end(error)
        raise
    return result


def _give_members(session: Any, members: dict[str, _Method], options: Options) -> None:
    original = subclassing.original_class(session)
    # They would hide a mixin's methods of the same names, which onert's class does not.
    mixins = super(_Session, original)
    members = {
        name: one for name, one in members.items() if name == "infer" or not hasattr(mixins, name)
    }
    session.__class__ = subclassing.traced_beneath(original, _Session, members, options)


def _source(session: Any, status: HookStatus) -> Path | None:
    """Its file, or its package's folder. Only the native session remembers that."""
    if type(binding := vars(session).get("session")) is not nnfw_session:
        return None
    given = _paths.get(binding) if status.module is None else status.module.model_path(binding)
    if not given:
        return None
    path = Path(given).absolute()
    return path.parent if (path.parent / "metadata" / "MANIFEST").is_file() else path


def _name(host: Host, source: Path | None) -> str:
    if source is None:
        return _RUNTIME
    usual = (source.name if source.is_dir() else source.stem) or _RUNTIME
    return host.names.of_file(source, usual)


def accepts(target: object) -> bool:
    return isinstance(target, onert.infer.session)


def instrument(host: Host, session: Any, options: Options) -> None:
    options.refuse_those_for_modules("onert sessions")
    if subclassing.is_instrumented_manually(session, options):
        return
    status = HOOK.status_or_warn(host.native_hooks)
    name = options.name or _name(host, _source(session, status))
    tracing = _Tracing(TracedModel(host, name, _RUNTIME), status)
    members = {
        "infer": tracing.blocking(_Session.infer, _given_shapes),
        "run": tracing.blocking(_delegated("run"), _bound_shapes),
        "run_async": tracing.starting(_delegated("run_async")),
        "wait": _wait,
    }
    _give_members(session, members, options)


def uninstrument(session: Any) -> None:
    def wait(session: Any, *given: Any, **keywords: Any) -> Any:
        subclassing.restore_class(session)
        return _wait(session, *given, **keywords)

    subclassing.restore_class(session)
    if _AWAITED in vars(session):  # It has yet to end a run.
        _give_members(session, {"wait": wait}, Options(automatic=True))


def instrument_all(host: Host) -> Callable[[], None]:
    HOOK.status(host.native_hooks)  # Now, or a request that loads a model would wait for it.
    kind = onert.infer.session
    make = kind.__init__

    @functools.wraps(make)
    def make_and_note_path(session: Any, path: str, *given: Any, **keywords: Any) -> None:
        make(session, path, *given, **keywords)
        _paths[session.session] = os.fsdecode(path)

    kind.__init__ = make_and_note_path
    subclassing.after_each_init(
        kind, lambda session: instrument(host, session, Options(automatic=True)), "an onert session"
    )
    return lambda: setattr(kind, "__init__", make)
