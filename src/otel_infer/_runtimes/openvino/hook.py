"""The ITT collector, and the patches that learn what can be seen only as OpenVINO creates things.

That is a model's file, the names of its nodes, and the handle by which ITT knows a request. Nothing
is traced here.
"""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

import openvino
import wrapt

from otel_infer._adapters import c_table, native
from otel_infer._runtimes.hooks import Args, Kwargs, Method, NativeHook, mapped_files, run_trial
from otel_infer._util.log import warn
from otel_infer._util.threads import WeakMembers

TRIAL: Final = Path(__file__).with_name("trial.py")
_PLUGIN: Final = "libopenvino_intel_cpu_plugin.so"
_ITT_VARIABLES: Final = ("INTEL_LIBITTNOTIFY64", "OPENVINO_TRACE_DEPTH")
_TOO_LATE: Final = (
    "its CPU plugin was loaded before otel-infer's collector; call otel_infer.configure() before"
    " the first use of an openvino.Core"
)
# The attributes that we set on OpenVINO's objects.
_MODEL_STATE: Final = "_otel_infer_model_state"
_SLOTS: Final = "_otel_infer_slots"
_PATH: Final = "_otel_infer_path"

compile_listeners: Final[list[Callable[[Any], None]]] = []  # Each is given every compiled model.
_collector: Any = None
_originals: Final[dict[tuple[type, str], Any]] = {}


def _install(module: Any) -> None:
    for variable in _ITT_VARIABLES:
        if variable in os.environ:
            raise RuntimeError(f"{variable} is set, so ITT is left to its owner")
    variables = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    run_trial(TRIAL, openvino, [native, module], [_find_unloaded_plugin()], variables)
    # Another thread may have loaded the plugin meanwhile.
    module.attach(os.fsencode(_find_unloaded_plugin()), c_table())


def _find_unloaded_plugin() -> str:
    """Return the path of the CPU plugin, or raise if it is already loaded.

    It lies beside the main library, or in a folder there that is named after the version.
    """
    loaded = {Path(path) for path in mapped_files().values() if "openvino" in path}
    if any(file.name == _PLUGIN for file in loaded):
        raise RuntimeError(_TOO_LATE)
    for library in loaded:
        if library.name.startswith("libopenvino.so"):
            for pattern in (_PLUGIN, f"openvino-*/{_PLUGIN}"):
                if plugin := next(library.parent.glob(pattern), None):
                    return str(plugin)
    raise RuntimeError("its CPU plugin was not found")


_VERSION: Final = openvino.__version__.partition("-")[0]
HOOK: Final = NativeHook(
    "OpenVINO", "ITT collector", _VERSION, f"{__package__}._collector", _install
)


@dataclass(eq=False)
class CompiledModelState:
    """What we know of one compiled model. All the objects that stand for the model share it.

    Its children are its requests and queues. It keeps neither them nor the model alive.
    """

    path: str | None = None
    texts: Sequence[bytes] = ()  # among which are the names of the nodes in the bodies of loops
    children: WeakMembers[Any] = field(default_factory=WeakMembers)
    on_child: Callable[[Any], None] | None = None  # traces a new child
    on_variant: Callable[[Any], None] | None = None  # traces another compilation as this model


@dataclass(eq=False, slots=True)
class RequestSlot:
    """The state of one native request. All the objects that stand for the request share it."""

    handle: int = 0  # ITT's. It is 0 unless the request has one CPU request of its own.
    pending: set[Any] = field(default_factory=set)  # each asynchronous call yet to be ended
    owes_callback: bool = False  # whether a call was ended before its callback came


def model_state_of(target: Any) -> CompiledModelState:
    """Return the state of a model, or of a child's model. One that has none gets an empty one."""
    state: CompiledModelState | None = vars(target).get(_MODEL_STATE)
    return state or vars(target).setdefault(_MODEL_STATE, CompiledModelState())


def slots_of(child: Any, handles: Sequence[int] = ()) -> list[RequestSlot]:
    """Return the slot of a request, or those of a queue's. New ones get these handles."""
    if _SLOTS not in vars(child):
        is_queue = isinstance(child, openvino.AsyncInferQueue)
        count = openvino.AsyncInferQueue.__len__(child) if is_queue else 1
        # With any other count, a device is sharing CPU requests out, or splitting the model up.
        handles = handles if len(handles) == count else [0] * count
        vars(child).setdefault(_SLOTS, list(map(RequestSlot, handles)))
    slots: list[RequestSlot] = vars(child)[_SLOTS]
    return slots


def attach_and_patch(native_hooks: bool) -> None:
    """Attach the collector if that can be done, and patch OpenVINO's classes for good."""
    global _collector
    _collector = HOOK.status(native_hooks).module or _collector
    _patch_classes()


