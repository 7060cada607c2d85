"""Prints whether the last of 26 runs, which is slow, was detailed, and its attributes."""

import json
import time

import otel_infer as oi
from otel_infer import testing

with testing.capture(oi.Detail(keep_if_slow="auto")) as captured:
    for number in range(26):
        with captured.telemetry.run("m") as run, run.job(oi.Job("a")):
            time.sleep(0.5 if number == 25 else 0)
print(json.dumps({"detailed": run.detailed, "attributes": dict(captured.spans[-2].attributes)}))
