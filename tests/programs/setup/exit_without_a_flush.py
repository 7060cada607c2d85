"""Makes one run, and leaves it to the exit handler, whose wait is made shorter."""

import sys

import otel_infer as oi
from otel_infer._setup import telemetry

telemetry._EXIT_SECONDS /= 10
with oi.configure(otlp_endpoint=sys.argv[1], otlp_protocol=sys.argv[2]).run("m"):
    pass
