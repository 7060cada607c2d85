"""Instruments a CompiledModel with all its requests and queues, or one request or queue."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import openvino

from otel_infer._adapters import Host, Options, subclassing
from otel_infer._runtimes.openvino import requests
from otel_infer._runtimes.openvino.hook import HOOK as HOOK  # for `doctor`
from otel_infer._runtimes.openvino.hook import attach_and_patch, compile_listeners, model_state_of
from otel_infer._util.log import warn


def accepts(target: object) -> bool:
    classes = (openvino.CompiledModel, openvino.InferRequest, openvino.AsyncInferQueue)
    return isinstance(target, classes)


def instrument(host: Host, target: Any, options: Options) -> None:
    options.reject_torch_options("OpenVINO models")
    if subclassing.is_instrumented_manually(target, options):
        return
    attach_and_patch(host.native_hooks)
    model, state = _model_of(target), model_state_of(target)
    name = options.name or _default_name(host, model, state.path)
    tracer = requests.CompiledModelTracer(host, name, model, state, options.version)
    if why := tracer.why_no_jobs:
        warn("runs of %r will have no job spans: %s", name, why, topic=why)
    if target is not model:
        requests.trace(target, tracer, options)
        return
    # Every way to run a model goes through a request, so its own class only marks it.
    model.__class__ = subclassing.traced_class(subclassing.original_class(model), {}, options)
    state.on_child = lambda child: requests.trace(child, tracer, options)
    state.on_variant = lambda variant: instrument(
        host, variant, Options(name, version=options.version)
    )
    for child in _children_of(model):
        requests.trace(child, tracer, options)


def uninstrument(target: Any) -> None:
    if not isinstance(target, openvino.CompiledModel):
        requests.stop_tracing(target)
        return
    state = model_state_of(target)
    state.on_child = state.on_variant = None
    for child in _children_of(target):
        requests.stop_tracing(child)
    subclassing.restore_class(target)


def instrument_all(host: Host) -> Callable[[], None]:
    def instrument_new(model: Any) -> None:
        instrument(host, model, Options(automatic=True))

    attach_and_patch(host.native_hooks)
    compile_listeners.append(instrument_new)
    return lambda: compile_listeners.remove(instrument_new)


def _default_name(host: Host, model: Any, file: str | None) -> str:
    device = str(model.get_property("EXECUTION_DEVICES"))
    if file is not None:
        return host.names.of_file(file, Path(file).stem, device)
    name = model.get_property("NETWORK_NAME") or "openvino"
    return host.names.distinct((name, device, repr(model)), name)  # The repr lists its ports.


def _model_of(target: Any) -> Any:
    if isinstance(target, openvino.CompiledModel):
        return target
    if isinstance(target, openvino.AsyncInferQueue):
        target = openvino.AsyncInferQueue.__getitem__(target, 0)
    return openvino.InferRequest.get_compiled_model(target)


def _children_of(model: Any) -> list[Any]:
    """Return a model's requests and queues."""
    children = list(model_state_of(model).children)
    # The request that serves `model(...)` may be older than our patches.
    if (request := getattr(model, "_infer_request", None)) is not None:
        children.append(request)
    return children
