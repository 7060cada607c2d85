"""A module's job has the shapes and the size that it had in that very run, or says it has none."""

import itertools
import json
import time
from collections import UserDict
from contextlib import nullcontext

import pytest

import otel_infer as oi
from otel_infer import testing
from otel_infer._util import caches

try:
    import torch
    from torch import nn
except ImportError:
    torch = nn = None

WEIGHTS = 4 * (4 * 8 + 8)


@pytest.fixture
def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU()).eval()


def described(captured, name):
    """Return the shapes and size of each job of this name, or None where they are unknown."""
    keys = ("infer.input.shapes", "infer.output.shapes", "infer.operation.size")
    found = [span.attributes for span in captured.spans if span.name == name]
    return [
        None
        if attributes.get("infer.operation.size_unknown")
        else tuple(attributes[key] for key in keys)
        for attributes in found
    ]


def linear(rows, dtype="float32", scale=1):
    return f"{dtype}[{rows},4]", f"{dtype}[{rows},8]", scale * (WEIGHTS + 4 * 12 * rows)


def test_each_run_has_its_own(captured, mlp):
    captured.telemetry.instrument(mlp)
    for rows in (1, 5) * 6:
        mlp(torch.ones(rows, 4))
    mlp.double()(torch.ones(1, 4, dtype=torch.float64))
    assert described(captured, "0") == [linear(1), linear(5)] * 6 + [linear(1, "float64", 2)]
    assert described(captured, "1")[0] == ("float32[1,8]", "float32[1,8]", 64)


def test_a_shape_that_depends_on_values_is_that_of_its_own_run(captured):
    class Positive(nn.Module):
        def forward(self, x):
            return x[x > 0]

    model, counts = captured.telemetry.instrument(nn.Sequential(Positive())), [2] * 9 + [1, 0, 2]
    for count in counts:
        model((torch.arange(2) < count).float())
    assert [job[1] for job in described(captured, "0")] == [f"float32[{n}]" for n in counts]


class Sleepy(nn.Module if nn else object):
    def forward(self, x):
        if len(x) > 1:
            time.sleep(0.2)
        return x


def test_a_kept_run_has_the_shapes_of_its_slow_module_and_borrows_none(native, mlp):
    with testing.capture(oi.Detail(keep_if_slow=0.15)) as captured:
        model = captured.telemetry.instrument(nn.Sequential(Sleepy(), mlp[0]))
        for rows in (1, 1, 1, 5):
            model(torch.ones(rows, 4))
    assert described(captured, "0")[-1] == ("float32[5,4]", "float32[5,4]", 160)
    assert described(captured, "1")[-1] in (None, linear(5))


@pytest.mark.parametrize("under_a_mode", [False, True])
def test_tensors_are_found_in_lists_and_dicts(captured, under_a_mode):
    class Echo(nn.Module):
        def forward(self, *args, **kwargs):
            return {"all": [args[0], UserDict(kwargs)]}

    class Outer(nn.Sequential):
        def forward(self, x):
            return self[0]([x, None], 3, mask={"a": x.bool()})

    model = captured.telemetry.instrument(Outer(Echo()))
    with torch.device("cpu") if under_a_mode else nullcontext():
        model(torch.ones(2, 3))
    both = "float32[2,3], bool[2,3]"
    assert described(captured, "0") == [(both, both, 60)]


def test_the_cache_of_sized_jobs_is_bounded_over_all_models(captured, monkeypatch):
    monkeypatch.setattr(caches, "_MAX_ENTRIES", 50)
    models = [captured.telemetry.instrument(nn.Sequential(nn.ReLU())) for _ in range(10)]
    for rows, model in itertools.product(range(1, 21), models):
        model(torch.ones(rows))
    assert [job[0] for job in described(captured, "0")[::10]] == [
        f"float32[{rows}]" for rows in range(1, 21)
    ]
    assert 0 < sum(map(len, caches.ShapeCache._all.values())) <= 51


@pytest.mark.parametrize("under_a_mode", [False, True])
def test_shapes_that_come_again_use_up_no_more_of_that_cache(captured, mlp, under_a_mode):
    captured.telemetry.instrument(mlp)
    inputs, used = [torch.ones([1] * 6 * under_a_mode + [rows, 4]) for rows in (1, 5)], []
    for x in inputs * 4:
        with torch.device("cpu") if under_a_mode else nullcontext():
            mlp(x)
        used.append(caches.ShapeCache._entries)
    assert used[1:] == [used[1]] * 7


def test_a_tensor_of_many_axes_has_its_shape_under_a_mode(captured, mlp):
    model, x = captured.telemetry.instrument(mlp), torch.ones(1, 1, 1, 1, 1, 4)
    with torch.device("cpu"):
        model(x)
    assert described(captured, "0") == [("float32[1,1,1,1,1,4]", "float32[1,1,1,1,1,8]", 208)]


def test_the_exec_time_table_has_them(mlp, tmp_path):
    with oi.configure(exec_time=tmp_path / "times.json") as telemetry:
        telemetry.instrument(mlp)
        for rows in (1, 5):
            mlp(torch.ones(rows, 4))
    entries = json.loads((tmp_path / "times.json").read_text())["cpu"]["Linear"]
    assert [size for size, _ in entries["0"]] == [linear(1)[2], linear(5)[2]]


def test_a_shape_can_depend_on_an_integer_argument(captured, mlp):
    class Last(nn.Sequential):
        def forward(self, x, rows):
            return self[0](x[-rows:])

    model = captured.telemetry.instrument(Last(mlp[0]))
    for rows in (1, 1, 5):
        model(torch.ones(5, 4), rows=rows)
    assert described(captured, "0") == [linear(1), linear(1), linear(5)]


@pytest.mark.filterwarnings("ignore")
def test_packed_weights_leave_the_size_unknown(captured, mlp):
    model = torch.ao.quantization.quantize_dynamic(mlp, {nn.Linear})
    captured.telemetry.instrument(model)(torch.ones(1, 4))
    assert described(captured, "0") == [None]
    assert described(captured, "1")[0][2] == 64


def test_the_one_slow_call_of_a_shared_module_has_its_shapes(native):
    class Thrice(nn.Sequential):
        def forward(self, x):
            return [self[0](x[:rows]) for rows in (1, 5, 1)]

    with testing.capture(oi.Detail(keep_if_slow=0)) as captured:
        captured.telemetry.instrument(Thrice(Sleepy()))(torch.ones(5))
    assert described(captured, "0")[1] == ("float32[5]", "float32[5]", 40)


def test_a_list_that_a_slow_module_changes_is_not_taken_for_its_input(native):
    class Appending(Sleepy):
        def forward(self, x):
            x.append(torch.ones(7))
            return super().forward(x)[0]

    with testing.capture(oi.Detail(keep_if_slow=0)) as captured:
        captured.telemetry.instrument(nn.Sequential(Appending()))([torch.ones(2)])
    assert described(captured, "0") == [None]


def test_a_size_follows_weights_that_are_replaced(captured):
    model = captured.telemetry.instrument(nn.Sequential(nn.Embedding(10, 1)))
    for rows in (10, 1000):
        model[0].weight.data = torch.ones(rows, 1)
        model(torch.zeros(1, dtype=torch.int32))
    assert [job[2] for job in described(captured, "0")] == [48, 4008]
