"""Serves one batch. Its arguments are an OTLP endpoint and the tickets, pickled, in hex."""

import pickle
import sys

import otel_infer as oi

endpoint, tickets = sys.argv[1], pickle.loads(bytes.fromhex(sys.argv[2]))
with oi.configure(otlp_endpoint=endpoint) as telemetry, telemetry.batch(tickets):
    with telemetry.run("m") as run, run.job(oi.Job("a")):
        pass
