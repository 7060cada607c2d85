"""Checks that gRPC's threads end when its last channel closes, but not when ours does."""

import sys
import time

import grpc
import psutil

import otel_infer as oi


def threads_have_ended():
    return psutil.Process().num_threads() <= threads_before


endpoint, threads_before = sys.argv[1], psutil.Process().num_threads()
grpc.insecure_channel(endpoint.removeprefix("http://")).close()
while not threads_have_ended():
    time.sleep(0.01)

telemetry = oi.configure(otlp_endpoint=endpoint, otlp_protocol="grpc")
with telemetry.run("m"):
    pass
assert telemetry.shutdown()
time.sleep(1)  # gRPC may shut down on another thread.
assert not threads_have_ended()
