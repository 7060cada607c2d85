"""The cost of tracing MiniLM under PyTorch, export included."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import otel_infer as oi
from benchmarks.measuring import Result
from benchmarks.receiver import Receiver
from benchmarks.service import HAND_WRITTEN, Service, alternate
from otel_infer._adapters import current_run

_TOKENS = 16


def load_model() -> Any:
    from transformers import AutoModel

    torch.set_num_threads(1)
    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()


def make_input() -> dict[str, Any]:
    ids = torch.arange(2000, 2000 + _TOKENS).unsqueeze(0)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def twin(model: Any) -> Any:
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
    """A model that counts the runs that are picked for detail, to know how many spans are due."""

    def __init__(self, model: Any, telemetry: oi.Telemetry | None = None) -> None:
        self.model = twin(model)
        self.picked = 0
        self.model.register_forward_hook(self._count)
        if telemetry is not None:
            telemetry.instrument(self.model)

    def _count(self, *_: object) -> None:
        self.picked += (run := current_run()) is not None and run.detailed


def _checked(model: Any, bare: Any) -> Callable[[], None]:
    inputs = make_input()
    expected = bare(**inputs).last_hidden_state

    def call() -> None:
        if not torch.equal(model(**inputs).last_hidden_state, expected):
            raise SystemExit("tracing changed an output: the measurement is void")

    return call


def _measure(
    receiver: Receiver, model: Any, settings: dict[str, Any], blocks: int, runs: int
) -> tuple[list[float], list[float]]:
    with Service(receiver, settings) as ours, Service(receiver) as theirs:
        traced = _Rival(model, ours.telemetry)
        ours.call, theirs.call = _checked(traced.model, model), _checked(_Rival(model).model, model)
        costs = alternate(ours, theirs, blocks, runs)
    receiver.expect(ours.spans + theirs.spans)
    detailed, strays = divmod(ours.job_spans, _count_calls(model) - 1)
    if strays or detailed < traced.picked:  # Slow runs may be kept as well.
        raise SystemExit("not every module has its span: the measurement is void")
    return costs


def _tail_latency(receiver: Receiver, model: Any) -> Result:
    """Wall time, so that a worker which holds the GIL shows. They take turns in blocks, each
    ended by a flush, or one's export would delay the other too.
    """
    direct = {"otlp_endpoint": receiver.endpoint}
    with Service(receiver, direct) as ours, Service(receiver) as theirs:
        times: dict[Service, list[int]] = {ours: [], theirs: []}
        for service in times:
            service.call = _checked(_Rival(model, service.telemetry).model, model)
        for block in range(9):
            for service in times:
                for _ in range(150 if block else 10):
                    started = time.perf_counter_ns()
                    service.request()
                    times[service] += [time.perf_counter_ns() - started] * bool(block)
                service.flush()
    receiver.expect(ours.spans + theirs.spans)
    traced, rival = ([statistics.quantiles(own, n=100)[98]] for own in times.values())
    return Result("PyTorch MiniLM, every module, p99 latency", traced, HAND_WRITTEN, rival, 1.15)


def _with_operators(receiver: Receiver, model: Any) -> Result:
    settings = {"detail": oi.Detail(keep_if_slow="auto", keep_if_failed=True, per_second=1)}
    with Service(receiver, settings) as ours, Service(receiver) as theirs:
        ours.call = _checked(ours.telemetry.instrument(twin(model), operators=True), model)
        theirs.call = _checked(twin(model), model)
        costs = alternate(ours, theirs, 9, 150)
    receiver.expect(ours.spans + theirs.spans)
    if ours.job_spans < 2 * _count_calls(model):  # The first run is always kept.
        raise SystemExit("no run has its operators: the measurement is void")
    measure = "PyTorch MiniLM, modules and operators recorded, slow and failed runs replayed"
    return Result(measure, costs[0], HAND_WRITTEN, costs[1], 1.06)


def _under_the_profiler(receiver: Receiver, model: Any) -> Result:
    with (
        tempfile.TemporaryDirectory() as folder,
        Service(receiver) as one,
        Service(receiver) as two,
    ):
        one.call, two.call = _checked(_profiled(model, folder), model), _checked(model, model)
        profiled, rival = alternate(one, two, 3, 10)
    receiver.expect(one.spans + two.spans)
    measure = "PyTorch MiniLM under `torch.profiler`, for comparison"
    return Result(measure, profiled, HAND_WRITTEN, rival)


def results(receiver: Receiver) -> Iterator[Result]:
    model, direct = load_model(), {"otlp_endpoint": receiver.endpoint}
    cases = (
        ("every module of every run, sent directly", direct, 5, 30, 1.10),
        ("1% of runs, sent directly", {**direct, "detail": oi.Detail(ratio=0.01)}, 9, 200, 1.02),
        ("replayed at the default budget", {}, 7, 200, 1.06),
    )
    with torch.inference_mode():
        for case, settings, blocks, runs, at_most in cases:
            ours, rival = _measure(receiver, model, settings, blocks, runs)
            yield Result(f"PyTorch MiniLM, {case}", ours, HAND_WRITTEN, rival, at_most=at_most)
        yield _with_operators(receiver, model)
        yield _tail_latency(receiver, model)
        yield _under_the_profiler(receiver, model)
