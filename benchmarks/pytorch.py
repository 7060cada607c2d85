"""The cost of tracing MiniLM under PyTorch, export included."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

import otel_infer as oi
from benchmarks.measuring import Result, alternate
from benchmarks.receiver import Receiver
from benchmarks.spans import stock_provider
from otel_infer._observers.spans import current

_TOKENS = 16
_BURST = 10


def load_model() -> Any:
    from transformers import AutoModel

    torch.set_num_threads(1)
    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()


def make_input() -> dict[str, Any]:
    ids = torch.arange(2000, 2000 + _TOKENS).unsqueeze(0)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _twin(model: Any) -> Any:
    """Modules of its own over the same weights, so that rivals share the processor's caches."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _count_calls(model: Any) -> int:
    calls = []
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: calls.append(None)):
        model(**make_input())
    return len(calls)


def _profiled(model: Any, directory: str) -> Callable[..., Any]:
    def call(**inputs: Any) -> Any:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            output = model(**inputs)
        profile.export_chrome_trace(f"{directory}/trace.json")
        return output

    return call


class _Rival:
    """A model that counts its runs, and the detailed ones, to know how many spans are due."""

    def __init__(self, model: Any, telemetry: oi.Telemetry | None = None) -> None:
        self.model = _twin(model)
        self.runs = self.detailed = 0
        self.model.register_forward_hook(self._count)
        if telemetry is not None:
            telemetry.instrument(self.model)

    def _count(self, *_: object) -> None:
        self.runs += 1
        self.detailed += (run := current.get()) is not None and run.detailed


def _compare(
    bare: Any, traced: Any, flush: Callable[[], object], blocks: int, runs: int
) -> tuple[list[float], list[float]]:
    inputs = make_input()
    expected = bare(**inputs).last_hidden_state

    def checked(model: Any) -> Callable[[], None]:
        def call() -> None:
            if not torch.equal(model(**inputs).last_hidden_state, expected):
                raise SystemExit("tracing changed an output: the measurement is void")

        return call

    return alternate(checked(traced), checked(bare), flush, blocks, runs)


def _measure(
    receiver: Receiver, model: Any, detail: oi.Detail | None, blocks: int, runs: int
) -> tuple[list[float], list[float]]:
    """Without a `detail`, spans are replayed through a stock provider at the default budget.

    The budget is by the clock, and the traced model runs half of the time, so it gets twice the
    detailed runs for each call that a busy server would.
    """
    with ExitStack() as stack:
        provider = None if detail else stock_provider(receiver, stack)
        settings = {"otlp_endpoint": receiver.endpoint, "detail": detail} if detail else {}
        telemetry = stack.enter_context(oi.configure(tracer_provider=provider, **settings))

        def flush() -> None:
            telemetry.flush(60)
            if provider is not None:
                provider.force_flush()

        bare, traced = _Rival(model), _Rival(model, telemetry)
        _compare(bare.model, traced.model, flush, 1, _BURST + 5)
        costs = _compare(bare.model, traced.model, flush, blocks, runs)
    receiver.expect(traced.runs + traced.detailed * (_count_calls(model) - 1))
    return costs


def _tail_latency(receiver: Receiver, model: Any) -> Result:
    """Wall time, so that a worker which holds the GIL shows. They take turns in blocks, each
    ended by a flush, or an export would delay the bare model too.
    """
    inputs, times = make_input(), {"bare": [], "traced": []}
    with oi.configure(otlp_endpoint=receiver.endpoint) as telemetry, torch.inference_mode():
        rivals = {"bare": _Rival(model), "traced": _Rival(model, telemetry)}
        for block in range(9):
            for name, rival in rivals.items():
                for _ in range(150 if block else 10):
                    started = time.perf_counter_ns()
                    rival.model(**inputs)
                    times[name] += [time.perf_counter_ns() - started] * bool(block)
                telemetry.flush(60)
    receiver.expect(rivals["traced"].runs * _count_calls(model))
    bare, traced = ([statistics.quantiles(times[name], n=100)[98]] for name in rivals)
    return Result("PyTorch MiniLM, every module, p99 latency", traced, "bare", bare, at_most=1.15)


def results(receiver: Receiver) -> Iterator[Result]:
    model = load_model()
    cases = (
        ("every module of every run", oi.Detail(), 5, 30, 1.10),
        ("detail on 1% of runs", oi.Detail(ratio=0.01), 9, 200, 1.02),
        ("replayed at the default budget", None, 7, 200, 1.06),
    )
    for case, detail, blocks, runs, at_most in cases:
        with torch.inference_mode():
            ours, bare = _measure(receiver, model, detail, blocks, runs)
        yield Result(f"PyTorch MiniLM, {case}", ours, "bare", bare, at_most=at_most)
    yield _tail_latency(receiver, model)
    with torch.inference_mode(), tempfile.TemporaryDirectory() as directory:
        profiled = _profiled(model, directory)
        profiled(**make_input())
        theirs, bare = _compare(model, profiled, lambda: None, 3, 10)
    yield Result("PyTorch MiniLM under `torch.profiler`, for comparison", theirs, "bare", bare)
