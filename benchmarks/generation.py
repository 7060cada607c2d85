"""The cost of tracing `generate`, and whether a long one grows."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from benchmarks.measuring import Result, thread_ns
from benchmarks.pytorch import twin
from benchmarks.receiver import Receiver
from benchmarks.service import HAND_WRITTEN, Service, block_costs

_TOKENS, _ROUNDS = 50, 12


def _generate(model: Any, tokens: int, streamer: object = None) -> Any:
    ids = torch.arange(16)[None]
    settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, pad_token_id=0, streamer=streamer, **settings)


class _Turn:
    """A streamer by which two generations, each on its own thread, take turns token by token.

    The machine's speed changes within the time of a whole one, by more than tracing costs.
    """

    other: "_Turn"

    def __init__(self) -> None:
        self.has_come, self._is_over = threading.Semaphore(0), False

    def put(self, _: object) -> None:
        if not self.other._is_over:
            self.other.has_come.release()
            self.has_come.acquire()

    def end(self) -> None:
        pass

    def __enter__(self) -> None:
        self.has_come.acquire()

    def __exit__(self, *_: object) -> None:
        self._is_over = True
        self.other.has_come.release()


def _cost(receiver: Receiver) -> Result:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    expected = _generate(model, _TOKENS)

    def call(own: Any, turn: _Turn) -> None:
        if not torch.equal(_generate(own, _TOKENS, turn), expected):
            raise SystemExit("tracing changed an output: the measurement is void")

    def serve(service: Service, own: Any, turn: _Turn, requests: int) -> int:
        service.call = partial(call, own, turn)
        with turn:
            return thread_ns(lambda: [service.request() for _ in range(requests)])

    # One core for both, as a single thread would have: two differ in what their neighbours do.
    pin = partial(os.sched_setaffinity, 0, {min(os.sched_getaffinity(0))})
    with (
        Service(receiver, {}) as ours,
        Service(receiver) as theirs,
        ThreadPoolExecutor(1, initializer=pin) as one,
        ThreadPoolExecutor(1, initializer=pin) as two,
    ):
        traced, bare = ours.telemetry.instrument(twin(model)), twin(model)
        ours.call = partial(_generate, traced, _TOKENS)
        ours.request()  # It starts our workers, which would otherwise inherit that core.
        ours.flush()

        def serve_both(requests: int) -> int:
            """Each side has each thread, and the first turn, for half. Neither is like the other:
            the threads' memory lies differently, and the first turn warms the code for the second.
            """
            spent_ns = 0
            for our_thread, their_thread in ((one, two), (two, one)):
                our_turn, their_turn = _Turn(), _Turn()
                our_turn.other, their_turn.other = their_turn, our_turn
                (our_turn if our_thread is one else their_turn).has_come.release()
                served = our_thread.submit(serve, ours, traced, our_turn, requests // 2)
                rivals = their_thread.submit(serve, theirs, bare, their_turn, requests // 2)
                spent_ns += rivals.result()
                served.result()
            return spent_ns

        blocks = [
            block_costs(ours, theirs, partial(serve_both, requests), requests, number % 2 == 0)
            for number, requests in enumerate([10, *[4] * _ROUNDS])
        ][1:]
    receiver.expect(ours.spans + theirs.spans)
    if ours.job_spans < ours.requests * _TOKENS:
        raise SystemExit("not every step has its span: the measurement is void")
    measure = f"{_TOKENS} tokens of distilgpt2, the default"
    our_costs, rival_costs = map(list, zip(*blocks, strict=True))
    return Result(measure, our_costs, HAND_WRITTEN, rival_costs, 1.015)


def _growth(receiver: Receiver) -> Result:
    """The model is so narrow that its own cache of keys and values hardly grows."""
    sizes = {"vocab_size": 64, "n_positions": 2048, "n_embd": 8, "n_head": 1, "n_layer": 6}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=63, eos_token_id=63)).eval()
    process, memory = psutil.Process(), []
    model.register_forward_hook(lambda *_: memory.append(process.memory_info().rss / 2**20))
    with Service(receiver, {"otlp_endpoint": receiver.endpoint}) as service:
        service.call = lambda: _generate(service.telemetry.instrument(model), 2000)
        service.request()
    receiver.expect(service.spans)
    if service.job_spans < 2000:
        raise SystemExit("not every step has its span: the measurement is void")
    measure = "A generation, memory at step 2,000"
    return Result(measure, memory[-1:], "at step 200", memory[199:200], 1.02, unit="MiB")


def results(receiver: Receiver) -> Iterator[Result]:
    torch.set_num_threads(1)
    yield _growth(receiver)
    yield _cost(receiver)
