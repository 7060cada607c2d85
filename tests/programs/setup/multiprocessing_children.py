"""Makes two runs, and then one in each of two forked children."""

import multiprocessing
import sys

import otel_infer as oi

endpoint, protocol, trace, configured_in = sys.argv[1:]


def configure():
    return oi.configure(otlp_endpoint=endpoint, otlp_protocol=protocol, chrome_trace=trace)


def infer(telemetry, model):
    with (telemetry or configure()).run(model) as run, run.job(oi.Job("a")):
        pass


telemetry = configure()
infer(telemetry, "parent")
telemetry.flush()  # so that the parent has a connection
infer(telemetry, "parent")
inherited = telemetry if configured_in == "parent" else None
for _ in range(2):
    child = multiprocessing.get_context("fork").Process(target=infer, args=(inherited, "child"))
    child.start()
    child.join()
