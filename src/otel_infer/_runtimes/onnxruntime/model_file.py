"""Loads a model file for `otel-infer profile`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import onnxruntime

from otel_infer._runtimes.model_files import Wishes
from otel_infer._util.errors import ConfigurationError, ModelError
from otel_infer._util.text import one_line

_FATAL_ONLY: Final = 4  # Its errors reach us as exceptions; it need not print them too.
_CPU: Final = "CPUExecutionProvider"


def resolve_providers(asked: Sequence[str]) -> list[str]:
    """Takes `cuda` for `CUDAExecutionProvider`."""
    available = onnxruntime.get_available_providers()
    by_word = {name.lower().removesuffix("executionprovider"): name for name in available}
    try:
        return [by_word[name.lower().removesuffix("executionprovider")] for name in asked] or [_CPU]
    except KeyError as missing:
        raise ConfigurationError(
            f"--provider {missing.args[0]}: this ONNX Runtime has only {', '.join(available)}"
        ) from None


def open_session(wishes: Wishes, profile_folder: Path | None = None) -> Any:
    """With a folder, the session profiles itself."""
    options, providers = onnxruntime.SessionOptions(), resolve_providers(wishes.providers)
    if profile_folder is not None:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile_folder / "profile")
    options.log_severity_level = _FATAL_ONLY
    if wishes.threads is not None:
        options.intra_op_num_threads = wishes.threads
    try:
        for library in wishes.libraries:
            options.register_custom_ops_library(str(library.absolute()))
        # Left to fall back, it would quietly measure the CPU instead.
        session = onnxruntime.InferenceSession(
            str(wishes.path), options, providers=providers, enable_fallback=False
        )
    except Exception as error:
        raise ModelError(f"cannot load {wishes.path}: {one_line(error)}") from error
    for provider in providers:
        if provider not in session.get_providers():
            raise ModelError(f"cannot load {wishes.path}: {provider} failed to start")
    return session
