"""Loads a model's file, or an nnpackage's folder, for `otel-infer profile`."""

import functools
import json
import mmap
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final

import onert
from flatbuffers.number_types import Uint32Flags
from flatbuffers.table import Table
from onert.native.libnnfw_api_pybind import prepare_config

from otel_infer._runtimes.hooks import TrialError, run_trial
from otel_infer._tools.profiling.loading import Declared, Loaded, LoadOptions
from otel_infer._util.errors import ConfigurationError, ModelError
from otel_infer._util.text import one_line

# The places of the fields in the tables of both formats' schemas.
_SIGNATURE_DEFS, _KEY, _SUBGRAPH_INDEX = 18, 8, 12
_TRIAL: Final = Path(__file__).with_name("onert_trial.py")
_SUFFIXES: Final = (".circle", ".tflite")


def signatures_in(path: Path) -> dict[str, int]:
    """The index of each one's subgraph. onert must have accepted the file."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        model, found = Table(data, int.from_bytes(data[:4], "little")), {}
        listed = model.Offset(_SIGNATURE_DEFS)
        for number in range(listed and model.VectorLen(listed)):
            one = Table(data, model.Indirect(model.Vector(listed) + 4 * number))
            key = one.String(one.Pos + at) if (at := one.Offset(_KEY)) else b""
            found[key.decode(errors="replace")] = one.GetSlot(_SUBGRAPH_INDEX, 0, Uint32Flags)
        return found


def _backends(options: LoadOptions) -> str:
    files = (Path(onert.__file__).parent / "native").rglob("libbackend_*.so")
    known = sorted({file.stem.removeprefix("libbackend_") for file in files} - {"train"})
    # onert would pass over an unknown one in silence.
    for name in options.providers:
        if name.lower() not in known:
            raise ConfigurationError(f"--provider {name}: this onert has only {', '.join(known)}")
    return ";".join(options.providers).lower() or "cpu"


@functools.cache
def _problem_of(path: Path, backends: str) -> str | None:
    if not path.is_dir() and path.suffix not in _SUFFIXES:
        return f"onert takes a file that ends in {' or '.join(_SUFFIXES)}, or an nnpackage"
    try:
        run_trial(_TRIAL, onert, arguments=[str(path), backends])
    except TrialError as error:
        return str(error) if error.kind in ("failed", "crashed") else None
    return None


def _problem(options: LoadOptions) -> str | None:
    """Why the model cannot be loaded, if so. Ask before timing a load, as this starts a process."""
    if options.threads is not None:
        raise ConfigurationError(
            "--threads: onert has no setting that limits all its threads (see its NUM_THREADS)"
        )
    return _problem_of(options.path, _backends(options))


def check(options: LoadOptions) -> None:
    _problem(options)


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


def load(options: LoadOptions) -> Loaded:
    if problem := _problem(options):
        raise ModelError(f"cannot load {options.path}: {problem}")
    try:
        session = onert.infer.session(str(options.path), _backends(options))
        feeder = _Feeder(session)
        if not any(None in (one.shape or ()) for one in feeder.inputs):
            feeder.prepare()  # Otherwise it is compiled for the shapes that it is given.
    except Exception as error:
        raise ModelError(f"cannot load {options.path}: {one_line(error)}") from error
    try:
        notes = _notes(options.path)
    except (OSError, ValueError, LookupError, struct.error) as error:
        notes = [f"onert runs only the first subgraph. Any others are unknown: {one_line(error)}"]
    return Loaded(session, feeder.inputs, feeder.bind, notes)
