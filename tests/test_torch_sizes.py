"""A module's job has the shapes and the size that it had in that very run, or says it has none."""

import json

import pytest

import otel_infer as oi
from otel_infer import testing
from support.needs import need_module

try:
    import torch
    from torch import nn
except ImportError:
    torch = nn = None

WEIGHTS = 4 * (4 * 8 + 8)


@pytest.fixture(autouse=True)
def _torch():
    need_module("torch", "PyTorch")
    with torch.no_grad():
        yield


@pytest.fixture
def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU()).eval()


def described(captured, name):
    keys = ("infer.input.shapes", "infer.output.shapes", "infer.operation.size")
    found = [span.attributes for span in captured.spans if span.name == name]
    return [
        None if own.get("infer.operation.size_unknown") else tuple(own[key] for key in keys)
        for own in found
    ]


def linear(rows, kind="float32", scale=1):
    return f"{kind}[{rows},4]", f"{kind}[{rows},8]", scale * (WEIGHTS + 4 * 12 * rows)


def test_each_signature_has_its_own(captured, mlp):
    captured.telemetry.instrument(mlp)
    for rows in (1, 5) * 6:
        mlp(torch.ones(rows, 4))
    mlp.double()(torch.ones(1, 4, dtype=torch.float64))
    assert described(captured, "0") == [linear(1), linear(5)] * 6 + [linear(1, "float64", 2)]
    assert described(captured, "1")[0] == ("float32[1,8]", "float32[1,8]", 64)


def test_they_are_measured_ever_more_rarely(captured, mlp, monkeypatch):
    from otel_infer._runtimes.torch import calls

    measured, real = [], calls.tensors_in
    monkeypatch.setattr(calls, "tensors_in", lambda value: measured.append(1) or real(value))
    captured.telemetry.instrument(mlp)
    for _ in range(100):
        mlp(torch.ones(1, 4))
    assert (len(measured) / 4, described(captured, "0")) == (7, [linear(1)] * 100)


def test_a_shape_that_is_seen_to_depend_on_values_is_left_out(captured):
    class Positive(nn.Module):
        def forward(self, x):
            return x[x > 0]

    model = captured.telemetry.instrument(nn.Sequential(nn.Tanh(), Positive()))
    for values in ([1.0, 1.0], [1.0, -1.0], [-1.0, -1.0]):
        model(torch.tensor(values))
    assert [each and each[1] for each in described(captured, "1")] == [
        "float32[2]",
        "float32[1]",
        None,
    ]
    assert described(captured, "0") == [("float32[2]", "float32[2]", 16)] * 3


def test_a_kept_run_of_a_new_signature_borrows_nothing(mlp):
    with testing.capture(oi.Detail(keep_if_slow=0)) as captured:
        captured.telemetry.instrument(mlp)
        for rows in (1, 1, 5, 5):
            mlp(torch.ones(rows, 4))
    assert described(captured, "0") == [linear(1), linear(1), None, linear(5)]


def test_the_exec_time_table_has_them(mlp, tmp_path):
    with oi.configure(exec_time=tmp_path / "times.json") as telemetry:
        telemetry.instrument(mlp)
        for rows in (1, 5):
            mlp(torch.ones(rows, 4))
    entries = json.loads((tmp_path / "times.json").read_text())["cpu"]["Linear"]
    assert [size for size, _ in entries["0"]] == [linear(1)[2], linear(5)[2]]


def test_an_integer_argument_is_part_of_the_signature(captured, mlp):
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
    assert (described(captured, "0"), described(captured, "1")[0][2]) == ([None], 64)
