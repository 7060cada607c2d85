"""Shows when a hook's trial is started. Its arguments are a function below, and that one's own."""

import os
import signal
import sys
import threading
import time

trials = []


def count_trial(event, _):
    if event == "os.posix_spawn":
        trials.append(event)


def load_a_session(path):
    import onnxruntime

    print(len(trials))
    onnxruntime.InferenceSession(path)
    print(len(trials))


def use_a_core():
    import openvino

    import otel_infer

    original = openvino.Core.compile_model
    otel_infer.configure()
    core = openvino.Core()
    print(len(trials), openvino.Core.compile_model is original)
    assert core.available_devices
    print(len(trials), "__getattribute__" in vars(openvino.Core))


def fork_during_import(path):
    threading.Thread(target=__import__, args=["onnxruntime"]).start()
    while not trials:
        time.sleep(0.001)
    if os.fork():
        sys.exit(os.wait()[1])
    signal.alarm(60)
    import onnxruntime

    print(type(onnxruntime.InferenceSession(path)) is not onnxruntime.InferenceSession)


sys.addaudithook(count_trial)
globals()[sys.argv[1]](*sys.argv[2:])
