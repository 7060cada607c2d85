"""Runs an interpreter of each class. Prints how many delegates it has, and our own list has."""

from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, InterpreterWithCustomOps

import otel_infer.litert

delegates = []
for interpreter in (
    Interpreter("model.tflite", None, delegates),
    InterpreterWithCustomOps([], model_path="other/model.tflite"),
    otel_infer.litert.Interpreter(model_content=Path("model.tflite").read_bytes()),
):
    interpreter.allocate_tensors()
    interpreter.set_tensor(1, np.zeros(2, np.int32))
    interpreter.invoke()
    print(len(interpreter._delegates), len(delegates))
