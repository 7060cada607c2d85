"""Instruments a CompiledModel with all its requests and queues, or one InferRequest."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import openvino

from otel_infer._adapters import Host, Options, subclassing
from otel_infer._runtimes.openvino import origins, requests
from otel_infer._runtimes.openvino.calls import Tracer
from otel_infer._runtimes.openvino.origins import HOOK
from otel_infer._util.log import warn


def accepts(target: object) -> bool:
    kinds = (openvino.CompiledModel, openvino.InferRequest, openvino.AsyncInferQueue)
    return isinstance(target, kinds)


def instrument(host: Host, target: Any, options: Options) -> None:
    options.refuse_those_for_modules("OpenVINO models")
    if subclassing.is_instrumented_manually(target, options):
        return
    origins.begin_noting(host.native_hooks)
    model, origin = _model_of(target), origins.origin_of(target)
    name = options.name or _default_name(host, model, origin.path)
    tracer = Tracer(host, name, model, origin, HOOK.status(host.native_hooks))
    if why := tracer.why_no_jobs:
        warn("runs of %r will have no job spans: %s", name, why, topic=why)
    if target is not model:
        requests.trace(target, tracer, options)
        return
    # Every way to run a model goes through a request, so its own class only marks it.
    model.__class__ = subclassing.traced_class(subclassing.original_class(model), {}, options)
    origin.on_child = lambda child: requests.trace(child, tracer, options)
    origin.on_variant = lambda variant: instrument(host, variant, Options(name))
    for child in _children_of(model):
        requests.trace(child, tracer, options)


def uninstrument(target: Any) -> None:
    if not isinstance(target, openvino.CompiledModel):
        requests.stop_tracing(target)
        return
    origin = origins.origin_of(target)
    origin.on_child = origin.on_variant = None
    for child in _children_of(target):
        requests.stop_tracing(child)
    subclassing.restore_class(target)


def instrument_all(host: Host) -> Callable[[], None]:
    def instrument_new(model: Any) -> None:
        instrument(host, model, Options(automatic=True))

    origins.begin_noting(host.native_hooks)
    origins.on_model.append(instrument_new)
    return lambda: origins.on_model.remove(instrument_new)


def _model_of(target: Any) -> Any:
    if isinstance(target, openvino.CompiledModel):
        return target
    if isinstance(target, openvino.AsyncInferQueue):
        target = openvino.AsyncInferQueue.__getitem__(target, 0)
    return openvino.InferRequest.get_compiled_model(target)


def _children_of(model: Any) -> list[Any]:
    """The request that serves `model(...)` may have been made before any was noted."""
    own = getattr(model, "_infer_request", None)
    return origins.origin_of(model).living_children() + ([] if own is None else [own])


def _default_name(host: Host, model: Any, file: str | None) -> str:
    usual = Path(file).stem if file else model.get_property("NETWORK_NAME") or "openvino"
    device = str(model.get_property("EXECUTION_DEVICES"))
    if file is None:
        return host.names.distinct((usual, device, repr(model)), usual)  # which lists its ports
    return host.names.of_file(file, usual, device)
