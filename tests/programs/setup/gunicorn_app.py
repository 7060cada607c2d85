"""A WSGI application whose jobs and answers are named after the process that serves them."""

import os

import otel_infer as oi

telemetry = oi.configure(chrome_trace="t.json", exec_time="e.json")
with telemetry.load("m"):
    pass


def app(environ, start_response):
    with telemetry.run("m") as run, run.job(oi.Job(f"on {os.getpid()}")):
        pass
    telemetry.flush()
    start_response("200 OK", [])
    return [b"on %d" % os.getpid()]
