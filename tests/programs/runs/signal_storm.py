"""Interrupts a workload with signal handlers that raise, and prints how many spans were exported.

Its arguments are the workload, an OTLP endpoint, a trace file and an ONNX model.
"""

import random
import signal
import sys
import threading

from opentelemetry import trace

import otel_infer as oi

workload, endpoint, trace_file, model = sys.argv[1:]
telemetry = oi.configure(otlp_endpoint=endpoint, chrome_trace=trace_file)
job, event = oi.Job("a"), oi.register_event("e")

if workload == "onnxruntime":
    import numpy as np
    import onnxruntime

    session = telemetry.instrument(onnxruntime.InferenceSession(model))
    options = onnxruntime.RunOptions()


def time_jobs():
    with telemetry.run("m") as run, run.job(job), event:
        run.begin(job)
        run.end(job)


def flush():
    with telemetry.run("m"):
        telemetry.stats()
    telemetry.flush(0)


def run_session():
    session.run(None, {"x": np.ones(2, "f"), "shape": np.array([2])}, options)


def interrupt(number, frame):
    raised.append(error_type())
    raise raised[0]


step = {"runs": time_jobs, "flushes": flush, "onnxruntime": run_session}[workload]
signal.signal(signal.SIGALRM, interrupt)
step()
assert telemetry.flush(60)

chance = random.Random(0)
for error_type in [TimeoutError, KeyboardInterrupt, ValueError, RuntimeError] * 150:
    raised = []
    try:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(5e-5, 1e-3))
        while not raised:
            step()
    except BaseException as error:
        if error is not raised[0]:
            raise
    else:
        raise SystemExit(f"a {error_type.__name__} was swallowed")
    assert not trace.get_current_span().get_span_context().is_valid, "a run is left open"

other = threading.Thread(target=step, daemon=True)
other.start()
other.join(60)
assert not other.is_alive(), "a lock is left held"
assert telemetry.flush(60)
for destination in ("otlp", "chrome_trace"):
    stats = telemetry.stats()[destination]
    assert stats.pending == stats.dropped == 0, (destination, stats)
print(telemetry.stats()["otlp"].exported)
