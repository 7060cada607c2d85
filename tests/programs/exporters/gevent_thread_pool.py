"""Makes 8,000 runs on four threads of the hub's pool, and flushes from that pool too."""

import sys

import gevent
from gevent import monkey

monkey.patch_all()
import otel_infer as oi  # noqa: E402


def serve():
    for _ in range(2000):
        with telemetry.run("m") as run, run.job(job):
            pass


telemetry, job = oi.configure(otlp_endpoint=sys.argv[1]), oi.Job("a")
pool = gevent.get_hub().threadpool
gevent.joinall([pool.spawn(serve) for _ in range(4)])
print(pool.apply(telemetry.flush, [60]))
