"""Whether anything grows, in a service that sends every node of every run."""

import gc
from collections.abc import Iterator

import psutil

from benchmarks.measuring import Result
from benchmarks.onnx import MINILM_NODES, feeds_of, load_session
from benchmarks.receiver import Receiver
from benchmarks.service import Service

_BLOCKS, _RUNS = 101, 1000


def results(receiver: Receiver) -> Iterator[Result]:
    process, memory, files, arrived = psutil.Process(), [], [], 0
    with Service(receiver, {"otlp_endpoint": receiver.endpoint}) as service:
        session, feeds = service.telemetry.instrument(load_session()), feeds_of(4)
        service.call = lambda: session.run(None, feeds)
        for _ in range(_BLOCKS):
            for _ in range(_RUNS):
                service.request()
            service.flush()
            arrived += receiver.take_count()
            gc.collect()
            memory.append(process.memory_info().rss / 2**20)
            files.append(process.num_fds())
    if arrived != service.spans or arrived < _BLOCKS * _RUNS * MINILM_NODES:
        raise SystemExit("not every run was detailed and exported: the measurement is void")
    after = "after 100,000 more detailed runs"
    yield Result(
        f"ONNX Runtime, memory {after}", memory[-1:], "before", memory[:1], 1.02, unit="MiB"
    )
    yield Result(
        f"ONNX Runtime, open files {after}", files[-1:], "before", files[:1], 1.0, unit="files"
    )
