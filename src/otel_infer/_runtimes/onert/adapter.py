"""Instruments an `onert.infer.session`."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import onert
from onert.native.libnnfw_api_pybind import nnfw_session

from otel_infer._adapters import Host, NativeCall, Options, TracedModel, subclassing
from otel_infer._runtimes.onert.access import Access, access_or_warn
from otel_infer._runtimes.onert.jobs import SessionJobs
from otel_infer._util.text import encodable

_RUNTIME: Final = "onert"
_NOT_ONERTS: Final = "its native session has been replaced by another kind of object"
_INFER: Final = onert.infer.session.infer
_Method = Callable[..., Any]
_Given = tuple[Any, ...]

# What native sessions were loaded from, so that zero-code mode can name them without the hook.
_paths: Final = weakref.WeakKeyDictionary[Any, str]()


class _TracedSession:
    """It holds neither the session nor the native one within it, which pybind11 binds."""

    def __init__(self, model: TracedModel, access: Access) -> None:
        self._model = model
        self._hook, self._problem = access
        self._jobs: SessionJobs | None = None
        self._awaited: NativeCall | None = None

    def infer(self, method: _Method, given: _Given, keywords: dict[str, Any]) -> Any:
        def shapes() -> list[Any]:
            return [one.shape for one in (given[1] if given[1:] else keywords["inputs_array"])]

        # A subclass's method may feed the model anything.
        call, jobs = self._new_call(given[0], shapes if method is _INFER else None)
        with call:
            return self._observed(call, jobs, method, given, keywords)

    def run(self, method: _Method, given: _Given, keywords: dict[str, Any]) -> Any:
        call, jobs = self._new_call(given[0], lambda: _bound_shapes(given[0]))
        with call:
            return self._observed(call, jobs, method, given, keywords)

    def run_async(self, method: _Method, given: _Given, keywords: dict[str, Any]) -> Any:
        call, jobs = self._new_call(given[0], lambda: _bound_shapes(given[0]))
        try:
            call.begin()
            result = self._observed(call, jobs, method, given, keywords)
            self._awaited = call
        except BaseException as error:
            call.end(error)
            raise
        return result

    def wait(self, method: _Method, given: _Given, keywords: dict[str, Any]) -> Any:
        call, self._awaited = self._awaited, None
        if call is None:
            return method(*given, **keywords)
        try:
            result = method(*given, **keywords)
            call.end(at_ns=self._hook.ended_ns(self._jobs.graphs) if self._jobs else 0)
        except BaseException as error:
            call.end(error)
            raise
        return result

    def _new_call(
        self, session: Any, shapes: Callable[[], list[Any]] | None
    ) -> tuple[NativeCall, SessionJobs | None]:
        binding, jobs = vars(session).get("session"), self._jobs
        if self._hook is None or type(binding) is not nnfw_session:
            return self._model.native_call(shapes, why_no_jobs=self._problem or _NOT_ONERTS), None
        if jobs is None or jobs.binding() is not binding:
            jobs = self._jobs = SessionJobs(self._hook, binding)
        return self._model.native_call(shapes, jobs=jobs), jobs

    def _observed(
        self,
        call: NativeCall,
        jobs: SessionJobs | None,
        method: _Method,
        given: _Given,
        keywords: dict[str, Any],
    ) -> Any:
        if jobs is None or (binding := jobs.binding()) is None:
            return method(*given, **keywords)
        return self._hook.call(jobs.graphs, binding, call.buffer, method, given, keywords)


def _bound_shapes(session: Any) -> list[Any]:
    return [info.dims[: info.rank] for info in session.get_inputs_tensorinfo()]


def _unless_within(running: set[int], trace: _Method) -> _Method:
    """A subclass's method may call another, and the two are one run."""

    def outermost(method: _Method, given: _Given, keywords: dict[str, Any]) -> Any:
        if (thread := threading.get_ident()) in running:
            return method(*given, **keywords)
        try:
            running.add(thread)
            return trace(method, given, keywords)
        finally:
            running.discard(thread)

    return outermost


def _member(original: type, name: str, trace: _Method) -> _Method:
    def delegated(session: Any, *given: Any, **keywords: Any) -> Any:
        return session.__getattr__(name)(*given, **keywords)

    # onert's class has only `infer`, and hands the other names on to the native session.
    method = getattr(original, name, delegated)

    @functools.wraps(method)
    def traced(*given: Any, **keywords: Any) -> Any:
        return trace(method, given, keywords)

    return traced


def _source(session: Any, access: Access) -> Path | None:
    """Its file, or its package's folder. Only the native session remembers that."""
    if type(binding := vars(session).get("session")) is not nnfw_session:
        return None
    given = _paths.get(binding) if access.hook is None else access.hook.model_path(binding)
    if not given:
        return None
    path = Path(given).absolute()
    return path.parent if (path.parent / "metadata" / "MANIFEST").is_file() else path


def _name(host: Host, source: Path | None, distinct: bool) -> str:
    if source is None:
        return _RUNTIME
    usual = encodable((source.name if source.is_dir() else source.stem) or _RUNTIME)
    if not distinct:
        return usual
    folders = (f"{'/'.join(source.parts[-1 - count : -1])}/{usual}" for count in (1, 2, 3))
    return host.names.distinct(source.resolve(), usual, *map(encodable, folders))


def accepts(target: object) -> bool:
    return isinstance(target, onert.infer.session)


def instrument(host: Host, session: Any, options: Options) -> None:
    options.refuse_those_for_modules("onert sessions")
    if subclassing.must_yield(session, options):
        return
    access = access_or_warn(host.native_hooks)
    name = options.name or _name(host, _source(session, access), options.automatic)
    traced = _TracedSession(TracedModel(host, name, _RUNTIME), access)
    original = subclassing.original_class(session)
    traces = {one: getattr(traced, one) for one in ("infer", "run", "run_async", "wait")}
    if original is not onert.infer.session:
        running: set[int] = set()
        traces = {one: _unless_within(running, trace) for one, trace in traces.items()}
    members = {one: _member(original, one, trace) for one, trace in traces.items()}
    session.__class__ = subclassing.traced_class(original, members, options)


uninstrument = subclassing.restore_class


def instrument_all(host: Host) -> Callable[[], None]:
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
