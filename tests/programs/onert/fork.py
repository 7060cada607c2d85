"""Runs `branching.tflite`, forks, and prints the spans of a run in the child."""

import os
import sys

import numpy as np
import onert

from otel_infer import testing

session = onert.infer.session("branching.tflite")
with testing.capture() as captured:
    captured.telemetry.instrument(session).infer([np.array([2])])
    captured.clear()
    if os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    session.infer([np.array([2])])
    print(captured.tree("infer.backend"))
