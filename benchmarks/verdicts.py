"""Plants causes in services with the default settings, and counts what the verdicts name."""

import itertools
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_infer as oi
from benchmarks.measuring import Result
from benchmarks.plants import Plants, seconds_of, spin
from benchmarks.receiver import Receiver
from benchmarks.subjects import SUBJECTS, Subject

_ANYWHERE = ("gc", "gil", "cpu_wait", "job", "input_size")
_IN_PYTHON = ("page_faults", "outside_jobs", "after_idle", "new_shape")
_ROUNDS, _WARM_UP_RUNS, _RUNS_A_ROUND = 12, 60, 80
# A plant aims at three times the typical duration, and counts if it came this near.
_LEAST, _MOST = 2.5, 4.0
_NOTHING, _NOT_SLOW = "nothing", "not slow"


class Outcome(NamedTuple):
    setup: str
    planted: str
    named: str
    times_typical: float
    span: Any


class _Service:
    def __init__(self, kind: type[Subject], threads: int, is_mixed: bool) -> None:
        self._exporter, self._provider = InMemorySpanExporter(), TracerProvider()
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self._tracer = self._provider.get_tracer("service")
        self._telemetry = oi.configure(tracer_provider=self._provider)
        self.subject = subject = kind(self._telemetry, threads)
        self._threads, self._chance = threads, random.Random(0)
        self._lengths = subject.mixed if is_mixed else [subject.fixed]
        self._new_lengths = itertools.count(subject.fixed + 1)
        self._requests: dict[int, tuple[str, int]] = {}
        self._seconds: defaultdict[int, list[float]] = defaultdict(list)
        # What each plant's size should have been multiplied by, to hit its aim.
        self._gains: defaultdict[str, list[float]] = defaultdict(list)
        self.causes = _ANYWHERE + _IN_PYTHON * subject.runs_python
        if is_mixed and subject.runs_python:  # There every length has come before.
            self.causes = self.causes[:-1]

    def request(self, planted: str, length: int, around: AbstractContextManager[Any]) -> float:
        with self._tracer.start_as_current_span("request") as span, around:
            took = seconds_of(lambda: self.subject.call(length), 1)
        self._requests[span.context.span_id] = planted, length
        return took

    def serve(self, count: int, label: str = _NOTHING) -> None:
        for length in self._chance.choices(self._lengths, k=count):
            self._seconds[length].append(self.request(label, length, nullcontext()))

    def _typical(self, length: int) -> float:
        nearest = min(self._seconds, key=lambda known: abs(known - length))
        return statistics.median(self._seconds[nearest][-15:])

    def plant(self, cause: str, plants: Plants) -> None:
        subject, length = self.subject, self._chance.choice(self._lengths)
        length = round(statistics.median(self._lengths)) if cause == "input_size" else length
        typical, around = self._typical(length), nullcontext()
        gain = statistics.median(self._gains[cause] or [1])
        extra = 2 * typical * gain
        if cause == "gc" and subject.runs_python:
            subject.within = plants.collection(extra)
        elif cause == "gc":
            around = plants.on_another_thread(plants.collection(extra), subject.during_the_next_run)
        elif cause == "gil":
            around = plants.on_another_thread(
                plants.holding_the_gil(extra), subject.during_the_next_run
            )
        elif cause == "cpu_wait":
            around = plants.busy_processes(self._threads, min(8, max(1, round(2 * gain))))
        elif cause == "job" and not subject.runs_python:
            subject.slow_a_node(extra)
        elif cause == "page_faults":
            subject.within = plants.page_faults(extra)
        elif cause == "input_size":
            length = min(round(length * (1 + 2 * gain)), subject.longest)
        else:
            # This machine has no device to wake and no plan to make, so those two are acted.
            place = "before" if cause in ("outside_jobs", "after_idle") else "within"
            setattr(subject, place, lambda: spin(extra))
            length = next(self._new_lengths) if cause == "new_shape" else length
            time.sleep(1.0 * (cause == "after_idle"))
        added = self.request(cause, length, around) / typical - 1
        self._gains[cause].append(gain * min(2, 2 / max(added, 0.1)))

    def outcomes(self, setup: str) -> Iterator[Outcome]:
        """The typical duration here is the benchmark's own, from the undisturbed runs nearby."""
        self._telemetry.shutdown()
        self._provider.shutdown()
        spans = [s for s in self._exporter.get_finished_spans() if s.name.startswith("infer ")]
        spans = [s for s in spans if s.parent and s.parent.span_id in self._requests]
        spans.sort(key=lambda span: span.start_time)
        runs = [(*self._requests[s.parent.span_id], s.end_time - s.start_time) for s in spans]
        middle = statistics.median(self._lengths)
        for at, (planted, length, took) in enumerate(runs):
            usual = middle if planted == "input_size" else length
            nearby = [run for run in runs[max(0, at - 60) : at + 60] if run[0] == _NOTHING]
            alike = sorted(nearby, key=lambda run: abs(run[1] - usual))
            alike = alike[:9] if len(self._lengths) > 1 else alike
            named = spans[at].attributes.get("infer.slow.cause", _NOT_SLOW)
            if planted != "warm-up":
                typical = statistics.median(run[2] for run in alike)
                yield Outcome(setup, planted, named, took / typical, spans[at])


