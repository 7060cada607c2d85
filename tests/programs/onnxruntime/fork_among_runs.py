"""Forks five times while a thread runs a model. Each child makes one run, which fails.

It takes the model's file and an OTLP endpoint, and prints each child's id and exit status.
"""

import os
import sys
import threading

import numpy as np
import onnxruntime as ort

import otel_infer as oi

path, endpoint = sys.argv[1:]
options = ort.SessionOptions()
options.intra_op_num_threads = 1
telemetry = oi.configure(otlp_endpoint=endpoint, detail=oi.Detail(keep_if_failed=True))
session = telemetry.instrument(ort.InferenceSession(path, options))
forked = threading.Event()


def reshape_to(length):
    session.run(None, {"x": np.ones(4, "f"), "shape": np.array([length])})


def serve():
    while not forked.wait(0.0005):
        reshape_to(4)


for _ in range(3):
    reshape_to(4)
threading.Thread(target=serve).start()
for _ in range(5):
    if (child := os.fork()) == 0:
        try:
            reshape_to(3)
        finally:
            os._exit(0 if telemetry.shutdown() else 1)
    print(child, os.waitpid(child, 0)[1])
forked.set()
