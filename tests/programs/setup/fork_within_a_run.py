"""Forks within a job. The child makes a run of its own, and both leave the job."""

import os
import sys

import otel_infer as oi

telemetry = oi.configure(otlp_endpoint=sys.argv[1])
with telemetry.run("m") as run, run.job(oi.Job("a")):
    if os.fork():
        os.wait()
    else:
        with telemetry.run("child"):
            pass
