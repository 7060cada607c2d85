"""Plants every cause and finding in real services, and counts what is named."""

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import otel_infer as oi
from benchmarks import causes, findings
from benchmarks.measuring import Result
from benchmarks.receiver import Receiver
from benchmarks.server import Span, running

SERVICES: dict[str, Callable[[oi.Telemetry], causes.CauseApp]] = {
    "MiniLM, ONNX Runtime": partial(causes.OneModel, "OnnxMiniLm"),
    "An image classifier, ONNX Runtime": partial(causes.OneModel, "OnnxClassifier"),
    "MiniLM, PyTorch": partial(causes.OneModel, "TorchMiniLm"),
    "A perceptron, a runtime of your own": partial(causes.OneModel, "OwnRuntime"),
    "A small GPT-2, transformers": causes.Writer,
    "MiniLM, sentence-transformers": causes.Encoder,
    "MiniLM behind a batcher": causes.Batcher,
}
_ROUNDS, _WARM_UP_REQUESTS, _ALONE_REQUESTS = 12, 150, 400
_LOAD = 0.15  # of capacity, from other clients
_REQUESTS_BETWEEN_PLANTS, _REQUESTS_A_ROUND = 16, 45
_LANDED = 2  # times the typical duration, below which a plant has missed its run
_NOTHING, _MISSED, _NOT_SLOW = "nothing", "a plant that missed its run", "not slow"


class Outcome(NamedTuple):
    service: str
    planted: str
    named: str
    span: Span


def trial(name: str) -> Iterator[Outcome]:
    planted: dict[int, str] = {1: "first_run"}  # by the trace's id
    ids, typical = itertools.count(2), dict[int, float]()
    with running(SERVICES[name]) as service:
        judged, possible = service.get("causes")
        service.get("infer", 1)
        rate = _LOAD / statistics.fmean(service.closed_loop(1, _WARM_UP_REQUESTS))
        for trace_id in itertools.islice(ids, _ALONE_REQUESTS):
            planted[trace_id] = _NOTHING
            service.get("infer", trace_id)
        between = max(_REQUESTS_BETWEEN_PLANTS, _REQUESTS_A_ROUND // len(possible))
        for cause in possible * _ROUNDS:
            planted[trace_id := next(ids)] = cause
            service.get("prepare", cause=cause)
            with service.poisson(rate):
                service.closed_loop(1, between)
                if cause != "after_idle":
                    typical[trace_id] = service.get("plant", trace_id, cause=cause) or 0
            if cause == "after_idle":
                time.sleep(1.5)
                service.get("plant", trace_id, cause=cause)
        traces = service.traces()
    if SERVICES[name] is causes.Encoder:
        del planted[1]  # It was warmed up as it loaded.
    for trace_id, cause in planted.items():
        (span,) = [span for span in traces[trace_id] if span.name.startswith(judged)]
        if span.duration_ns < _LANDED * typical.get(trace_id, 0) * 1e9:
            cause = _MISSED
        yield Outcome(name, cause, span.attributes.get("infer.slow.cause", _NOT_SLOW), span)


def _shares(outcomes: list[Outcome]) -> dict[str, tuple[int, int]]:
    planted = [one for one in outcomes if one.planted not in (_NOTHING, _MISSED)]
    undisturbed = [one for one in outcomes if one.planted == _NOTHING]
    right = sum(one.named == one.planted for one in planted)
    wrong = sum(one.named not in (one.planted, "unknown", _NOT_SLOW) for one in planted)
    return {
        "right": (right, len(planted)),
        "wrong": (wrong, len(planted)),
        "called slow": (sum(one.named != _NOT_SLOW for one in undisturbed), len(undisturbed)),
    }


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def _print_tables(outcomes: list[Outcome]) -> None:
    rows = []
    for cause in dict.fromkeys(one.planted for one in outcomes):
        named = Counter(one.named for one in outcomes if one.planted == cause)
        total, right = (
            named.total(),
            named.pop(_NOT_SLOW if cause in (_NOTHING, _MISSED) else cause, 0),
        )
        rows.append(
            [cause, str(total), str(right), ", ".join(f"{n} {c}" for c, n in named.items())]
        )
    print()
    _print_table(["Planted", "Requests", "Named rightly", "The rest"], rows)
    _print_table(
        ["Service", "Right", "Wrong", "Undisturbed, called slow"],
        [
            [name, *(f"{n} of {of}" for n, of in _shares(list(own)).values())]
            for name, own in itertools.groupby(outcomes, lambda one: one.service)
        ],
    )


def results(receiver: Receiver) -> Iterator[Result]:
    outcomes = [one for name in SERVICES for one in trial(name)]
    (right, plants), (wrong, _), (slow, undisturbed) = _shares(outcomes).values()
    row = partial(Result, rival_name="all", unit="runs")
    yield row("Planted causes not named rightly", [plants - right], rival=[plants], at_most=0.05)
    yield row("Planted causes named wrongly", [wrong], rival=[plants], at_most=0.01)
    yield row("One client's runs called slow", [slow], rival=[undisturbed], at_most=0.01)
    _print_tables(outcomes)
    yield from findings.results(receiver)
