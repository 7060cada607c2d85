"""Forks within runs while another thread makes more. Its argument is an OTLP endpoint."""

import os
import sys
import threading

import otel_infer as oi


def serve(model, runs):
    for _ in range(runs):
        with telemetry.run(model):
            pass


telemetry = oi.configure(otlp_endpoint=sys.argv[1])
serve("m", 100)
(thread := threading.Thread(target=serve, args=("m", 3000))).start()
for _ in range(4):
    with telemetry.run("m"):
        child = os.fork()
    if child == 0:
        serve("m", 100)
        os._exit(not telemetry.shutdown())
    assert os.waitpid(child, 0)[1] == 0
thread.join()
