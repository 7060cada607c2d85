"""Writes runs of 1,000 slices to a Chrome trace for ever, printing a line after each."""

import sys

import otel_infer as oi

telemetry, job = oi.configure(chrome_trace=sys.argv[1]), oi.Job("a")
while True:
    with telemetry.run("m") as run:
        for _ in range(999):
            run.begin(job)
            run.end(job)
    telemetry.flush()
    print(flush=True)
