"""Writes two small runs to a Chrome trace, and between them one for which there is no room."""

import resource
import signal
import sys

import otel_infer as oi

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
telemetry = oi.configure(chrome_trace=sys.argv[1])
for jobs in (2, 1000, 2):
    with telemetry.run("m") as run:
        for _ in range(jobs):
            with run.job(oi.Job("a")):
                pass
print(telemetry.flush(), telemetry.stats()["chrome_trace"])
