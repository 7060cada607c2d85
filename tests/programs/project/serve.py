"""Serves three requests on each runtime that is named, with the models of `support.served`.

It ends by printing the names of the modules that are loaded, after anything that `--doctor` prints.
"""

import argparse
import atexit
import sys


def onnxruntime_model():
    import numpy as np
    import onnxruntime

    model = onnxruntime.InferenceSession("tiny.onnx")
    return model, lambda: model.run(None, {"x": np.ones(2, "f"), "shape": np.array([2])})


def openvino_model():
    import numpy as np
    import openvino

    model = openvino.Core().compile_model("tiny.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return model, lambda: model({"x": np.ones(2, "f"), "shape": np.array([2])})


def ai_edge_litert_model():
    if options.configure:
        from otel_infer.litert import Interpreter
    else:
        from ai_edge_litert.interpreter import Interpreter

    model = Interpreter("mobilenet.tflite")
    model.allocate_tensors()
    return model, lambda: model.invoke()


def onert_model():
    import numpy as np
    import onert

    model = onert.infer.session("dense.tflite")
    return model, lambda: model.infer([np.ones((1, 16), "f")])


def torch_model():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()).eval()
    return model, lambda: model(torch.ones(2))


parser = argparse.ArgumentParser()
parser.add_argument("runtimes", nargs="+")
parser.add_argument("--configure", action="store_true", help="Instrument each model by hand.")
parser.add_argument("--doctor", action="store_true", help="Run `doctor` afterwards.")
options = parser.parse_args()
# Registered first, so it runs last, when everything has been exported.
atexit.register(lambda: print(*sys.modules))

if options.configure:
    import otel_infer

    print(otel_infer.__file__)
    telemetry = otel_infer.configure(detail=otel_infer.Detail())
for runtime in options.runtimes:
    model, infer = globals()[f"{runtime}_model"]()
    if options.configure:
        telemetry.instrument(model)
    for _ in range(3):
        infer()
if options.configure:
    telemetry.shutdown()
elif "otel_infer" in sys.modules:
    from otel_infer._util.process import run_exit_handlers

    run_exit_handlers()  # Under `otel-infer run`, they may be older than ours.
if options.doctor:
    from otel_infer._tools.cli.main import main

    sys.argv[1:] = ["doctor"]
    main()
