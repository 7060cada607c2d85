"""Rules that the check of imports in `make lint` cannot see."""

import ast
from pathlib import Path

import otel_infer as oi

PACKAGE = Path(oi.__file__).parent


def private_members(files, of_self):
    return {
        node.attr
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.startswith("__")
        and (ast.unparse(node.value) == "self") == of_self
    }


def test_adapters_touch_no_private_member_of_the_layers_below():
    adapters = set((PACKAGE / "_runtimes").rglob("*.py"))
    below = [
        file
        for layer in ("_run", "_setup", "_delivery")
        for file in (PACKAGE / layer).rglob("*.py")
    ]
    ours = private_members(below, of_self=True)
    assert {"_recorder", "_destinations"} <= ours, "the search finds nothing"
    assert private_members(adapters, of_self=False) & ours <= {"_replace"}  # a named tuple's
