"""Starts a request, and forks once a line of input says that it has stalled."""

import os
import sys

import otel_infer as oi

telemetry = oi.configure(otlp_endpoint=sys.argv[1], otlp_protocol="grpc")
with telemetry.run("parent"):
    pass
telemetry.stats()  # It waits until the run is queued, so that the flush hurries it.
telemetry.flush(0)
input()
if not os.fork():
    with telemetry.run("child"):
        pass
    os._exit(0 if telemetry.shutdown(60) else 1)
assert os.wait()[1] == 0
assert telemetry.shutdown(60)