def trial(kind: type[Subject], threads: int, is_mixed: bool) -> Iterator[Outcome]:
    service = _Service(kind, threads, is_mixed)
    with Plants() as plants:
        service.serve(_WARM_UP_RUNS, "warm-up")
        for cause in service.causes * _ROUNDS:
            service.serve(_RUNS_A_ROUND // len(service.causes))
            service.plant(cause, plants)
    lengths = "mixed" if is_mixed else "fixed"
    return service.outcomes(f"{kind.name} | {threads} | {lengths}")


def _shares(outcomes: list[Outcome]) -> dict[str, tuple[int, int]]:
    planted = [one for one in outcomes if one.planted != _NOTHING]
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


def _print_tables(outcomes: list[Outcome], left_out: Counter[str]) -> None:
    counts = Counter((one.planted, one.named) for one in outcomes)
    planted = [*_ANYWHERE, *_IN_PYTHON, _NOTHING]
    named = list(dict.fromkeys([*planted[:-1], *sorted(name for _, name in counts)]))
    print()
    _print_table(
        ["Planted", *named, f"Left out: not {_LEAST} to {_MOST} times typical"],
        [[p, *(str(counts[p, n] or "") for n in named), str(left_out[p] or "")] for p in planted],
    )
    setups = itertools.groupby(outcomes, lambda one: one.setup)
    _print_table(
        ["Model", "Threads", "Lengths", "Right", "Wrong", "Undisturbed, called slow"],
        [
            [*setup.split(" | "), *(f"{n} of {of}" for n, of in _shares(list(own)).values())]
            for setup, own in setups
        ],
    )


def results(receiver: Receiver) -> Iterator[Result]:
    outcomes, left_out = [], Counter[str]()
    for setup in itertools.product(SUBJECTS, (1, 2), (False, True)):
        for one in trial(*setup):
            if one.planted == _NOTHING or _LEAST <= one.times_typical <= _MOST:
                outcomes.append(one._replace(span=None))
            else:
                left_out[one.planted] += 1
    shares = _shares(outcomes)
    (right, plants), wrong, (slow, undisturbed) = shares.values()
    yield Result(
        "Planted causes not named rightly", [plants - right], "all", [plants], 0.1, unit="runs"
    )
    yield Result("Planted causes named wrongly", [wrong[0]], "all", [plants], 0.02, unit="runs")
    yield Result("Undisturbed runs called slow", [slow], "all", [undisturbed], 0.02, unit="runs")
    _print_tables(outcomes, left_out)
