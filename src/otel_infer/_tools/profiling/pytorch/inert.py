"""Checks a .pt2 file, and copies the parts of it that cannot run code.

PyTorch evaluates its symbolic sizes and guards, imports the modules that its layouts of arguments
name, calls whatever a node names, and writes its names into Python source. What a run does not need
is dropped. All other text must be one plain word, unless its field has a rule here.

`torch.export.load` unpickles without limits, and loads any shared library that it finds. It is
given only this copy, so nothing depends on its reading a zip file as Python's `zipfile` does.
"""

import ast
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Final

import torch

from otel_infer._tools.profiling.loading import OwnCodeError
from otel_infer._util.errors import ConfigurationError

_WORD: Final = re.compile(r"\w*", re.ASCII)
_ATTRIBUTE: Final = re.compile(r"(?!(.*\.)?__)[\w.-]+", re.ASCII)
_ATTRIBUTE_FIELDS: Final = ("parameter_name", "buffer_name", "tensor_constant_name")
_TEXT_FIELDS: Final = ("name", "as_name", "target", "as_operator", "expr_str", *_ATTRIBUTE_FIELDS)
_BY_NAME: Final = re.compile(r"\w+_values|as_string_to_argument|opset_version")  # no fields within

_ARITHMETIC: Final = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|[lr]shift"
    r"|eq|ne|[lg][te]|and_|or_|xor)|math\.(trunc|floor|ceil)"
    r"|torch\._?sym_(not|int|float|ite|max|min|sum|sqrt)"
)
_CONTROL_FLOW: Final = re.compile(
    r"torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|associative_scan"
    r"|wrap_with_set_grad_enabled|wrap_with_autocast|auto_functionalized(_v2)?)"
)
_OPERATOR: Final = re.compile(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)", re.ASCII)
_OF_TENSORS: Final = ("aten", "prims", "quantized", "quantized_decomposed")
_WITH_FILES: Final = ("from_file",)

_SYMBOL: Final = re.compile(r"[a-z]{1,2}\d+|oo|zoo|nan|true|false")
_NUMBER: Final = re.compile(r"[-+\d.e]+")
_FUNCTIONS: Final = re.compile(
    "Symbol|Integer|Rational|Float|Add|Mul|Pow|Max|Min|Abs|floor|ceiling|And|Or|Not|Eq|Ne"
    "|(Une|E)quality|(Strict)?(Less|Greater)Than|Piecewise|ExprCondPair|Where|Identity"
    "|(Python)?Mod|ModularIndexing|(Floor|Clean|Ceil|IntTrue|FloatTrue)Div|[LR]Shift"
    "|(Ceil|Floor|Trunc|Round)ToInt|(Trunc)?ToFloat|RoundDecimal|PowByNatural|FloatPow"
)
_FORMULA: Final = re.compile(r"[\w ()',=.+*/<>-]{1,10000}", re.ASCII)
_PROGRAM: Final = "models/model.json"
_EXAMPLES: Final = "data/sample_inputs/model.pt"  # a pickle
_HEADERS: Final = ("archive_format", "archive_version", "byteorder", ".data/version")
# Each folder, and the names of its files of plain numbers. PyTorch unpickles other constants.
_TENSORS: Final = {"weights": re.compile(r"weight_\d+"), "constants": re.compile(r"tensor_\d+")}
_MOST_JSON_BYTES: Final = 1 << 29