@functools.cache
def _patch_classes() -> None:
    def original(cls: type, name: str) -> Any:
        # Threads may get here together, and must not wrap each other's wrappers.
        return _originals.setdefault((cls, name), inspect.getattr_static(cls, name))

    for cls, name, wrapper in (
        (openvino.Core, "read_model", _read_model),
        (openvino.Core, "compile_model", _compile_model),
        (openvino.Core, "import_model", _compile_model),
        (openvino.CompiledModel, "__init__", _init_model),
        (openvino.InferRequest, "get_compiled_model", _get_compiled_model),
        (openvino.AsyncInferQueue, "__init__", _init_queue),
    ):
        setattr(cls, name, wrapt.FunctionWrapper(original(cls, name), wrapper))
    # `infer_new_request` calls these at each inference, and a plain function costs less.
    for cls, name, decorator in (
        (openvino.CompiledModel, "create_infer_request", _wrap_create_request),
        (openvino.InferRequest, "__init__", _wrap_init_request),
    ):
        method = original(cls, name)
        setattr(cls, name, functools.wraps(method)(decorator(method)))


def _read_model(read: Method, _: Any, args: Args, kwargs: Kwargs) -> Any:
    model = read(*args, **kwargs)
    try:
        setattr(model, _PATH, _path_of(_first_argument(args, kwargs, "model")))
    except Exception:
        warn("the file of an OpenVINO model could not be noted", traceback=True)
    return model


def _compile_model(compile: Method, _: Any, args: Args, kwargs: Kwargs) -> Any:
    create = functools.partial(compile, *args, **kwargs)
    model, texts = _collector.capture_texts(create) if _collector else (create(), ())
    try:
        path = _path_of(_first_argument(args, kwargs, "model"))
        vars(model)[_MODEL_STATE] = CompiledModelState(path, tuple(set(texts)))
        for listener in compile_listeners.copy():
            listener(model)
    except Exception:
        warn("an OpenVINO model could not be instrumented", traceback=True)
    return model


def _init_model(init: Method, model: Any, args: Args, kwargs: Kwargs) -> None:
    """Have a copy share its source's state. A subclass's object can be created only as a copy."""
    init(*args, **kwargs)
    if isinstance(other := _first_argument(args, kwargs, "other"), openvino.CompiledModel):
        setattr(model, _MODEL_STATE, model_state_of(other))


def _get_compiled_model(get: Method, request: Any, args: Args, kwargs: Kwargs) -> Any:
    model = get(*args, **kwargs)  # a new object each time
    setattr(model, _MODEL_STATE, model_state_of(request))
    return model


def _init_queue(init: Method, queue: Any, args: Args, kwargs: Kwargs) -> None:
    _, handles = _create_with_handles(functools.partial(init, *args, **kwargs))
    if isinstance(model := _first_argument(args, kwargs, "model"), openvino.CompiledModel):
        _register_child(model, queue, handles)


def _wrap_create_request(create: Method) -> Method:
    def create_infer_request(model: Any) -> Any:
        request, handles = _create_with_handles(functools.partial(create, model))
        _register_child(model, request, handles)
        return request

    return create_infer_request


def _wrap_init_request(init: Method) -> Method:
    def init_request(request: Any, other: Any) -> None:
        init(request, other)
        if isinstance(other, openvino.InferRequest):
            setattr(request, _SLOTS, slots_of(other))
            _register_child(other, request, ())

    return init_request


def _first_argument(args: Args, kwargs: Kwargs, name: str) -> Any:
    return args[0] if args else kwargs.get(name)


def _path_of(source: Any) -> str | None:
    """Return the file that is behind the `model` argument of a `Core`'s method, if any is."""
    if isinstance(source, openvino.Model):
        path: str | None = vars(source).get(_PATH)
        return path
    # A string may also be the model itself, as XML.
    is_file = isinstance(source, (str, os.PathLike)) and os.path.isfile(source)  # noqa: PTH113
    return os.path.abspath(source) if is_file else None  # noqa: PTH100


def _create_with_handles(create: Callable[[], Any]) -> Any:
    """Call it, and return its result with the handles of the requests that it created."""
    return _collector.capture_requests(create) if _collector else (create(), ())


def _register_child(source: Any, child: Any, handles: Sequence[int]) -> None:
    """Add a new request or queue to the model of its source, and trace it if that is traced."""
    try:
        slots_of(child, handles)
        state = vars(child)[_MODEL_STATE] = model_state_of(source)
        state.children.add(child)
        if (on_child := state.on_child) is not None:
            on_child(child)
    except Exception:
        warn("an OpenVINO request could not be instrumented", traceback=True)
