"""Small OpenVINO models, and the import that comes after the collector is in place."""

import sys

from otel_infer._runtimes.openvino import early
from support.needs import need, need_module

# On a processor with bfloat16, OpenVINO otherwise adds nodes that convert, and sizes halve.
F32 = {"INFERENCE_PRECISION_HINT": "f32"}
ONE_THREAD = {"INFERENCE_NUM_THREADS": 1, **F32}
STREAMS = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": 2, "INFERENCE_NUM_THREADS": 2}


def need_openvino():
    early.prepare(native_hooks=True)
    return need_module("openvino", "OpenVINO")


def need_collector():
    need(sys.platform == "linux", "Linux")
    need_module("otel_infer._runtimes.openvino._collector", "a C++ compiler")
    return need_openvino()


def ones(*shape):
    return need_module("numpy", "NumPy").ones(shape or (2, 8), "float32")


def compiled(model, device="CPU", settings=ONE_THREAD):
    return need_openvino().Core().compile_model(model, device, F32 | settings)


def dense(shape=(2, 8), prefix=""):
    """Its nodes are `dense`, with a Relu fused into it, and `softmax`."""
    ov = need_openvino()
    op, x = ov.opset13, ov.opset13.parameter(list(shape), ov.Type.f32, name="x")
    product = op.matmul(x, ones(8, 4) / 8, False, False, name=f"{prefix}dense")
    return ov.Model(
        [op.softmax(op.relu(product, name="relu"), 1, name=f"{prefix}softmax")], [x], "m"
    )


def looping():
    """Runs `turn` within `loop` as many times as its second input says."""
    ov = need_openvino()
    op, shape = ov.opset13, [2, 8]
    x, turns = op.parameter(shape, ov.Type.f32, name="x"), op.parameter([1], ov.Type.i32, name="n")
    carried = op.parameter(shape, ov.Type.f32)
    results = [op.result(op.softmax(carried, 1, name="turn")), op.result(op.constant([True]))]
    loop = op.loop(turns.output(0), op.constant([True]).output(0))
    loop.set_function(ov.Model(results, [carried]))
    loop.set_special_body_ports([-1, 1])
    loop.set_merged_input(carried, x.output(0), results[0].output(0))
    last = loop.get_iter_value(results[0].output(0), -1)
    loop.set_friendly_name("loop")
    loop.validate_and_infer_types()
    return ov.Model([op.cum_sum(last, 1, name="sum")], [x, turns], "m")


def branching():
    """Runs `turn` within `if`, unless its second input is 0."""
    ov = need_openvino()
    op, shape = ov.opset13, [2, 8]
    x, n = op.parameter(shape, ov.Type.f32, name="x"), op.parameter([1], ov.Type.i32, name="n")
    given = [op.parameter(shape, ov.Type.f32) for _ in range(2)]
    results = [op.result(op.softmax(given[0], 1, name="turn")), op.result(op.relu(given[1]))]
    branch = op.if_op(op.convert(n, ov.Type.boolean).output(0))
    branch.set_then_body(ov.Model(results[:1], given[:1]))
    branch.set_else_body(ov.Model(results[1:], given[1:]))
    branch.set_input(x.output(0), *given)
    return ov.Model([op.cum_sum(branch.set_output(*results), 1, name="sum")], [x, n], "m")


def turns(count):
    return {"x": ones(), "n": ones(1).astype("int32") * count}


def scattering():
    """`scatter` fails as it executes if its second input is out of bounds."""
    ov = need_openvino()
    op = ov.opset13
    x, at = op.parameter([2, 8], ov.Type.f32, name="x"), op.parameter([1], ov.Type.i32, name="n")
    first = op.softmax(x, 1, name="softmax")
    return ov.Model([op.scatter_update(first, at, ones(1, 8), 0, name="scatter")], [x, at], "m")


def gated(opened):
    """Its inference cannot end until the event is set. It takes the inputs of `looping`."""
    ov = need_openvino()

    class Gate(ov.Op):
        def __init__(self, inputs=None):
            super().__init__(self, inputs)

        def validate_and_infer_types(self):
            self.set_output_type(0, ov.Type.f32, self.get_input_partial_shape(0))

        def clone_with_new_inputs(self, inputs):
            return Gate(inputs)

        def has_evaluate(self):
            return True

        def visit_attributes(self, visitor):
            return True

        def evaluate(self, outputs, inputs):
            inputs[0].copy_to(outputs[0])
            return opened.wait(60)

    op = ov.opset13
    x, count = op.parameter([2, 8], ov.Type.f32, name="x"), op.parameter([1], ov.Type.i32, name="n")
    gate = Gate([x.output(0), count.output(0)])
    return ov.Model([op.cum_sum(gate.output(0), 1, name="sum")], [x, count], "m")


def jobs_of(spans):
    return [span for span in spans if "infer.operation.type" in span.attributes]


def runs_of(spans):
    return [span for span in spans if "infer.runtime.name" in span.attributes]
