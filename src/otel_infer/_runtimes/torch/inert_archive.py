"""Copies the parts of a .pt2 file that cannot run code.

`torch.export.load` unpickles without limits, and loads any shared library that it finds. It is
given only this copy, so nothing depends on its reading a zip file as Python's `zipfile` does.
"""

import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Final

from otel_infer._runtimes.torch.inert_program import Checker
from otel_infer._runtimes.torch.own_code import OwnCodeError

_PROGRAM: Final = "models/model.json"
_EXAMPLES: Final = "data/sample_inputs/model.pt"  # a pickle
_HEADERS: Final = ("archive_format", "archive_version", "byteorder", ".data/version")
# Each folder, and the names of its files of plain numbers. PyTorch unpickles other constants.
_TENSORS: Final = {"weights": re.compile(r"weight_\d+"), "constants": re.compile(r"tensor_\d+")}
_MOST_JSON_BYTES: Final = 1 << 29


def inert_copy(path: Path, custom_operators: Collection[str]) -> tuple[IO[bytes], bool]:
    """A temporary file, and whether guards were left out of it. Raises OwnCodeError."""
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(file, "w") as copy:
            had_guards = _copy(source, copy, Checker(custom_operators))
        on_failure.pop_all()
    file.seek(0)
    return file, had_guards


def _copy(source: zipfile.ZipFile, copy: zipfile.ZipFile, checker: Checker) -> bool:
    entries = {entry.filename.partition("/")[2]: entry for entry in source.infolist()}

    def entry_of(name: str) -> zipfile.ZipInfo:
        if name not in entries:
            raise ValueError(f"it lacks {name}")
        return entries[name]

    def read(name: str) -> bytes:
        if entry_of(name).file_size > _MOST_JSON_BYTES:
            raise ValueError(f"its {name} is over {_MOST_JSON_BYTES >> 20} MiB")
        return source.read(entries[name])

    tables = {kind: f"data/{kind}/model_{kind}_config.json" for kind in _TENSORS}
    if not all(name in entries for name in tables.values()):
        raise OwnCodeError("its weights are a pickle, as PyTorch wrote them before version 2.9")
    program = json.loads(read(_PROGRAM))
    had_guards = bool(program.get("guards_code"))
    copy.writestr(f"model/{_PROGRAM}", json.dumps(checker.program(program)))
    copy.writestr(f"model/{_EXAMPLES}", b"")
    raw: list[str] = [name for name in _HEADERS if name in entries]
    for kind, table in tables.items():
        tensors = json.loads(read(table))["config"]
        for name, tensor in tensors.items():
            if tensor["use_pickle"] or not _TENSORS[kind].fullmatch(tensor["path_name"]):
                raise OwnCodeError(f"{name[:80]!r} among its {kind} is a pickle")
            checker.tensor(name, tensor)
            raw.append(f"data/{kind}/{tensor['path_name']}")
        copy.writestr(f"model/{table}", json.dumps({"config": tensors}))
    for name in dict.fromkeys(raw):
        with (
            source.open(entry_of(name)) as data,
            copy.open(f"model/{name}", "w", force_zip64=True) as target,
        ):
            shutil.copyfileobj(data, target, 1 << 20)
    return had_guards
