"""Attaches the collector, and notes what it can learn only while OpenVINO makes something.

That is a model's file, the names of its nodes, and the handle by which ITT knows a request. Nothing
is traced here.
"""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

import openvino

from otel_infer._adapters import c_table, native
from otel_infer._runtimes.hooks import NativeHook, run_trial
from otel_infer._util.log import warn

_TRIAL: Final = Path(__file__).with_name("trial.py")
_PLUGIN: Final = "libopenvino_intel_cpu_plugin.so"
_THEIR_VARIABLES: Final = ("INTEL_LIBITTNOTIFY64", "OPENVINO_TRACE_DEPTH")
_TOO_LATE: Final = (
    "its CPU plugin was loaded before otel-infer's collector; call otel_infer.configure() before"
    " the first use of an openvino.Core"
)
_ORIGIN: Final = "_otel_infer_origin"
_SLOTS: Final = "_otel_infer_slots"
_PATH: Final = "_otel_infer_path"
_Method = Callable[..., Any]


def _install_hook(module: Any) -> None:
    for variable in _THEIR_VARIABLES:
        if variable in os.environ:
            raise RuntimeError(f"{variable} is set, so ITT is left to its owner")
    quiet = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    run_trial(_TRIAL, openvino, [native, module], [_unloaded_plugin()], quiet)
    # Another thread may have loaded the plugin meanwhile.
    module.attach(os.fsencode(_unloaded_plugin()), c_table())


def _unloaded_plugin() -> str:
    """It lies beside the main library, or in a folder there that is named after the version."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    loaded = {Path(line.split(maxsplit=5)[-1]) for line in maps.splitlines() if "openvino" in line}
    if any(file.name == _PLUGIN for file in loaded):
        raise RuntimeError(_TOO_LATE)
    for library in loaded:
        if library.name.startswith("libopenvino.so"):
            for pattern in (_PLUGIN, f"openvino-*/{_PLUGIN}"):
                if found := next(library.parent.glob(pattern), None):
                    return str(found)
    raise RuntimeError("its CPU plugin was not found")


_VERSION: Final = openvino.__version__.partition("-")[0]
HOOK: Final = NativeHook(
    "OpenVINO", "ITT collector", _VERSION, f"{__package__}._collector", _install_hook
)


@dataclass(eq=False)
class Origin:
    """Of one compiled model, and shared by all the objects that stand for it.

    It keeps neither the model nor its requests alive.
    """

    path: str | None = None
    texts: Sequence[bytes] = ()  # among which are the names of the nodes in the bodies of loops
    # Its requests and queues, by their ids.
    children: weakref.WeakValueDictionary[int, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )
    on_child: Callable[[Any], None] | None = None
    on_variant: Callable[[Any], None] | None = None  # traces another compilation as this model

    def living_children(self) -> list[Any]:
        return [child for held in self.children.valuerefs() if (child := held()) is not None]


@dataclass(eq=False, slots=True)
class Slot:
    """Of one native request, and shared by all the objects that stand for it."""

    handle: int = 0  # It is 0 unless the request has one CPU request of its own.
    pending: set[Any] = field(default_factory=set)  # each asynchronous `Call` yet to be ended
    owes_callback: bool = False  # whether a call was ended before its callback came


on_model: list[Callable[[Any], None]] = []  # Each is given every model that is compiled.
_collector: Any = None
_unwrapped: Final[dict[tuple[type, str], _Method]] = {}


def origin_of(model: Any) -> Origin:
    found: Origin = vars(model).get(_ORIGIN) or vars(model).setdefault(_ORIGIN, Origin())
    return found


def slots_of(child: Any, handles: Sequence[int] = ()) -> list[Slot]:
    """That of a request, or those of a queue's requests."""
    if _SLOTS not in vars(child):
        is_queue = isinstance(child, openvino.AsyncInferQueue)
        count = openvino.AsyncInferQueue.__len__(child) if is_queue else 1
        # With any other count, a device is sharing CPU requests out, or splitting the model up.
        handles = handles if len(handles) == count else [0] * count
        vars(child).setdefault(_SLOTS, list(map(Slot, handles)))
    found: list[Slot] = vars(child)[_SLOTS]
    return found


