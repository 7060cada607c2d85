"""Instruments a model in an awkward process. Its arguments are a scenario, a runtime and a file."""

import importlib
import os
import queue
import resource
import signal
import sys
import threading

scenario, runtime, path = sys.argv[1:]
if scenario.startswith("gevent"):
    importlib.import_module("gevent.monkey").patch_all()
np, testing = map(importlib.import_module, ("numpy", "otel_infer.testing"))
trials, in_trial, one_at_a_time = [], queue.SimpleQueue(), threading.Lock()


def note_trial(event, arguments):
    if event == "os.posix_spawn":
        trials.append(arguments)
        in_trial.put(None)


def serve():
    if runtime == "onnxruntime":
        session = importlib.import_module(runtime).InferenceSession(path)
        telemetry.instrument(session).run(None, {"x": np.ones(2, "f"), "shape": np.array([2])})
    elif runtime == "onert":
        session = importlib.import_module(runtime).infer.session(path)
        telemetry.instrument(session).infer([np.ones((1, 16), "f")])
    elif runtime == "litert":
        interpreter = importlib.import_module("otel_infer.litert").Interpreter(path)
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[1]["index"], np.zeros(2, "i"))
        telemetry.instrument(interpreter).invoke()
    else:
        core = importlib.import_module(runtime).Core()
        model = telemetry.instrument(core.compile_model(path, "CPU"))
        with one_at_a_time:  # Even untraced, OpenVINO can deadlock if its first calls overlap.
            model()


def report():
    spans = captured.spans
    runs = {span.context.span_id for span in spans if span.name.startswith("infer ")}
    with_jobs = runs & {span.parent.span_id for span in spans if span.parent}
    print(f"{len(trials)} trials, {len(with_jobs)} runs with jobs", flush=True)


def threads():
    started = [threading.Thread(target=serve) for _ in range(8)]
    for thread in started:
        thread.start()
    for thread in started:
        thread.join()


def fork():
    (loader := threading.Thread(target=serve)).start()
    in_trial.get()
    if not (child := os.fork()):
        signal.alarm(100)
        serve()
        report()
        os._exit(0)
    loader.join()
    os.waitpid(child, 0)


def gevent_pool():
    sys.modules["gevent"].get_hub().threadpool.apply(serve)


def sigchld():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    serve()


def unwritable():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # Unlike permissions, it binds root too.
    serve()


sys.addaudithook(note_trial)
with testing.capture() as captured:
    telemetry = captured.telemetry
    globals()[scenario]()
    report()
