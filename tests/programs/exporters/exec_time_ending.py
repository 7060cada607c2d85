"""Times one job for an exec-time table, and then ends in the way that is named."""

import gc
import sys

from opentelemetry.sdk.trace import TracerProvider

import otel_infer as oi

path, ending = sys.argv[1:]
provider = TracerProvider()
telemetry = oi.configure(exec_time=path, tracer_provider=provider)
with telemetry.run("m") as run, run.job(oi.Job("a")):
    pass

if ending == "flush":
    telemetry.flush()
elif ending == "shutdown":
    telemetry.shutdown()
elif ending == "with block":
    with telemetry:
        pass
elif ending == "garbage collection":
    del telemetry, run
    gc.collect()
elif ending == "the provider's shutdown":
    provider.force_flush()
    provider.shutdown()
else:
    assert ending == "exit"