def begin_noting(native_hooks: bool) -> None:
    global _collector
    _collector = HOOK.status(native_hooks).module or _collector
    _wrap_makers()


@functools.cache
def _wrap_makers() -> None:
    for kind, name, wrapper in (
        (openvino.Core, "read_model", _read),
        (openvino.Core, "compile_model", _compile),
        (openvino.Core, "import_model", _compile),
        (openvino.CompiledModel, "create_infer_request", _create_request),
        (openvino.CompiledModel, "__init__", _copy_model),
        (openvino.InferRequest, "__init__", _copy_request),
        (openvino.InferRequest, "get_compiled_model", _get_model),
        (openvino.AsyncInferQueue, "__init__", _make_queue),
    ):
        method = _unwrapped.setdefault((kind, name), getattr(kind, name))  # Threads may race.
        setattr(kind, name, functools.wraps(method)(wrapper(method)))


def _model_among(given: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return given[0] if given else keywords.get("model")


def _path_of(source: Any) -> str | None:
    if isinstance(source, openvino.Model):
        noted: str | None = vars(source).get(_PATH)
        return noted
    # A string may also be the model itself, as XML.
    is_file = isinstance(source, (str, os.PathLike)) and os.path.isfile(source)  # noqa: PTH113
    return os.path.abspath(source) if is_file else None  # noqa: PTH100


def _read(method: _Method) -> _Method:
    def read(core: Any, *given: Any, **keywords: Any) -> Any:
        model = method(core, *given, **keywords)
        try:
            setattr(model, _PATH, _path_of(_model_among(given, keywords)))
        except Exception:
            warn("the file of an OpenVINO model could not be noted", traceback=True)
        return model

    return read


def _compile(method: _Method) -> _Method:
    def compile_and_note(core: Any, *given: Any, **keywords: Any) -> Any:
        make = functools.partial(method, core, *given, **keywords)
        model, texts = _collector.with_texts(make) if _collector else (make(), ())
        try:
            path = _path_of(_model_among(given, keywords))
            vars(model)[_ORIGIN] = Origin(path, tuple(set(texts)))
            for listener in on_model.copy():
                listener(model)
        except Exception:
            warn("an OpenVINO model could not be instrumented", traceback=True)
        return model

    return compile_and_note


def _create_request(method: _Method) -> _Method:
    def create(model: Any) -> Any:
        request, handles = _with_handles(functools.partial(method, model))
        _note_child(model, request, handles)
        return request

    return create


def _copy_model(method: _Method) -> _Method:
    """A subclass's object can be made only as a copy, which stands for the same native one."""

    def copy(model: Any, other: Any, *given: Any, **keywords: Any) -> None:
        method(model, other, *given, **keywords)
        if isinstance(other, openvino.CompiledModel):
            setattr(model, _ORIGIN, origin_of(other))

    return copy


def _copy_request(method: _Method) -> _Method:
    def copy(request: Any, other: Any) -> None:
        method(request, other)
        if isinstance(other, openvino.InferRequest):
            setattr(request, _SLOTS, slots_of(other))
            _note_child(other, request, ())

    return copy


def _get_model(method: _Method) -> _Method:
    def get(request: Any) -> Any:
        model = method(request)  # a new object each time
        setattr(model, _ORIGIN, origin_of(request))
        return model

    return get


def _make_queue(method: _Method) -> _Method:
    def make(queue: Any, *given: Any, **keywords: Any) -> None:
        _, handles = _with_handles(functools.partial(method, queue, *given, **keywords))
        if isinstance(model := _model_among(given, keywords), openvino.CompiledModel):
            _note_child(model, queue, handles)

    return make


def _with_handles(make: Callable[[], Any]) -> Any:
    return _collector.with_requests(make) if _collector else (make(), ())


def _note_child(source: Any, child: Any, handles: Sequence[int]) -> None:
    try:
        slots_of(child, handles)
        origin = vars(child)[_ORIGIN] = origin_of(source)
        origin.children[id(child)] = child
        if (on_child := origin.on_child) is not None:
            on_child(child)
    except Exception:
        warn("an OpenVINO request could not be instrumented", traceback=True)
