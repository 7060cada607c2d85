"""A program that knows nothing of otel-infer. Each argument names a function, called in order.

Its model is `tiny.onnx` in the current folder. Each function imports what it needs, since the
moment of a runtime's import is what `otel-infer run` waits for.
"""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

session = None


def load(path="tiny.onnx"):
    import onnxruntime

    global session
    session = onnxruntime.InferenceSession(path)


def infer(times=30):
    import numpy as np

    if session is None:
        load()
    for _ in range(times):
        session.run(None, {"x": np.ones(2, np.float32), "shape": np.array([2])})


def infer_with_files_of_one_name():
    for folder in ("ranker", "embedder", "./ranker"):
        load(f"{folder}/model.onnx")
        infer(1)


def infer_in_two_processes_in_turn():
    for _ in range(2):
        subprocess.run([sys.executable, __file__, "infer"], check=True)


def infer_in_children():
    import multiprocessing

    load()
    context = multiprocessing.get_context(os.environ["START_METHOD"])
    child = context.Process(target=infer, args=[1])
    child.start()
    child.join()
    with context.Pool(1) as pool:  # Leaving it terminates the worker.
        pool.apply(infer, [1])
    infer(1)


def infer_with_torch():
    import torch

    torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()).eval()(torch.ones(2))


def call_modules_in_training_mode():
    import torch

    x = torch.ones(1)
    for _ in range(2):
        torch.nn.MSELoss()(torch.nn.Bilinear(1, 1, 1)(x, x), x)
    with torch.no_grad():
        torch.nn.MSELoss()(torch.nn.Linear(1, 1)(x), x)


def rest():
    time.sleep(0.3)


def print_runtimes():
    print([name for name in ("onnxruntime", "torch") if name in sys.modules])


def check_session_is_plain():
    assert type(session) is sys.modules["onnxruntime"].InferenceSession


def set_tracer_provider():
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    trace.set_tracer_provider(TracerProvider())


def set_meter_provider():
    from opentelemetry import metrics
    from opentelemetry.sdk.metrics import MeterProvider

    metrics.set_meter_provider(MeterProvider())


def exit_7_in_another_folder():
    os.chdir("..")
    sys.exit(7)


def exit_without_handlers():
    os._exit(0)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)


def survive_sigterm():
    """Handle one as servers do, by calling the handler that was there before, and restore that."""

    def handle(*arguments):
        if callable(previous):
            previous(*arguments)

    print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
    previous = signal.signal(signal.SIGTERM, handle)
    signal.raise_signal(signal.SIGTERM)
    print("alive", flush=True)
    signal.signal(signal.SIGTERM, previous)


def wait_until_sigterm_is_caught():
    """The worker notices that the default is back, and catches it where Python cannot see."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        caught = re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text())[1]
        if int(caught, 16) & 1 << (signal.SIGTERM - 1):
            return
        time.sleep(0.01)


# These do know of otel-infer.


def instrument_by_hand():
    import otel_infer

    load()
    otel_infer.configure(summary="s.md").instrument(session)


def make_a_run_by_hand():
    import otel_infer

    global telemetry
    telemetry = otel_infer.configure()
    with telemetry.run("mine"):
        pass
    telemetry.flush()


def start_instrumentor():
    from otel_infer._auto.instrumentor import Instrumentor

    Instrumentor().instrument()


def stop_instrumentor():
    from otel_infer._auto.instrumentor import Instrumentor

    Instrumentor().uninstrument()


def skip_the_grace_period():
    from otel_infer._auto import instrumentor

    instrumentor._GRACE_SECONDS = 0


def time_out_during_set_up():
    from otel_infer._auto import instrumentor

    def give_up(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    instrumentor.read_settings = lambda *_: signal.raise_signal(signal.SIGALRM)
    try:
        load()
    except TimeoutError:
        print("timed out")


if __name__ == "__main__":
    for step in sys.argv[1:]:
        globals()[step]()
