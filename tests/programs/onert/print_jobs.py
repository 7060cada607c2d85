"""Runs `branching.tflite` and `dense.tflite`, and prints each job's name and backend as JSON."""

import json

import numpy as np
import onert

branching = onert.infer.session("branching.tflite", "cpu;ruy")
dense = onert.infer.session("dense.tflite", "cpu;ruy")
branching.infer([np.array([9])])

# Only now, since the hook must also reach sessions that are older than it.
from otel_infer import testing  # noqa: E402

with testing.capture() as captured:
    captured.telemetry.instrument(branching).infer([np.array([-4])])
    captured.telemetry.instrument(dense).infer([np.ones((1, 16))])
jobs = [span for span in captured.spans if "@" in span.name]
print(json.dumps([(job.name, job.attributes["infer.backend"]) for job in jobs]))
