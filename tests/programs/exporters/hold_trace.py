"""Writes two runs to a Chrome trace, prints a line, and holds the file until its input ends."""

import sys

import otel_infer as oi

path, max_bytes = sys.argv[1:]
telemetry = oi.configure(chrome_trace=path, chrome_trace_max_bytes=int(max_bytes))
for _ in range(2):
    with telemetry.run("theirs"):
        pass
print(telemetry.flush(), flush=True)
sys.stdin.read()
