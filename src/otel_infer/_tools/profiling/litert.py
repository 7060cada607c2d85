"""Loads a .tflite file for `otel-infer profile`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import ai_edge_litert
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from otel_infer._runtimes.hooks import TrialError, run_trial
from otel_infer._runtimes.litert import construction
from otel_infer._runtimes.litert.adapter import named_inputs
from otel_infer._tools.profiling.loading import Declared, Loaded, LoadOptions
from otel_infer._util.errors import ConfigurationError, ModelError
from otel_infer._util.text import one_line

_RESOLVERS: Final = {
    "xnnpack": OpResolverType.AUTO,
    "cpu": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
}


def check(options: LoadOptions) -> None:
    """Runs the trial processes beforehand, so that they do not count as loading."""
    if options.libraries:
        raise ConfigurationError("libraries of custom operators cannot be loaded for LiteRT")
    _fault_of(options.path.absolute(), _resolver(options.providers), options.signature)
    construction.HOOK.status(options.native_hooks)


def load(options: LoadOptions) -> Loaded:
    check(options)
    path, resolver = options.path, _resolver(options.providers)
    if fault := _fault_of(path.absolute(), resolver, options.signature):
        raise ModelError(f"cannot load {path}: {fault}")
    interpreter = Interpreter.__new__(Interpreter)
    settings = {"num_threads": options.threads, "experimental_op_resolver_type": resolver}
    try:
        construction.initialize(
            Interpreter.__init__, (interpreter, str(path)), settings, options.native_hooks
        )
        keys = list(interpreter.get_signature_list())
        if options.signature is not None or len(keys) > 1:
            return _signature_of(interpreter, keys, options.signature)
        interpreter.allocate_tensors()
        inputs, details = named_inputs(interpreter), interpreter.get_input_details()
    except ConfigurationError:
        raise
    except (ValueError, RuntimeError) as error:
        raise ModelError(f"cannot load {path}: {one_line(error)}") from error

    def bind(feeds: Mapping[str, Any]) -> Callable[[], object]:
        values = {index: feeds[name] for name, index in inputs.items()}
        try:
            for index, value in values.items():
                interpreter.resize_tensor_input(index, value.shape)
            interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise ModelError(f"{path} cannot take those inputs: {one_line(error)}") from error

        def run() -> None:
            for index, value in values.items():  # An operator may write over its input.
                interpreter.set_tensor(index, value)
            interpreter.invoke()

        return run

    return Loaded(interpreter, list(map(_declared, inputs, details)), bind)


def _signature_of(interpreter: Any, keys: list[str], wanted: str | None) -> Loaded:
    """`invoke` runs only the first subgraph, so a signature is run by its runner."""
    if wanted is not None and wanted not in keys:
        known = ", ".join(keys) or "none"
        raise ConfigurationError(f"--signature {wanted}: no such signature; the model has {known}")
    subgraph_of = interpreter._interpreter.GetSubgraphIndexFromSignature
    key = min(keys, key=subgraph_of) if wanted is None else wanted
    runner = interpreter.get_signature_runner(key)
    interpreter._interpreter.AllocateTensors(subgraph_of(key))
    note = f"A run is one call of the signature {key}, with the copying of its inputs and outputs."
    if others := [one for one in keys if one != key]:
        note += f" The model also has {', '.join(others)} (see --signature)."
    inputs = [_declared(*one) for one in runner.get_input_details().items()]
    return Loaded(runner, inputs, lambda feeds: functools.partial(runner, **feeds), [note])


def _resolver(providers: Sequence[str]) -> Any:
    words = [name.lower() for name in providers] or ["xnnpack"]
    if unknown := [word for word in words if word not in _RESOLVERS]:
        raise ConfigurationError(f"--provider {unknown[0]}: LiteRT has only xnnpack and cpu")
    return _RESOLVERS["xnnpack" if "xnnpack" in words else "cpu"]


@functools.lru_cache(maxsize=1)
def _fault_of(path: Path, resolver: Any, signature: str | None) -> str:
    """LiteRT trusts a file that it is given by name, and a damaged one can crash it."""
    arguments = [str(path), resolver.name, signature]
    try:
        run_trial(construction.TRIAL, ai_edge_litert, arguments=arguments, function="load_file")
    except TrialError as error:
        if error.kind == "crashed":
            return "it crashed LiteRT, so it is probably damaged"
        return str(error) if error.kind == "failed" else ""
    return ""


def _declared(name: str, details: Mapping[str, Any]) -> Declared:
    kind, usual = np.dtype(details["dtype"]), details["shape"].tolist()
    shape = [None if length < 0 else length for length in details["shape_signature"].tolist()]
    return Declared(name, "str" if kind.kind in "SUO" else kind.name, shape, usual)
