"""The loader for llama.cpp's .gguf files. It measures whole generations, step by step."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, Final

import llama_cpp

from otel_infer._runtimes.hooks import TrialError, run_trial
from otel_infer._runtimes.llama_cpp import hook
from otel_infer._tools.profiling.loading import (
    DimensionRange,
    InputSpec,
    LoadedModel,
    LoadOptions,
    model_errors,
)
from otel_infer._util.errors import ConfigurationError, ModelError

_CONTEXT: Final = 4096  # tokens, of which the output may have an eighth
_DEFAULT_PROMPT: Final = 64
_DEFAULT_OUTPUT: Final = 8
_NOTE: Final = (
    "Each measurement is a generation from an empty cache: a prefill of the prompt, and a decode"
    " for each later token of the output."
)


class _ScriptedLlama(llama_cpp.Llama):  # type: ignore[misc]
    """Writes the tokens that it is given, so that each generation does the same work."""

    script: Iterator[int]

    def sample(self, *args: Any, **kwargs: Any) -> int:
        super().sample(*args, **kwargs)
        return next(self.script)


def check(options: LoadOptions) -> None:
    """Run the trial processes beforehand, so that they do not count as loading."""
    _gpu_layers(options.providers)
    _trial_problem(options.path.absolute())
    hook.HOOK.status(options.native_hooks)


def load(options: LoadOptions) -> LoadedModel:
    path = options.path
    if problem := _trial_problem(path.absolute()):
        raise ModelError(f"cannot load {path}: {problem}")
    with model_errors(f"cannot load {path}"):
        llama = _ScriptedLlama(
            str(path),
            n_ctx=_CONTEXT,
            n_threads=options.threads,
            n_threads_batch=options.threads,
            n_gpu_layers=_gpu_layers(options.providers),
            verbose=False,
        )
    if llama_cpp.llama_model_has_encoder(llama.model) or not llama_cpp.llama_get_memory(llama.ctx):
        raise ConfigurationError(f"{path} has an encoder, and only a decoder can be profiled")
    vocabulary = llama.n_vocab()

    def tokens(name: str, default: int, maximum: int) -> InputSpec:
        def generate(shape: Sequence[int], generator: Any) -> Any:
            """Draw varied ids, since tokens choose experts. Special ones lie at either end."""
            return generator.integers(vocabulary // 4, max(vocabulary // 2, 1), shape)

        ranges = {name: DimensionRange(default, 1, maximum)}
        return InputSpec(name, "int32", [name], ranges=ranges, generate=generate)

    def bind(feeds: Mapping[str, Any]) -> Callable[[], object]:
        prompt, output = feeds["prompt"].tolist(), feeds["output"].tolist()

        def run() -> list[int]:
            llama.reset()
            llama.script = iter(output)
            with closing(llama.generate(prompt)) as written:
                return list(islice(written, len(output)))

        return run

    inputs = [
        tokens("prompt", _DEFAULT_PROMPT, _CONTEXT - _CONTEXT // 8),
        tokens("output", _DEFAULT_OUTPUT, _CONTEXT // 8),
    ]
    return LoadedModel(llama, inputs, bind, [_NOTE])


def _gpu_layers(providers: Sequence[str]) -> int:
    names = [name.lower() for name in providers] or ["cpu"]
    known = ["cpu", "gpu"] if llama_cpp.llama_supports_gpu_offload() else ["cpu"]
    if unknown := [name for name in names if name not in known]:
        has = " and ".join(known)
        raise ConfigurationError(f"--provider {unknown[0]}: this llama.cpp has only {has}")
    return -1 if names[0] == "gpu" else 0


@functools.lru_cache(maxsize=1)
def _trial_problem(path: Path) -> str:
    """Load the file in a trial process, since llama.cpp aborts on some kinds of damage."""
    try:
        run_trial(hook.TRIAL, llama_cpp, arguments=[str(path)], function="load_file")
    except TrialError as error:
        crash = "it crashed llama.cpp, so it is probably damaged"
        return {"crashed": crash, "failed": str(error)}.get(error.kind, "")
    return ""
