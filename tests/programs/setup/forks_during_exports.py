"""Forks ten times, each just after a request has begun. Each child makes one run."""

import os
import sys

import otel_infer as oi

telemetry = oi.configure(otlp_endpoint=sys.argv[1], otlp_protocol=sys.argv[2])
for _ in range(10):
    with telemetry.run("parent"):
        pass
    telemetry.flush(0.001)
    if not os.fork():
        with telemetry.run("child"):
            pass
        os._exit(0 if telemetry.shutdown() else 1)
    assert os.wait()[1] == 0
