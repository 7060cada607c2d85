"""The loader for onert, which takes a model's file or an nnpackage's folder."""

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
from otel_infer._tools.profiling.loading import InputSpec, LoadedModel, LoadOptions, model_errors
from otel_infer._util.errors import ConfigurationError, ModelError
from otel_infer._util.text import one_line

# The fields' offsets in their flatbuffer tables, which are the same in both formats.
_SIGNATURE_DEFS, _KEY, _SUBGRAPH_INDEX = 18, 8, 12
_TRIAL: Final = Path(__file__).with_name("onert_trial.py")
_SUFFIXES: Final = (".circle", ".tflite")


def _read_signatures(path: Path) -> dict[str, int]:
    """Return each signature's subgraph index, by its key. onert must have accepted the file."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        model, subgraphs = Table(data, int.from_bytes(data[:4], "little")), {}
        vector = model.Offset(_SIGNATURE_DEFS)
        for number in range(vector and model.VectorLen(vector)):
            entry = Table(data, model.Indirect(model.Vector(vector) + 4 * number))
            key = entry.String(entry.Pos + offset) if (offset := entry.Offset(_KEY)) else b""
            subgraphs[key.decode(errors="replace")] = entry.GetSlot(_SUBGRAPH_INDEX, 0, Uint32Flags)
        return subgraphs


def _backends(options: LoadOptions) -> str:
    files = (Path(onert.__file__).parent / "native").rglob("libbackend_*.so")
    known = sorted({file.stem.removeprefix("libbackend_") for file in files} - {"train"})
    # onert would pass over an unknown one in silence.
    for name in options.providers:
        if name.lower() not in known:
            raise ConfigurationError(f"--provider {name}: this onert has only {', '.join(known)}")
    return ";".join(options.providers).lower() or "cpu"


@functools.cache
def _trial_problem(path: Path, backends: str) -> str | None:
    if not path.is_dir() and path.suffix not in _SUFFIXES:
        return f"onert takes a file that ends in {' or '.join(_SUFFIXES)}, or an nnpackage"
    try:
        run_trial(_TRIAL, onert, arguments=[str(path), backends])
    except TrialError as error:
        return str(error) if error.kind in ("failed", "crashed") else None
    return None


def _load_problem(options: LoadOptions) -> str | None:
    """Return why the model cannot be loaded, or None. The first call starts a trial process."""
    if options.threads is not None:
        raise ConfigurationError(
            "--threads: onert has no setting that limits all its threads (see its NUM_THREADS)"
        )
    return _trial_problem(options.path, _backends(options))


def check(options: LoadOptions) -> None:
    _load_problem(options)  # `load` raises it, where it is recorded.


class _InputBinder:
    """Sets a session's inputs. It does without `infer`, which cannot feed a quantized input."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._is_prepared = False
        self.inputs = [
            InputSpec(f"input{index}", info.dtype, [dim if dim >= 0 else None for dim in info.dims])
            for index, info in enumerate(session.get_inputs_tensorinfo())
        ]

    def prepare(self) -> None:
        if not self._is_prepared:
            self._session.set_prepare_config(prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
            self._session.prepare()
            self._is_prepared = True

    def bind(self, feeds: Mapping[str, Any]) -> Callable[[], object]:
        session, arrays = self._session, [feeds[spec.name] for spec in self.inputs]
        for index, info in enumerate(session.get_inputs_tensorinfo()):
            if info.dims != list(arrays[index].shape):
                info.dims = list(arrays[index].shape)
                session.set_input_tensorinfo(index, info)
        self.prepare()
        session.set_inputs(len(arrays), arrays)
        return lambda: session.run()


def _signature_notes(path: Path) -> list[str]:
    if path.is_dir():
        path /= json.loads((path / "metadata" / "MANIFEST").read_bytes())["models"][0]
    signatures = _read_signatures(path) if path.suffix in _SUFFIXES else {}
    if not (others := [key for key, subgraph in signatures.items() if subgraph]):
        return []
    first = "".join(f", the signature {key}" for key in signatures if key not in others)
    return [f"onert runs only the first subgraph{first}. The model also has {', '.join(others)}."]


def load(options: LoadOptions) -> LoadedModel:
    if problem := _load_problem(options):
        raise ModelError(f"cannot load {options.path}: {problem}")
    with model_errors(f"cannot load {options.path}"):
        session = onert.infer.session(str(options.path), _backends(options))
    return describe(session, options)


def describe(session: Any, options: LoadOptions) -> LoadedModel:
    with model_errors(f"cannot load {options.path}"):
        binder = _InputBinder(session)
        if not any(None in (spec.shape or ()) for spec in binder.inputs):
            binder.prepare()  # Otherwise it is compiled for the shapes that it is given.
    try:
        notes = _signature_notes(options.path)
    except (OSError, ValueError, LookupError, struct.error) as error:
        notes = [f"onert runs only the first subgraph. Any others are unknown: {one_line(error)}"]

    def outputs(result: None) -> list[Any]:
        return [session.get_output(index) for index in range(session.output_size())]

    return LoadedModel(session, binder.inputs, binder.bind, notes, outputs=outputs)
