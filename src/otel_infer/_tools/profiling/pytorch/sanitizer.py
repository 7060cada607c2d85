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

from otel_infer._tools.profiling.loading import UntrustedCodeError
from otel_infer._util.errors import ConfigurationError

_WORD: Final = re.compile(r"\w*", re.ASCII)
_ATTRIBUTE: Final = re.compile(r"(?!(.*\.)?__)[\w.-]+", re.ASCII)
_ATTRIBUTE_FIELDS: Final = ("parameter_name", "buffer_name", "tensor_constant_name")
_TEXT_FIELDS: Final = ("name", "as_name", "target", "as_operator", "expr_str", *_ATTRIBUTE_FIELDS)
# The keys within these are names, and not fields.
_MAPPING_FIELDS: Final = re.compile(r"\w+_values|as_string_to_argument|opset_version")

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
_TENSOR_NAMESPACES: Final = ("aten", "prims", "quantized", "quantized_decomposed")
_FILE_OPERATORS: Final = ("from_file",)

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
_RAW_TENSOR_FILES: Final = {
    "weights": re.compile(r"weight_\d+"),
    "constants": re.compile(r"tensor_\d+"),
}
_MAX_JSON_BYTES: Final = 1 << 29


class _Sanitizer:
    """Walks the JSON of a .pt2 file, and raises UntrustedCodeError for text that could run."""

    def __init__(self, custom_operators: Collection[str]) -> None:
        self._custom = custom_operators
        self._registered = frozenset(torch._C._dispatch_get_all_op_names())

    def sanitize_program(self, program: Any) -> Any:
        """Return the parts of the program that a run needs, made to take and return flat tuples."""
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
            "in_spec": json.dumps(
                [1, _tuple_spec([_flat_spec(inputs), _tree_spec("dict", "[]", [])])]
            ),
            "out_spec": json.dumps([1, _flat_spec(outputs)]),
        }
        kept["graph_module"]["module_call_graph"] = [{"fqn": "", "signature": call}]
        return {**kept, "range_constraints": program["range_constraints"]}

    def check_tensor(self, name: str, description: Any) -> None:
        _check_text(_ATTRIBUTE, name)
        self._check(description)

    def _check(self, value: Any, field: str = "", in_node: bool = False) -> None:
        """Check all the text in a value by its field's rule, and empty the nodes' metadata."""
        if field in _TEXT_FIELDS and isinstance(value, list | dict):
            # SymPy, for one, would evaluate the text within it.
            raise UntrustedCodeError(f"it has a {field} that is not text")
        if isinstance(value, list):
            for item in value:
                self._check(item, field, in_node)
        elif isinstance(value, dict):
            has_fields = not _MAPPING_FIELDS.fullmatch(field)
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
        if match := _OPERATOR.fullmatch(target):
            namespace, name, overload = match.groups()
            full_name = f"{namespace}::{name}.{overload}".removesuffix(".default")
            # The dispatcher's list lacks TorchScript's own operators, some of which write files.
            is_known = full_name in self._registered
            is_harmless = namespace in _TENSOR_NAMESPACES and name not in _FILE_OPERATORS
            if full_name in self._custom or (is_known and is_harmless):
                return
            if not is_known and namespace not in _TENSOR_NAMESPACES:
                raise ConfigurationError(
                    f"the model calls {full_name[:80]}, which PyTorch lacks: "
                    "pass its library with --custom-ops"
                )
        raise UntrustedCodeError(f"it calls {target[:80]!r}, which is not known to be harmless")


def _tree_spec(kind: str, context: str, children: list[Any]) -> dict[str, Any]:
    return {"type": f"builtins.{kind}", "context": context, "children_spec": children}


def _tuple_spec(children: list[Any]) -> dict[str, Any]:
    return _tree_spec("tuple", "null", children)


def _flat_spec(leaves: int) -> dict[str, Any]:
    return _tuple_spec([{"type": None, "context": None, "children_spec": []}] * leaves)


def _check_text(pattern: re.Pattern[str], text: str) -> None:
    if not pattern.fullmatch(text):
        raise UntrustedCodeError(f"it has the name {text[:80]!r}, which would become Python source")


def _check_formula(text: str) -> None:
    try:
        is_plain = _FORMULA.fullmatch(text) and _is_arithmetic(ast.parse(text, mode="eval").body)
    except SyntaxError:
        is_plain = False
    if not is_plain:
        raise UntrustedCodeError(f"it has the size {text[:80]!r}, which is not plain arithmetic")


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


def sanitized_copy(path: Path, custom_operators: Collection[str]) -> tuple[IO[bytes], bool]:
    """Return the copy as a temporary file, and whether guards were left out of it."""
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(file, "w") as copy:
            had_guards = _copy(source, copy, _Sanitizer(custom_operators))
        on_failure.pop_all()
    file.seek(0)
    return file, had_guards


def _copy(source: zipfile.ZipFile, copy: zipfile.ZipFile, sanitizer: _Sanitizer) -> bool:
    entries = {entry.filename.partition("/")[2]: entry for entry in source.infolist()}

    def entry_of(name: str) -> zipfile.ZipInfo:
        if name not in entries:
            raise ValueError(f"it lacks {name}")
        return entries[name]

    def read(name: str) -> bytes:
        if entry_of(name).file_size > _MAX_JSON_BYTES:
            raise ValueError(f"its {name} is over {_MAX_JSON_BYTES >> 20} MiB")
        return source.read(entries[name])

    tables = {kind: f"data/{kind}/model_{kind}_config.json" for kind in _RAW_TENSOR_FILES}
    if not all(name in entries for name in tables.values()):
        raise UntrustedCodeError(
            "its weights are a pickle, as PyTorch wrote them before version 2.9"
        )
    program = json.loads(read(_PROGRAM))
    had_guards = bool(program.get("guards_code"))
    copy.writestr(f"model/{_PROGRAM}", json.dumps(sanitizer.sanitize_program(program)))
    copy.writestr(f"model/{_EXAMPLES}", b"")
    raw: list[str] = [name for name in _HEADERS if name in entries]
    for kind, table in tables.items():
        tensors = json.loads(read(table))["config"]
        for name, tensor in tensors.items():
            if tensor["use_pickle"] or not _RAW_TENSOR_FILES[kind].fullmatch(tensor["path_name"]):
                raise UntrustedCodeError(f"{name[:80]!r} among its {kind} is a pickle")
            sanitizer.check_tensor(name, tensor)
            raw.append(f"data/{kind}/{tensor['path_name']}")
        copy.writestr(f"model/{table}", json.dumps({"config": tensors}))
    for name in dict.fromkeys(raw):
        with (
            source.open(entry_of(name)) as data,
            copy.open(f"model/{name}", "w", force_zip64=True) as target,
        ):
            shutil.copyfileobj(data, target, 1 << 20)
    return had_guards
