"""What the C code reads from a tensor's memory is what PyTorch says of that tensor."""

import warnings

import pytest

from otel_infer._model.flops import format_tensors

torch = pytest.importorskip("torch")
nn = torch.nn

from otel_infer._runtimes.torch import calls  # noqa: E402
from otel_infer._runtimes.torch.layout import find_layout  # noqa: E402


class Echo(nn.Module):
    def forward(self, x):
        return x


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(Echo(), nn.Linear(3, 7))

    def forward(self, call):
        return call(self[0])


def shapes_noted(captured):
    spans = [span for span in captured.spans if span.name == "0"]
    return [span.attributes.get("infer.output.shapes") for span in spans]


def said_by_torch(tensor):
    return format_tensors([(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_it_is_found_in_this_release_from_any_usual_weight(dtype):
    layers = nn.Linear(3, 7), nn.Conv3d(2, 3, 1), nn.Sequential(nn.LayerNorm(2), nn.Embedding(1, 1))
    (layout,) = {find_layout(layer.to(getattr(torch, dtype))) for layer in layers}
    assert layout == find_layout(Model())
    assert layout is not None


def test_weights_that_could_mislead_give_none():
    layers = nn.ReLU(), nn.LayerNorm(4), nn.Linear(3, 7, device="meta"), nn.LazyLinear(2)
    assert [find_layout(layer) for layer in layers] == [None] * 4


def test_tensors_of_every_type_and_kind_are_noted_as_they_are(captured):
    dtypes = {dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}
    with warnings.catch_warnings(action="ignore"):
        tensors = [torch.empty(2, 3, dtype=dtype) for dtype in dtypes]
    tensors += [torch.ones(list(range(2, 2 + rank))) for rank in range(8)]
    plain = torch.ones(4, 6)
    tensors += plain.t(), plain[1:, ::2], plain[:0], plain[0].expand(5, 6), nn.Parameter(plain)
    tensors += plain.to_sparse(), torch.ones(7, 2, device="meta")
    model = captured.telemetry.instrument(Model())
    for tensor in tensors:
        model(lambda echo, tensor=tensor: echo(tensor))
    assert shapes_noted(captured) == list(map(said_by_torch, tensors))


def test_a_batched_tensor_has_the_shape_that_its_module_sees(captured):
    model = captured.telemetry.instrument(Model())
    model(lambda echo: torch.vmap(echo)(torch.ones(5, 2, 3)))
    assert shapes_noted(captured) == ["float32[2,3]"]


def test_it_is_used_and_so_pytorch_is_not_asked(native, captured, monkeypatch):
    asked = []
    model, x = captured.telemetry.instrument(Model()), torch.ones(2, 3)
    monkeypatch.setattr(torch.Tensor, "shape", property(asked.append), raising=False)
    model(lambda echo: echo(x))
    monkeypatch.undo()
    assert calls.bypass is not None
    assert (shapes_noted(captured), asked) == (["float32[2,3]"], [])
