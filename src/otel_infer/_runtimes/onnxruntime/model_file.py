"""Loads a model file for `otel-infer profile`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import onnxruntime

from otel_infer._model import attributes as names
from otel_infer._runtimes.onnxruntime import profile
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


@dataclass(frozen=True, slots=True)
class ModelFile:
    path: Path
    name: str
    providers: Sequence[str]
    threads: int | None
    profile_folder: Path | None  # given only where its sessions must profile themselves
    libraries: Sequence[Path] = ()  # of custom operators

    @property
    def described(self) -> dict[str, Any]:
        """The arguments of its loads and runs."""
        backend = {names.BACKEND: ", ".join(self.providers)}
        return {"model": self.name, "runtime": profile.RUNTIME, "attributes": backend}

    def load(self) -> Any:
        options = onnxruntime.SessionOptions()
        if self.profile_folder is not None:
            options.enable_profiling = True
            options.profile_file_prefix = str(self.profile_folder / "profile")
        options.log_severity_level = _FATAL_ONLY
        if self.threads is not None:
            options.intra_op_num_threads = self.threads
        try:
            for library in self.libraries:
                options.register_custom_ops_library(str(library.absolute()))
            # Left to fall back, it would quietly measure the CPU instead.
            session = onnxruntime.InferenceSession(
                str(self.path), options, providers=self.providers, enable_fallback=False
            )
        except Exception as error:
            raise ModelError(f"cannot load {self.path}: {one_line(error)}") from error
        for provider in self.providers:
            if provider not in session.get_providers():
                raise ModelError(f"cannot load {self.path}: {provider} failed to start")
        return session
