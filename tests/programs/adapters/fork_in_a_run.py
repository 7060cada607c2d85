"""Forks within an adapter's run. Its argument is an OTLP endpoint."""

import os
import sys

import otel_infer as oi
from otel_infer.adapters import TracedModel

telemetry = oi.configure(otlp_endpoint=sys.argv[1], detail=oi.Detail(ratio=0))
with TracedModel(telemetry._host, "m", "r").run():
    if os.fork():
        os.wait()
