"""Forks under gevent while a request is waiting to be retried a second later."""

from gevent import monkey

monkey.patch_all()
import os  # noqa: E402
import sys  # noqa: E402
import time  # noqa: E402

import otel_infer as oi  # noqa: E402

with oi.configure(otlp_endpoint=sys.argv[1]) as telemetry:
    with telemetry.run("parent"):
        pass
    telemetry.flush(0.3)
    if child := os.fork():
        os.waitpid(child, 0)
    else:
        time.sleep(1.2)  # past the retry
        with telemetry.run("child"):
            pass
