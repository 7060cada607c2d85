"""The arithmetic of layers, of a profile's operators and of an imported trace's, counted once."""

import warnings

import pytest

from support.flops import counted_by_torch, flops_by_name, flops_in_file, total_flops, traced_spans
from support.needs import need_module

pytestmark = pytest.mark.once  # PyTorch's counter takes seconds to import.


@pytest.fixture
def torch():
    return need_module("torch", "PyTorch")


LAYERS = {
    "Linear": ((8, 3), {}, [(2, 5, 8)]),
    "Conv1d": ((4, 6, 3), {"dilation": 2}, [(2, 4, 9)]),
    "Conv2d": ((4, 6, 3), {"groups": 2, "stride": 2, "padding": 1}, [(2, 4, 9, 8)]),
    "ConvTranspose2d": ((4, 6, 2), {"stride": 2}, [(1, 4, 5, 5)]),
    "MultiheadAttention": ((8, 2), {"kdim": 4, "vdim": 6}, [(5, 2, 8), (7, 2, 4), (7, 2, 6)]),
}


def layer_and_inputs(torch, name):
    arguments, settings, shapes = LAYERS[name]
    layer = getattr(torch.nn, name)(*arguments, **settings).eval()
    return layer, [torch.ones(shape) for shape in shapes]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_its_flops_and_its_parent_has_none(torch, name):
    layer, inputs = layer_and_inputs(torch, name)

    class Parent(torch.nn.Module):
        def forward(self, *args):
            return self.layer(*args)

    (parent := Parent()).layer = layer
    expected = counted_by_torch(lambda: layer(*inputs))
    with torch.no_grad():
        assert flops_by_name(traced_spans(parent.eval(), lambda: parent(*inputs))) == [
            ("layer", expected)
        ]


def test_a_subclass_with_its_own_forward_is_not_guessed_at(torch):
    class Twice(torch.nn.Linear):
        def forward(self, x):
            return super().forward(super().forward(x))

    model = torch.nn.Sequential(Twice(4, 4), torch.nn.Linear(4, 2)).eval()
    with torch.no_grad():
        assert flops_by_name(traced_spans(model, lambda: model(torch.ones(4)))) == [("1", 16)]


def test_a_quantised_layer_has_flops_though_it_has_no_size(torch):
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = torch.nn.Sequential(torch.nn.Linear(4, 2)).eval()
        model = need_module("torch.ao.quantization", "PyTorch's quantisation").quantize_dynamic(
            model
        )
        spans = traced_spans(model, lambda: model(torch.ones(3, 4)))
    assert total_flops(spans) == 48
    assert all("infer.operation.size" not in span.attributes for span in spans)


def test_an_imported_trace_counts_only_the_outermost_of_nested_operators(torch, tmp_path):
    cases = [layer_and_inputs(torch, name) for name in LAYERS]

    def work():
        for layer, inputs in cases:
            layer(*inputs)

    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profile:
        work()
    profile.export_chrome_trace(str(source := tmp_path / "torch.json"))
    assert sum(flops for _, flops in flops_in_file(source)) == counted_by_torch(work)


@pytest.mark.parametrize("warms_up", [True, False])
def test_operators_take_the_flops_from_modules_once_a_warm_up_is_watched(native, torch, warms_up):
    from opentelemetry import context

    from otel_infer._runtimes.torch.operator_shapes import learning_operators
    from otel_infer._util.otel_compat import suppress_instrumentation

    encoder = torch.nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 8), encoder).eval(), torch.ones(2, 5, 4)
    expected = counted_by_torch(lambda: model(x))

    def run():
        call = learning_operators(model, lambda: model(x))
        if warms_up:
            token = suppress_instrumentation()
            call()
            context.detach(token)
        call()

    with torch.inference_mode():
        found = dict(flops_by_name(spans := traced_spans(model, run, operators=True)))
    if warms_up:
        assert total_flops(spans) == expected
        assert all(name.startswith("aten::") for name in found)
    else:
        assert found["0"] == 2 * 80 * 4
        assert not any(name.startswith("aten::") for name in found)
