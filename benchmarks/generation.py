"""The cost of tracing `generate`, and whether a long one grows."""

from collections.abc import Iterator
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from benchmarks.measuring import Result
from benchmarks.pytorch import twin
from benchmarks.receiver import Receiver
from benchmarks.service import HAND_WRITTEN, Service, alternate

_TOKENS = 50


def _generate(model: Any, tokens: int) -> Any:
    ids = torch.arange(16)[None]
    settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **settings)


def _cost(receiver: Receiver) -> Result:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    expected = _generate(model, _TOKENS)

    def call(own: Any) -> None:
        if not torch.equal(_generate(own, _TOKENS), expected):
            raise SystemExit("tracing changed an output: the measurement is void")

    with Service(receiver, {}) as ours, Service(receiver) as theirs:
        traced, bare = ours.telemetry.instrument(twin(model)), twin(model)
        ours.call, theirs.call = lambda: call(traced), lambda: call(bare)
        costs = alternate(ours, theirs, 9, 4, warm_up=10)
    receiver.expect(ours.spans + theirs.spans)
    if ours.job_spans < ours.requests * _TOKENS:
        raise SystemExit("not every step has its span: the measurement is void")
    measure = f"{_TOKENS} tokens of distilgpt2, the default"
    return Result(measure, costs[0], HAND_WRITTEN, costs[1], 1.015)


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
