"""Traces a call of the example runtime, and prints the tree of its spans."""

import tinyrt

from otel_infer import testing

with testing.capture() as captured:
    captured.telemetry.instrument(tinyrt.Model())([1] * 256)
print(captured.tree("infer.jobs.missing"))
