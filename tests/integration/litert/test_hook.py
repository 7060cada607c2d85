"""The delegate beside other delegates and interpreters, and as models come and go."""

import ctypes
import gc
import sys

import pytest

from support import litert_models as models
from support.litert_interpreters import (
    LOOKUP,
    LOOKUP_JOBS,
    LOOKUP_TREE,
    MISSING,
    SIZE,
    interpreter_of,
    plan_of,
)
from support.litert_models import outputs
from support.processes import run_program


def test_another_interpreter_within_a_run_keeps_its_nodes_to_itself(
    hook, captured, without_xnnpack
):
    from otel_infer.litert import Interpreter

    inner = captured.telemetry.instrument(
        interpreter_of(models.nonzero(), **without_xnnpack), name="inner"
    )

    class Outer(Interpreter):
        def _ensure_safe(self):  # LiteRT's `invoke` begins with it.
            if vars(self).pop("calls_inner", False):
                outputs(inner, x=[1] * 8)

        def invoke(self):
            self.calls_inner = True
            super().invoke()

    outer = captured.telemetry.instrument(Outer(None, models.lookup(), []), name="m")
    outputs(outer, **LOOKUP)
    nested = "m\n  infer inner\n    places\n    floats\n    y\n"
    assert captured.tree() == LOOKUP_TREE.replace("m\n", nested, 1)
    captured.telemetry.uninstrument(inner)  # Its kernels are still wrapped.
    captured.clear()
    outputs(outer, **LOOKUP)
    assert captured.tree() == LOOKUP_TREE


class FixesShapes:
    """Another delegate. LiteRT takes all delegates out and applies them again at each resize."""

    def __init__(self):
        self._prepare = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
        self._fields = (ctypes.c_void_p * 16)(None, ctypes.cast(self._prepare, ctypes.c_void_p))

    def _get_native_delegate_pointer(self):
        return ctypes.addressof(self._fields)


def test_it_works_beside_a_delegate_that_fixes_shapes(litert, np, traced, captured):
    timed = traced(models.lookup(), experimental_delegates=[FixesShapes()])
    plain = litert.Interpreter(None, models.lookup(), [FixesShapes()])
    for length in (1, 4, 2):
        captured.clear()
        inputs = {"x": np.arange(4 * length).reshape(-1, 4), "rows": [0, length - 1]}
        assert (outputs(timed, **inputs)[0] == outputs(plain, **inputs)[0]).all()
        assert plan_of(timed) == plan_of(plain)
        assert captured.tree() == LOOKUP_TREE
        assert captured.span("picked").attributes[SIZE] == 16 * length + 40
        assert captured.span("xnnpack to squared").attributes.get(SIZE) in (96 * length, None)


def test_delegates_that_were_copied_to_another_interpreter_are_not_trusted(traced, captured):
    first = traced(models.lookup())
    traced(models.nonzero(), experimental_delegates=first._delegates)
    gc.collect()
    assert outputs(first, **LOOKUP)[0][0].tolist() == [8, 32, 72, 128]
    assert captured.tree() == "infer m"
    assert "cannot be timed" in captured.span("infer m").attributes[MISSING]


def test_models_can_be_loaded_and_freed_for_ever(hook, traced, captured):
    model = models.lookup()
    gc.collect()
    probes = sys.getrefcount(hook.Probe)
    for _ in range(600):  # more than there are wrappers for kernels
        captured.clear()
        outputs(traced(model), **LOOKUP)
    assert captured.tree() == LOOKUP_TREE
    gc.collect()
    gc.collect()
    assert sys.getrefcount(hook.Probe) <= probes + 2


def test_freed_graphs_are_never_read(traced, captured):
    interpreter = traced(models.lookup())
    outputs(interpreter, **LOOKUP)
    (probe,) = interpreter._delegates
    interpreter.__del__()
    with pytest.raises((AttributeError, RuntimeError)):
        interpreter.invoke()
    with pytest.raises(LookupError):
        probe.describe(1)


def test_a_forked_child_has_its_own_jobs(hook, model_file):
    printed = run_program("litert/serve.py", "fork").stdout
    assert printed.splitlines() == ["64.0 infer model", *LOOKUP_JOBS] * 4
