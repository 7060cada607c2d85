"""The cost of tracing MiniLM under PyTorch, export included."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

import otel_infer as oi
from benchmarks.measuring import Result
from benchmarks.receiver import Receiver
from benchmarks.service import (
    DEFAULT,
    EVERY_RUN,
    HAND_WRITTEN,
    LOOKING_BACK,
    Service,
    alternate,
    main_rows,
)
from otel_infer._adapters import open_run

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
        self.picked += (run := open_run()) is not None and run.detailed


def _checked(model: Any, bare: Any) -> Callable[[], None]:
    inputs = make_input()
    with torch.inference_mode():
        expected = bare(**inputs).last_hidden_state

    @torch.inference_mode()
    def call() -> None:
        if not torch.equal(model(**inputs).last_hidden_state, expected):
            raise SystemExit("tracing changed an output: the measurement is void")

    return call


@contextmanager
def _pair(
    receiver: Receiver, model: Any, settings: dict[str, Any], has_meters: bool = False
) -> Iterator[tuple[Service, Service]]:
    with (
        Service(receiver, settings, has_meters) as ours,
        Service(receiver, None, has_meters) as theirs,
    ):
        traced = _Rival(model, ours.telemetry)
        ours.call, theirs.call = _checked(traced.model, model), _checked(_Rival(model).model, model)
        yield ours, theirs
    receiver.expect(ours.spans + theirs.spans)
    detailed, strays = divmod(ours.job_spans, _count_calls(model) - 1)
    if strays or detailed < max(1, traced.picked):  # Slow runs may be kept as well.
        raise SystemExit("not every module has its span: the measurement is void")


def _with_operators(receiver: Receiver, model: Any) -> Result:
    with Service(receiver, LOOKING_BACK) as ours, Service(receiver) as theirs:
        ours.call = _checked(ours.telemetry.instrument(twin(model), operators=True), model)
        theirs.call = _checked(twin(model), model)
        costs = alternate(ours, theirs, 7, 128)
    receiver.expect(ours.spans + theirs.spans)
    if ours.job_spans < 2 * _count_calls(model):  # The first run is always kept.
        raise SystemExit("no run has its operators: the measurement is void")
    measure = "PyTorch MiniLM, modules and operators recorded, slow and failed runs sent"
    return Result(measure, costs[0], HAND_WRITTEN, costs[1], 1.04)


def _under_the_profiler(receiver: Receiver, model: Any) -> Result:
    with (
        tempfile.TemporaryDirectory() as folder,
        Service(receiver) as one,
        Service(receiver) as two,
    ):
        one.call, two.call = _checked(_profiled(model, folder), model), _checked(model, model)
        profiled, rival = alternate(one, two, 3, 10, warm_up=10)
    receiver.expect(one.spans + two.spans)
    measure = "PyTorch MiniLM under `torch.profiler`, for comparison"
    return Result(measure, profiled, HAND_WRITTEN, rival)


def results(receiver: Receiver) -> Iterator[Result]:
    model = load_model()
    name, pair = "PyTorch MiniLM", partial(_pair, receiver, model)
    yield from main_rows(name, pair, 128, {DEFAULT: 1.02, EVERY_RUN: 1.04})
    yield from main_rows(name, pair, 128, {DEFAULT: 1.03, EVERY_RUN: 1.06}, threads=8)
    yield _with_operators(receiver, model)
    yield _under_the_profiler(receiver, model)
