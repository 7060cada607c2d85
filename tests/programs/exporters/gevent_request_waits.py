"""Starts a request, and makes another run once a line of input says that the request is waiting."""

import sys

from gevent import monkey

monkey.patch_all()
from gevent import socket  # noqa: E402

import otel_infer as oi  # noqa: E402

endpoint, protocol, how = sys.argv[1:]
if how == "with gRPC's own support":
    from grpc.experimental.gevent import init_gevent

    init_gevent()


def infer():
    with telemetry.run("m") as run, run.job(oi.Job("a")):
        pass


telemetry = oi.configure(otlp_endpoint=endpoint, otlp_protocol=protocol)
infer()
telemetry.stats()  # It waits until the run is queued, so that the flush hurries it.
telemetry.flush(0)
socket.wait_read(sys.stdin.fileno())
infer()
print("ran", flush=True)
print(telemetry.shutdown(60))
