"""Default names for interpreters, and names for their inputs."""

import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Final

from otel_infer._adapters import Host
from otel_infer._runtimes.litert.construction import PATH
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.text import encodable

_UNNAMED: Final = "tflite"
_TENSORS_TO_TRY: Final = 256


def default_name(host: Host, interpreter: Any) -> str:
    given = getattr(interpreter, PATH, None) or _mapped_file(interpreter)
    if not given:
        return host.names.distinct(_identity(interpreter), _UNNAMED)
    path = Path(os.fsdecode(given)).absolute()
    usual = encodable(path.stem)
    return host.names.of_file(path, usual)


def _identity(interpreter: Any) -> Hashable:
    content = getattr(interpreter, "_model_content", None)
    if isinstance(content, bytes):
        return hash(content)
    return interpreter._interpreter.NumTensors(0), *named_inputs(interpreter)


def named_inputs(interpreter: Any) -> dict[str, int]:
    """The index of each input's tensor. A file need not give them names, nor distinct ones."""
    graph, found = interpreter._interpreter, {}
    for index in graph.InputIndices().tolist():
        try:
            name = graph.TensorName(index, 0)
        except ValueError:  # It is not UTF-8.
            pass_on_interruption()
            name = ""
        found[name if name and name not in found else f"tensor{index}"] = index
    return found


def _mapped_file(interpreter: Any) -> str | None:
    """For one that we did not see being made: LiteRT maps its file, and the weights lie there."""
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        pass_on_interruption()
        return None
    mapped = [line.split(maxsplit=5) for line in lines if line.endswith(".tflite")]
    files = {range(*(int(end, 16) for end in row[0].split("-"))): row[5] for row in mapped}
    for index in range(
        min(interpreter._interpreter.NumTensors(0), _TENSORS_TO_TRY if files else 0)
    ):
        try:
            address = interpreter.tensor(index)().ctypes.data
        except ValueError:  # It has no memory yet.
            pass_on_interruption()
            continue
        for addresses, path in files.items():
            if address in addresses:
                return path
    return None
