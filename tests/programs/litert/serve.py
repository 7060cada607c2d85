"""Runs `model.tflite` and prints its spans. The first argument names the scenario."""

import os
import sys
from pathlib import Path

import numpy as np

from otel_infer import testing
from otel_infer._runtimes.litert import hook
from otel_infer.litert import Interpreter


def serve(interpreter):
    with testing.capture() as captured:
        runner = captured.telemetry.instrument(interpreter).get_signature_runner()
        y = runner(x=np.ones((1, 4), np.float32), rows=np.zeros(2, np.int32))["y"]
    print(y.sum(), captured.tree("infer.jobs.missing"), flush=True)


def twice():
    serve(Interpreter("model.tflite"))
    serve(Interpreter("model.tflite"))


def with_trial(script):
    hook.TRIAL = Path(script)
    interpreter = Interpreter("model.tflite")
    serve(interpreter)
    print(interpreter._delegates)
    print(hook.HOOK.describe(True))


def fork():
    interpreter = Interpreter("model.tflite")
    serve(interpreter)
    if not (child := os.fork()):
        serve(interpreter)
        serve(Interpreter("model.tflite"))
        return
    assert os.waitpid(child, 0)[1] == 0
    serve(interpreter)


globals()[sys.argv[1]](*sys.argv[2:])
