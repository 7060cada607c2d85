"""Takes a model's file, and then calls the functions that its other arguments name, in order.

Each function imports what it needs, since the order of the imports is part of the test.
"""

import json
import os
import sys
import time
from pathlib import Path

file, *steps = sys.argv[1:]
variables_at_start = dict(os.environ)
core = model = queue = None


def create_core():
    global core
    import openvino

    core = openvino.Core()


def configure():
    import otel_infer

    otel_infer.configure()


def compile_model():
    global model
    import openvino

    model = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def print_spans():
    from otel_infer import testing

    with testing.capture() as captured:
        captured.telemetry.instrument(model)()
        request = model.create_infer_request()
        request.start_async()
        request.wait()
    print(captured.tree("infer.jobs.missing"))


def print_types():
    import numpy

    from otel_infer import testing

    with testing.capture() as captured:
        captured.telemetry.instrument(model)({"n": numpy.int32([1])})
    print({span.name: span.attributes.get("infer.operation.type") for span in captured.spans})


def check_not_imported():
    assert "openvino" not in sys.modules


def describe_hook():
    from otel_infer._runtimes.openvino.adapter import HOOK

    print(HOOK.describe(True), flush=True)


def print_environment():
    os.system("env")


def check_variables_kept():
    assert variables_at_start.items() <= os.environ.items()


def replace_trial():
    from otel_infer._runtimes.openvino import hook

    hook.TRIAL = Path("trial.py").absolute()


def fork():
    import openvino  # noqa: F401

    if os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))


def leave_requests_running():
    global queue
    import openvino

    import otel_infer

    queue = openvino.AsyncInferQueue(otel_infer.configure().instrument(model), 4)
    for _ in range(50):
        queue.start_async()


def wait_late():
    """Print the attributes of a run that is waited for long after it has ended."""
    import openvino

    from otel_infer import testing

    with testing.capture() as captured:
        request = captured.telemetry.instrument(model).create_infer_request()
        for _ in range(30):
            request.infer()
        request.start_async()
        openvino.InferRequest.wait(request)  # This goes round our method.
        time.sleep(0.2)
        request.wait()
    print(json.dumps(dict(captured.spans[-1].attributes)))


for step in steps:
    globals()[step]()
