"""The loader for LiteRT's .tflite files."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import ai_edge_litert
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from otel_infer._runtimes.hooks import TrialError, run_trial
from otel_infer._runtimes.litert import hook
from otel_infer._runtimes.litert.adapter import named_inputs
from otel_infer._tools.profiling.loading import InputSpec, LoadedModel, LoadOptions, model_errors
from otel_infer._util.errors import ConfigurationError, ModelError

_ERRORS: Final = (ValueError, RuntimeError)
_RESOLVERS: Final = {
    "xnnpack": OpResolverType.AUTO,
    "cpu": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
}


def check(options: LoadOptions) -> None:
    """Run the trial processes beforehand, so that they do not count as loading."""
    _trial_problem(options.path.absolute(), _resolver(options.providers), options.signature)
    hook.HOOK.status(options.native_hooks)


def load(options: LoadOptions) -> LoadedModel:
    check(options)
    path, resolver = options.path, _resolver(options.providers)
    if problem := _trial_problem(path.absolute(), resolver, options.signature):
        raise ModelError(f"cannot load {path}: {problem}")
    interpreter = Interpreter.__new__(Interpreter)
    settings = {"num_threads": options.threads, "experimental_op_resolver_type": resolver}
    with model_errors(f"cannot load {path}", _ERRORS):
        hook.init_with_probe(
            interpreter.__init__, interpreter, (str(path),), settings, options.native_hooks
        )
    return describe(interpreter, options)


def describe(interpreter: Any, options: LoadOptions) -> LoadedModel:
    path = options.path
    with model_errors(f"cannot load {path}", _ERRORS):
        keys = list(interpreter.get_signature_list())
        if options.signature is not None or len(keys) > 1:
            return _load_signature(interpreter, keys, options.signature)
        interpreter.allocate_tensors()
        inputs, details = named_inputs(interpreter), interpreter.get_input_details()

    def bind(feeds: Mapping[str, Any]) -> Callable[[], object]:
        values = {index: feeds[name] for name, index in inputs.items()}
        with model_errors(f"{path} cannot take those inputs", _ERRORS):
            for index, value in values.items():
                interpreter.resize_tensor_input(index, value.shape)
            interpreter.allocate_tensors()

        def run() -> None:
            for index, value in values.items():  # An operator may write over its input.
                interpreter.set_tensor(index, value)
            interpreter.invoke()

        return run

    def outputs(result: None) -> list[Any]:
        return [interpreter.get_tensor(one["index"]) for one in interpreter.get_output_details()]

    return LoadedModel(interpreter, list(map(_input_spec, inputs, details)), bind, outputs=outputs)


def _load_signature(interpreter: Any, keys: list[str], wanted: str | None) -> LoadedModel:
    """Load a signature's runner, since `invoke` runs only the first subgraph."""
    if wanted is not None and wanted not in keys:
        known = ", ".join(keys) or "none"
        raise ConfigurationError(f"--signature {wanted}: no such signature; the model has {known}")
    subgraph_of = interpreter._interpreter.GetSubgraphIndexFromSignature
    key = min(keys, key=subgraph_of) if wanted is None else wanted
    runner = interpreter.get_signature_runner(key)
    interpreter._interpreter.AllocateTensors(subgraph_of(key))
    note = f"A run is one call of the signature {key}, with the copying of its inputs and outputs."
    if others := [other for other in keys if other != key]:
        note += f" The model also has {', '.join(others)} (see --signature)."
    inputs = [_input_spec(name, details) for name, details in runner.get_input_details().items()]
    return LoadedModel(runner, inputs, lambda feeds: functools.partial(runner, **feeds), [note])


def _resolver(providers: Sequence[str]) -> Any:
    names = [name.lower() for name in providers] or ["xnnpack"]
    if unknown := [name for name in names if name not in _RESOLVERS]:
        raise ConfigurationError(f"--provider {unknown[0]}: LiteRT has only xnnpack and cpu")
    return _RESOLVERS["xnnpack" if "xnnpack" in names else "cpu"]


@functools.lru_cache(maxsize=1)
def _trial_problem(path: Path, resolver: Any, signature: str | None) -> str:
    """Load the file in a trial process, and return what went wrong, if anything.

    LiteRT trusts a file that it is given by name, and a damaged one can crash it.
    """
    arguments = [str(path), resolver.name, signature]
    try:
        run_trial(hook.TRIAL, ai_edge_litert, arguments=arguments, function="load_file")
    except TrialError as error:
        if error.kind == "crashed":
            return "it crashed LiteRT, so it is probably damaged"
        return str(error) if error.kind == "failed" else ""
    return ""


def _input_spec(name: str, details: Mapping[str, Any]) -> InputSpec:
    dtype, default = np.dtype(details["dtype"]), details["shape"].tolist()
    shape = [None if length < 0 else length for length in details["shape_signature"].tolist()]
    return InputSpec(name, "str" if dtype.kind in "SUO" else dtype.name, shape, default)
