"""Loads a session of two threads before or after a fork, and prints the child's findings."""

import os
import sys

import numpy as np
import onnxruntime

import otel_infer as oi

path, when = sys.argv[1:]
telemetry = oi.configure()


def load():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    return telemetry.instrument(onnxruntime.InferenceSession(path, options))


session = load() if when == "before" else None
if child := os.fork():
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
session = session or load()
for _ in range(24):
    session.run(None, {"x": np.ones((512, 512), "f"), "attention_mask": np.ones((4, 32), "i")})
telemetry.flush()
print([finding.kind for finding in telemetry.findings()], flush=True)
os._exit(0)  # The session would wait for the threads that it has lost.
