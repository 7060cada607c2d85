"""The same stack of dense layers on each runtime, loaded from a file where the runtime can be.

Each function instruments a new copy as "m", and returns a function of its input and its mask.
"""

from support import litert_models
from support.models import need_onnx
from support.needs import need_module
from support.openvino_models import F32, need_openvino

LAYERS = 4


def weights(width, seed):
    np = need_module("numpy", "NumPy")
    values = np.random.default_rng(seed).standard_normal((LAYERS, width, width)) / width**0.5
    return values.astype("f")


def onnx_file(folder, width, seed):
    onnx, path = need_onnx(), folder / f"{width}-{seed}.onnx"
    if not path.exists():
        helper, kinds = onnx.helper, onnx.TensorProto
        names = ["x", *(f"t{n}" for n in range(LAYERS))]
        nodes = [
            helper.make_node("MatMul", [names[n], f"w{n}"], [names[n + 1]], f"dense{n}")
            for n in range(LAYERS)
        ]
        nodes.append(helper.make_node("Abs", ["attention_mask"], ["kept"], "mask"))
        declared = [
            [
                helper.make_tensor_value_info(x, kinds.FLOAT, ["rows", width]),
                helper.make_tensor_value_info(mask, kinds.INT32, [4, 32]),
            ]
            for x, mask in (("x", "attention_mask"), (names[-1], "kept"))
        ]
        stored = [
            onnx.numpy_helper.from_array(w, f"w{n}") for n, w in enumerate(weights(width, seed))
        ]
        graph = helper.make_graph(nodes, "m", *declared, stored)
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
            path,
        )
    return path


def onnxruntime(instrument, folder, rows, width, seed=0, threads=1):
    path = onnx_file(folder, width, seed)
    from support.sessions import open_session

    session = instrument(open_session(path, threads))
    return lambda x, mask: session.run(None, {"x": x, "attention_mask": mask})


def openvino(instrument, folder, rows, width, seed=0, threads=1):
    settings = {"INFERENCE_NUM_THREADS": threads, **F32}
    model = need_openvino().Core().compile_model(onnx_file(folder, width, seed), "CPU", settings)
    instrument(model)
    return lambda x, mask: model.infer_new_request({"x": x, "attention_mask": mask})


def pytorch(instrument, folder, rows, width, seed=0, threads=1):
    torch = need_module("torch", "PyTorch")

    class Model(torch.nn.Sequential):
        def forward(self, x, attention_mask):
            return super().forward(x)

    model = Model(*(torch.nn.Linear(width, width, bias=False) for _ in range(LAYERS))).eval()
    for layer, values in zip(model, weights(width, seed), strict=True):
        layer.weight.data = torch.from_numpy(values)
    instrument(model)

    def call(x, mask):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        with torch.inference_mode():
            model(torch.from_numpy(x), attention_mask=torch.from_numpy(mask))
        torch.set_num_threads(before)

    return call


def litert(instrument, folder, rows, width, seed=0, threads=1):
    need_module("ai_edge_litert.interpreter", "LiteRT")
    from otel_infer.litert import Interpreter

    graph = (builder := litert_models.Builder()).graph()
    x, mask = graph.input("x", [rows, width]), graph.input("attention_mask", [4, 32], "int32")
    for n, values in enumerate(weights(width, seed)):
        inputs = [x, graph.constant(f"w{n}", values), -1]
        x = graph.node(
            "FULLY_CONNECTED", inputs, graph.tensor(f"t{n}", [rows, width]), "FullyConnected"
        )
    graph.returns(x, graph.node("NEG", [mask], graph.tensor("kept", [4, 32], "int32"), "Neg"))
    builder.signature("main", graph)
    (path := folder / f"{width}-{seed}.tflite").write_bytes(builder.finish())
    runner = instrument(Interpreter(str(path), num_threads=threads)).get_signature_runner()
    return lambda x, mask: runner(x=x, attention_mask=mask)


def onert(instrument, folder, rows, width, seed=0, threads=1):
    runtime, models = need_module("onert", "onert"), need_module("support.onert_models", "NumPy")
    graph = models.Graph([x := models.Tensor((rows, width))])
    for values in weights(width, seed):
        x = graph.add(models.FULLY_CONNECTED, x, models.constant(values), None)
    path = models.write(folder / f"{width}-{seed}.circle", [graph.giving(x)])
    session = instrument(runtime.infer.session(path, "cpu"))
    return lambda x, mask: session.infer([x])
