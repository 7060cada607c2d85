"""vLLM's real scheduler with a stand-in worker: our cost, our memory, and healthy traffic.

`results` runs this file again in vLLM's own environment, which `make bench` installs.
"""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import otel_infer as oi
from benchmarks.measuring import Result, interleave
from benchmarks.receiver import Receiver
from otel_infer import testing
from otel_infer._delivery.detail import BUDGETED
from otel_infer._runtimes.vllm import patching
from otel_infer._runtimes.vllm.scheduler import TracedScheduler
from otel_infer._util.process import resident_bytes

_ROOT = Path(__file__).parents[1]
_BATCH = 256
_STEPS = 48  # in one round
_HEALTHY_REQUESTS = 2000
_ENDURANCE_REQUESTS = 100_000
_HEADERS = {"traceparent": f"00-{1:032x}-{1:016x}-01"}


def results(receiver: Receiver) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        paths = os.pathsep.join(str(_ROOT / name) for name in (".", "src", "tests"))
        command = [_ROOT / ".cache/vllm/bin/python", "-m", __name__, folder, receiver.endpoint]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True, stdout=2)
        yield from pickle.loads(Path(folder, "results").read_bytes())


class _Stopwatch:
    """Adds up the time in our wrappers of a scheduler's methods, less that in the methods."""

    def __init__(self, scheduler: object, host: object) -> None:
        self.ns = dict.fromkeys(("step", "request"), 0)
        self.own_ns = self.ns.copy()
        kinds = {"schedule": "step", "update_from_output": "step"}
        kinds |= {"add_request": "request", "_free_request": "request"}
        for totals in (self.own_ns, self.ns):
            for name, kind in kinds.items():
                setattr(
                    scheduler, name, partial(self._time, totals, kind, getattr(scheduler, name))
                )
            if totals is self.own_ns:
                TracedScheduler(host, scheduler)

    @staticmethod
    def _time(totals, kind, call, *args, **kwargs):
        started = time.perf_counter_ns()
        result = call(*args, **kwargs)
        totals[kind] += time.perf_counter_ns() - started
        return result

    def take(self, kind: str) -> tuple[int, int]:
        """Return our time and vLLM's own since the last call."""
        ours, own = self.ns[kind] - self.own_ns[kind], self.own_ns[kind]
        self.ns[kind] = self.own_ns[kind] = 0
        return ours, own


def _add_batch(core, output_tokens: int) -> None:
    """Give the engine's core its requests directly, as the front end is far slower."""
    from vllm import SamplingParams
    from vllm.v1.request import Request

    sampling = SamplingParams(max_tokens=output_tokens)
    options = {"trace_headers": _HEADERS, "block_hasher": core.request_block_hasher}
    for _ in range(_BATCH):
        core.add_request(Request(os.urandom(8).hex(), [1] * 8, sampling, None, **options))


def _drain(core) -> None:
    while core.scheduler.has_requests():
        core.step_fn()


def _costs(core, telemetry, receiver: Receiver) -> Iterator[Result]:
    from support.vllm_stand_in import Worker

    Worker.spend = lambda milliseconds: None
    watch = _Stopwatch(core.scheduler, telemetry._host)

    def one_round() -> tuple[float, ...]:
        watch.take("request")
        _add_batch(core, _STEPS + 8)
        for _ in range(4):
            core.step_fn()
        watch.take("step")
        for _ in range(_STEPS):
            core.step_fn()
        step = watch.take("step")
        _drain(core)
        telemetry.flush()
        return *(ns / _STEPS for ns in step), *(ns / _BATCH for ns in watch.take("request"))

    step, own_step, request, own_request = map(
        list, zip(*interleave({"": one_round}, 15)[""], strict=True)
    )
    measure = f"vLLM, added to a step of {_BATCH} requests"
    yield Result(measure, step, "the budget", [100_000] * len(step), 1)
    yield Result(measure, step, "the scheduler's own work", own_step)
    yield Result("vLLM, added to a request", request, "adding and freeing it", own_request)

    receiver.take_count()
    resident, batches = [], -(-_ENDURANCE_REQUESTS // _BATCH)
    for batch in range(1, batches + 1):
        _add_batch(core, 2)
        _drain(core)
        telemetry.flush()
        if batch in (batches // 10, batches):
            gc.collect()
            resident.append([resident_bytes() / 1024])
    if (arrived := receiver.take_count()) < _ENDURANCE_REQUESTS:
        raise SystemExit(f"only {arrived} spans arrived: the measurement is void")
    measure = f"vLLM, resident memory after {_ENDURANCE_REQUESTS:,} requests"
    yield Result(measure, resident[1], "after a tenth of them", resident[0], 1.005, unit="KiB")


def _measure(folder: str, endpoint: str) -> Iterator[Result]:
    from support import vllm_engines

    vllm_engines.isolate(folder)
    patching.trace_engines(lambda: None, lambda seconds: None)
    for is_async, kind in ((False, "synchronous"), (True, "asynchronous")):
        engine = vllm_engines.start_engine(f"{folder}/model", is_async, max_num_seqs=_BATCH)
        detail = oi.Detail(ratio=0, keep_if_slow="auto")
        with (
            testing.capture(detail) as captured,
            vllm_engines.traced_traffic(engine, captured) as traffic,
        ):
            traffic.serve(_HEALTHY_REQUESTS)
            spans = traffic.spans().values()
        judged = sum("infer.slow.cause" in span.attributes for span in spans)
        measure = f"vLLM, verdicts on healthy traffic, {kind}"
        yield Result(measure, [judged], "all", [len(spans)], 0.02, unit="requests")
    settings = {"otlp_endpoint": endpoint, "otlp_protocol": "http/protobuf"}
    with oi.configure(**settings, detail=BUDGETED) as telemetry:
        receiver = Receiver(int(endpoint.rpartition(":")[2]))
        yield from _costs(engine.engine_core.engine_core, telemetry, receiver)


if __name__ == "__main__":
    Path(sys.argv[1], "results").write_bytes(pickle.dumps(list(_measure(*sys.argv[1:]))))
