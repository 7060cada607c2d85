"""Sets up with a provider and forks, then prints the child's status. An alarm ends a deadlock."""

import importlib
import os
import signal
import sys

os.register_at_fork(after_in_child=lambda: signal.alarm(20))  # before the SDK's own handlers
from opentelemetry.sdk.resources import Resource  # noqa: E402
from opentelemetry.sdk.trace import TracerProvider  # noqa: E402

import otel_infer as oi  # noqa: E402

if sys.argv[1] == "configure":
    provider = TracerProvider(resource=Resource({}))
    oi.configure(tracer_provider=provider)
else:
    from otel_infer.testing import Capture

    capture = Capture(oi.Detail())
    importlib.import_module("concurrent.futures.thread")
if os.fork() == 0:
    os._exit(0)
print(os.wait()[1])