class Checker:
    """Its methods raise OwnCodeError."""

    def __init__(self, custom_operators: Collection[str]) -> None:
        self._custom = custom_operators
        self._registered = frozenset(torch._C._dispatch_get_all_op_names())

    def program(self, program: Any) -> Any:
        """The same program, which takes and returns flat tuples."""
        module = program["graph_module"]
        specs = module["signature"]
        inputs = sum("user_input" in s or "constant_input" in s for s in specs["input_specs"])
        outputs = sum("user_output" in spec for spec in specs["output_specs"])
        for formula in program["range_constraints"]:
            _check_formula(formula)
        self._check(list(program["range_constraints"].values()))
        kept = {
            "graph_module": {"graph": module["graph"], "signature": specs},
            **{key: program[key] for key in ("opset_version", "schema_version", "verifiers")},
        }
        self._check(kept)
        call = {
            "inputs": [],
            "outputs": [],
            "in_spec": json.dumps([1, _tuple([_flat(inputs), _branch("dict", "[]", [])])]),
            "out_spec": json.dumps([1, _flat(outputs)]),
        }
        kept["graph_module"]["module_call_graph"] = [{"fqn": "", "signature": call}]
        return {**kept, "range_constraints": program["range_constraints"]}

    def tensor(self, name: str, description: Any) -> None:
        _check_text(_ATTRIBUTE, name)
        self._check(description)

    def _check(self, value: Any, field: str = "", in_node: bool = False) -> None:
        """It also empties the nodes' metadata."""
        if field in _TEXT_FIELDS and isinstance(value, list | dict):
            # SymPy, for one, would evaluate the text within it.
            raise OwnCodeError(f"it has a {field} that is not text")
        if isinstance(value, list):
            for item in value:
                self._check(item, field, in_node)
        elif isinstance(value, dict):
            has_fields = not _BY_NAME.fullmatch(field)
            if field == "nodes":
                value["metadata"] = {}
            if field == "as_graph":
                _check_text(_ATTRIBUTE, value["name"])
            for key, item in value.items():
                _check_text(_WORD, key)
                within = (in_node or field == "nodes") and key != "graph"
                self._check(item, key if has_fields else "", within)
        elif not isinstance(value, str):
            return
        elif field in ("target", "as_operator"):
            self._check_operator(value)
        elif field == "expr_str":
            _check_formula(value)
        elif field in _ATTRIBUTE_FIELDS:
            _check_text(_ATTRIBUTE, value)
        elif field in ("as_float", "as_floats") and value == "-Infinity":
            return
        elif not (in_node and field in ("as_string", "as_strings")):  # PyTorch quotes those.
            _check_text(_WORD, value)

    def _check_operator(self, target: str) -> None:
        if _ARITHMETIC.fullmatch(target) or _CONTROL_FLOW.fullmatch(target):
            return
        if found := _OPERATOR.fullmatch(target):
            space, name, overload = found.groups()
            whole = f"{space}::{name}.{overload}".removesuffix(".default")
            # The dispatcher's list lacks TorchScript's own operators, some of which write files.
            is_known = whole in self._registered
            if whole in self._custom or (
                is_known and space in _OF_TENSORS and name not in _WITH_FILES
            ):
                return
            if not is_known and space not in _OF_TENSORS:
                raise ConfigurationError(
                    f"the model calls {whole[:80]}, which PyTorch lacks: "
                    "pass its library with --custom-ops"
                )
        raise OwnCodeError(f"it calls {target[:80]!r}, which is not known to be harmless")


def _branch(kind: str, context: str, children: list[Any]) -> dict[str, Any]:
    return {"type": f"builtins.{kind}", "context": context, "children_spec": children}


def _tuple(children: list[Any]) -> dict[str, Any]:
    return _branch("tuple", "null", children)


def _flat(leaves: int) -> dict[str, Any]:
    return _tuple([{"type": None, "context": None, "children_spec": []}] * leaves)


def _check_text(pattern: re.Pattern[str], text: str) -> None:
    if not pattern.fullmatch(text):
        raise OwnCodeError(f"it has the name {text[:80]!r}, which would become Python source")


def _check_formula(text: str) -> None:
    try:
        is_plain = _FORMULA.fullmatch(text) and _is_arithmetic(ast.parse(text, mode="eval").body)
    except SyntaxError:
        is_plain = False
    if not is_plain:
        raise OwnCodeError(f"it has the size {text[:80]!r}, which is not plain arithmetic")


def _is_arithmetic(node: ast.AST) -> bool:
    match node:
        case ast.Constant(value=int() | float()):
            return True
        case ast.Name(id=name):
            return bool(_SYMBOL.fullmatch(name))
        case ast.UnaryOp(operand=operand):
            return _is_arithmetic(operand)
        case ast.BinOp(left=left, right=right):
            return _is_arithmetic(left) and _is_arithmetic(right)
        case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords):
            parts = [keyword.value for keyword in keywords]
            match name, args:
                # Other functions would evaluate a string.
                case "Symbol" | "Float", [ast.Constant(value=str(text))]:
                    is_allowed = (_SYMBOL if name == "Symbol" else _NUMBER).fullmatch(text)
                case _:
                    is_allowed, parts = _FUNCTIONS.fullmatch(name), [*args, *parts]
            return bool(is_allowed) and all(map(_is_arithmetic, parts))
    return False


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
