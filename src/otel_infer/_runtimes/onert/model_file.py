"""Loads a model's file, or an nnpackage's folder, for `otel-infer profile`."""

import functools
import json
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final

import onert
from onert.native.libnnfw_api_pybind import prepare_config

from otel_infer._runtimes.hooks import TrialError, run_trial
from otel_infer._runtimes.model_files import Declared, Loaded, Wishes
from otel_infer._runtimes.onert.signatures import signatures_in
from otel_infer._util.errors import ConfigurationError, ModelError
from otel_infer._util.text import one_line

_TRIAL: Final = Path(__file__).with_name("loading_trial.py")
_SUFFIXES: Final = (".circle", ".tflite")


def _backends(wishes: Wishes) -> str:
    files = (Path(onert.__file__).parent / "native").rglob("libbackend_*.so")
    known = sorted({file.stem.removeprefix("libbackend_") for file in files} - {"train"})
    # onert would pass over an unknown one in silence.
    for name in wishes.providers:
        if name.lower() not in known:
            raise ConfigurationError(f"--provider {name}: this onert has only {', '.join(known)}")
    return ";".join(wishes.providers).lower() or "cpu"


@functools.cache
def _problem_of(path: Path, backends: str) -> str | None:
    if not path.is_dir() and path.suffix not in _SUFFIXES:
        return f"onert takes a file that ends in {' or '.join(_SUFFIXES)}, or an nnpackage"
    try:
        run_trial(_TRIAL, onert, arguments=[str(path), backends])
    except TrialError as error:
        return str(error) if error.kind in ("failed", "crashed") else None
    return None


def check(wishes: Wishes) -> str | None:
    """Why the model cannot be loaded, if so. Ask before timing a load, as this starts a process."""
    if wishes.threads is not None:
        raise ConfigurationError(
            "--threads: onert has no setting that limits all its threads (see its NUM_THREADS)"
        )
    return _problem_of(wishes.path, _backends(wishes))


class _Feeder:
    """It does without `infer`, which cannot feed a quantized input."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._is_prepared = False
        self.inputs = [
            Declared(f"input{index}", info.dtype, [dim if dim >= 0 else None for dim in info.dims])
            for index, info in enumerate(session.get_inputs_tensorinfo())
        ]

    def prepare(self) -> None:
        if not self._is_prepared:
            self._session.set_prepare_config(prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
            self._session.prepare()
            self._is_prepared = True

    def bind(self, feeds: Mapping[str, Any]) -> Callable[[], object]:
        session, arrays = self._session, [feeds[one.name] for one in self.inputs]
        for index, info in enumerate(session.get_inputs_tensorinfo()):
            if info.dims != list(arrays[index].shape):
                info.dims = list(arrays[index].shape)
                session.set_input_tensorinfo(index, info)
        self.prepare()
        session.set_inputs(len(arrays), arrays)
        return lambda: session.run()


def _notes(path: Path) -> list[str]:
    if path.is_dir():
        path /= json.loads((path / "metadata" / "MANIFEST").read_bytes())["models"][0]
    signatures = signatures_in(path) if path.suffix in _SUFFIXES else {}
    if not (others := [key for key, subgraph in signatures.items() if subgraph]):
        return []
    first = "".join(f", the signature {key}" for key in signatures if key not in others)
    return [f"onert runs only the first subgraph{first}. The model also has {', '.join(others)}."]


def load(wishes: Wishes) -> Loaded:
    if problem := check(wishes):
        raise ModelError(f"cannot load {wishes.path}: {problem}")
    try:
        session = onert.infer.session(str(wishes.path), _backends(wishes))
        feeder = _Feeder(session)
        if not any(None in (one.shape or ()) for one in feeder.inputs):
            feeder.prepare()  # Otherwise it is compiled for the shapes that it is given.
    except Exception as error:
        raise ModelError(f"cannot load {wishes.path}: {one_line(error)}") from error
    try:
        notes = _notes(wishes.path)
    except (OSError, ValueError, LookupError, struct.error) as error:
        notes = [f"onert runs only the first subgraph. Any others are unknown: {one_line(error)}"]
    return Loaded(session, feeder.inputs, feeder.bind, notes)
