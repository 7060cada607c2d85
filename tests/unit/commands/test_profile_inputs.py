"""The shapes that `otel-infer profile` gives a model's inputs."""

import numpy as np
import pytest

import otel_infer as oi
from otel_infer._tools.profiling.inputs import make_inputs
from otel_infer._tools.profiling.loading import InputSpec


def shapes_for(declared, dims=None, shapes=None, files=None):
    inputs = [InputSpec(name, "float32", shape) for name, shape in declared.items()]
    feeds = make_inputs(inputs, dims or {}, shapes or {}, files or {}).feeds
    return {name: list(array.shape) for name, array in feeds.items()}


@pytest.mark.parametrize(
    ("written", "size"),
    [
        ("past + new", 8),
        ("past+1", 6),
        ("2*past - new", 7),
        ("past-new", 2),
        ("(past + new)//2", 4),
        ("past + unseen", 6),
        ("batch-size", 1),
        ("past ** 99999999", 1),
        ("__import__('os').getpid() + 1", 1),
        ("past + 'a'", 1),
        ("(" * 5000, 1),
        ("past\0+1", 1),
    ],
)
def test_a_formula_is_worked_out_and_any_other_text_is_a_name(written, size):
    found = shapes_for({"a": ["past", "new"], "b": [written]}, {"past": 5, "new": 3})
    assert found["b"] == [size]


def test_a_formula_and_its_parts_can_each_be_set():
    assert shapes_for({"x": ["a + b"]}, {"a + b": 9}) == {"x": [9]}
    assert shapes_for({"x": ["a + b"]}, {"a": 9}) == {"x": [10]}


def test_a_shape_fixes_the_named_dimensions_of_other_inputs():
    declared = {"ids": ["batch", "length"], "mask": ["batch", "length + 2"]}
    assert shapes_for(declared, shapes={"ids": (2, 16)})["mask"] == [2, 18]


def test_dimensions_with_one_name_can_differ_and_then_tell_nothing(tmp_path):
    declared = {"x": ["dynamic", "dynamic"], "y": ["dynamic"]}
    np.save(file := tmp_path / "x.npy", np.zeros((2, 3), np.float32))
    expected = {"x": [2, 3], "y": [1]}
    assert shapes_for(declared, shapes={"x": (2, 3)}) == expected
    assert shapes_for(declared, files={"x": file}) == expected


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"shapes": {"z": (1,)}}, "--shape z: no such input; the model has x, y"),
        ({"shapes": {"x": (1,)}}, r"--shape x: it is \[1\]; the model takes \['n', 8\]"),
        ({"shapes": {"x": (1, 9)}}, r"it is \[1, 9\]"),
        ({"shapes": {"x": (1, 8)}, "dims": {"n": 2}}, r"the model takes \[2, 8\]"),
        ({"dims": {"n": 0}}, "give the dimension n - 1 no valid one"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(given, cause):
    with pytest.raises(oi.ConfigurationError, match=cause):
        shapes_for({"x": ["n", 8], "y": ["n - 1"]}, **given)
