"""vLLM's engine in this process, on a clock that its stand-in worker moves."""

import os
import random
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from otel_infer._adapters import engine as steps
from otel_infer._core import core
from otel_infer._run import engine as requests
from otel_infer._run import run, spans
from otel_infer._runtimes.vllm import scheduler
from otel_infer._verdict.sampler import ProcessSampler
from support.clock import Clock


def isolate(home):
    """Keep vLLM off the network and out of the user's folders. Call it before importing vLLM."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", HOME=str(home))
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_TARGET_DEVICE="cpu", OMP_NUM_THREADS="1")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="WARNING")


def start_engine(folder, is_async, **options):
    from vllm import EngineArgs, LLMEngine

    from support.vllm_stand_in import OPTIONS, write_model

    arguments = EngineArgs(write_model(folder), enforce_eager=True, **OPTIONS | options)
    with patch.dict(os.environ):  # The CPU platform sets variables for its own workers.
        config = arguments.create_engine_config()
    config.scheduler_config.async_scheduling = is_async  # It has also just switched this off.
    return LLMEngine.from_vllm_config(config, disable_log_stats=True)


def scheduler_of(engine):
    return engine.engine_core.engine_core.scheduler


class Traffic:
    """Sends requests to an engine. Each has a trace of its own, whose id is its number."""

    def __init__(self, engine, captured, clock):
        self.engine, self.captured, self.clock = engine, captured, clock
        self.chance, self.sent, self.outputs = random.Random(0), 0, {}
        self._steps = 0

    def tokens(self, count):
        return self.chance.choices(range(1, 1000), k=count)

    def add(self, prompt=64, output=16, arrived_ns=None, **options):
        from vllm import SamplingParams

        self.sent += 1
        self.engine.add_request(
            str(self.sent),
            {
                "type": "token",
                "prompt_token_ids": self.tokens(prompt) if type(prompt) is int else prompt,
            },
            SamplingParams(max_tokens=output, **options),
            arrival_time=(arrived_ns or self.clock.now) / 1e9,
            trace_headers={"traceparent": f"00-{self.sent:032x}-{1:016x}-01"},
        )
        return self.sent

    def step(self, count=1):
        for _ in range(count):
            for output in self.engine.step():
                self.outputs[int(output.request_id)] = output.outputs[0]
            self._steps += 1
            if self._steps % 64 == 0:
                self.captured.telemetry.flush()  # The worker's rounds do not follow this clock.

    def drain(self):
        while self.engine.has_unfinished_requests():
            self.step()
        self.step(2)  # One may still be in flight.

    def serve(self, count, per_second=8, make=None):
        """Serve requests that arrive at random, with prompts and outputs of mixed lengths."""
        chance, clock, due = self.chance, self.clock, self.clock.now
        for _ in range(count):
            due += round(1e9 * chance.expovariate(per_second))
            while clock.now < due and scheduler_of(self.engine).has_requests():
                self.step()
            clock.now = max(clock.now, due)
            lengths = [1 + round(chance.lognormvariate(mean, 0.6)) for mean in (4.5, 3)]
            self.add(*(make() if make else lengths), arrived_ns=due)
        self.drain()

    def spans(self):
        """Return each request's span, by its number."""
        spans = self.captured.spans
        return {span.context.trace_id: span for span in spans if span.name == "generate stand-in"}


@contextmanager
def traced_traffic(engine, captured):
    """Yield `Traffic` to an engine that is traced into `captured`, with 5% of noise on a step."""
    from support.vllm_stand_in import Worker

    clock, noise = Clock(), random.Random(1)
    faked = SimpleNamespace(
        monotonic_ns=lambda: clock.now,
        time_ns=lambda: clock.now + 10**18,
        time=lambda: clock.now / 1e9,
    )
    patches = [(module, "time", faked) for module in (steps, requests, spans, scheduler)]
    patches += [
        (core, "RunCounters", clock.counters),
        (run, "make_plan", lambda spec, route: None),
        (ProcessSampler, "cores", lambda self: 2),
        (Worker, "spend", lambda ms: clock.advance(ms / 1e3 * noise.lognormvariate(0, 0.05))),
    ]
    with ExitStack() as stack:
        for target in patches:
            stack.enter_context(patch.object(*target))
        traced = scheduler.TracedScheduler(captured.telemetry._host, scheduler_of(engine))
        stack.callback(traced.detach)
        yield Traffic(engine, captured, clock)
