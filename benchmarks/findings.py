"""Plants each finding's cause in a service, and then applies the remedy that the finding gives."""

import asyncio
import random
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import otel_infer as oi
from benchmarks import causes
from benchmarks.measuring import Result
from benchmarks.onnx import feeds_of
from benchmarks.plants import Plants, seconds_of
from benchmarks.receiver import Receiver
from benchmarks.server import App, Service, running

_LOAD = 0.25  # of capacity


class Incident(App):
    """It has its cause from `on_begin` until `on_remedy`. By default it serves MiniLM."""

    kind: str
    saying = ""  # what the explanation must hold
    clients = 0  # in a closed loop. With none, requests come at random, and may overlap.
    requests = 200  # after which the finding must have begun, and later ended
    healthy_first = 0  # requests
    timed = "infer"  # the endpoint that the remedy makes faster
    is_ill = False

    def __init__(self, telemetry: oi.Telemetry) -> None:
        super().__init__(telemetry)
        self.chance = random.Random(0)
        self.load()

    def session(self, source: Any = None, name: str = "m", threads: int = 0, **entries: str) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        source = source or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        return self.telemetry.instrument(onnxruntime.InferenceSession(source, options), name=name)

    def load(self) -> None:
        self.model = self.session()

    def feed(self) -> dict[str, Any]:
        return feeds_of(self.chance.randint(8, 48))

    def on_infer(self) -> None:
        self.model.run(None, self.feed())

    def on_begin(self) -> None:
        self.is_ill = True

    def on_remedy(self) -> None:
        self.is_ill = False


def _dense(width: int, layers: int, edit: Any = None) -> bytes:
    helper, chance = onnx.helper, np.random.default_rng(0)
    weights = (chance.standard_normal((layers, width, width)) / width**0.5).astype("f")
    if edit:
        edit(weights)
    nodes = [
        helper.make_node("MatMul", [f"t{n}", f"w{n}"], [f"t{n + 1}"], f"dense{n}")
        for n in range(layers)
    ]
    ends = [[helper.make_tensor_value_info(f"t{n}", 1, ["rows", width])] for n in (0, layers)]
    stored = [onnx.numpy_helper.from_array(one, f"w{n}") for n, one in enumerate(weights)]
    graph = helper.make_graph(nodes, "dense", *ends, stored)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


class OneJobRegresses(Incident):
    kind, saying, healthy_first = "slower", "'suppress'", 300

    def load(self) -> None:
        from benchmarks.subjects import OnnxMiniLm

        self.subject = OnnxMiniLm(self.telemetry)
        self._typical = seconds_of(lambda: self.subject.call(28), 9)

    def on_infer(self) -> None:
        if self.is_ill:
            self.subject.slow_a_node(1.5 * self._typical)
        self.subject.call(self.chance.randint(8, 48))


class FewerThreads(Incident):
    kind, saying, healthy_first = "slower", "threads have changed", 300

    def feed(self) -> dict[str, Any]:
        return feeds_of(self.chance.randint(48, 96))  # Short runs gain little from threads.

    def on_begin(self) -> None:
        self._before, self.model = self.model, self.session(threads=1)

    def on_remedy(self) -> None:
        self.model = self.session()


class TooManyRuns(Incident):
    kind, saying, clients = "short_of_cores", "other runs", 8
    _turns: Any = nullcontext()

    def on_infer(self) -> None:
        with self._turns:
            super().on_infer()

    def on_remedy(self) -> None:
        self.model, self._turns = self.session(threads=1), threading.Semaphore(2)


class Neighbours(Incident):
    kind, saying = "short_of_cores", "other processes"

    def on_begin(self) -> None:
        self._exits = ExitStack()
        self._exits.enter_context(self._exits.enter_context(Plants()).busy_processes(2, 3))

    def on_remedy(self) -> None:
        self._exits.close()


class SpinningPools(Incident):
    kind, saying, clients = "short_of_cores", "spins", 1

    def load(self, **entries: str) -> None:
        self.models = [self.session(name=name, **entries) for name in ("m", "second", "third")]

    def on_infer(self) -> None:
        for model in self.models:
            model.run(None, self.feed())

    def on_remedy(self) -> None:
        self.load(**{"session.intra_op.allow_spinning": "0"})


class BlockedLoop(Incident):
    kind, timed, requests = "blocks_event_loop", "ping", 80

    async def on_infer(self) -> None:
        feed = feeds_of(self.chance.randint(128, 256))
        if self.is_ill:
            self.model.run(None, feed)
        else:
            await asyncio.to_thread(self.model.run, None, feed)


class TrainingMode(Incident):
    kind, requests = "training_mode", 80

    def load(self) -> None:
        import torch

        self._torch = torch
        layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True)
        self.model = self.telemetry.instrument(layer, name="m")

    def on_infer(self) -> None:
        with self._torch.inference_mode(not self.is_ill):
            self.model(self._torch.ones(1, 16 * self.chance.randint(4, 12), 256))

    def on_remedy(self) -> None:
        super().on_remedy()
        self.model.eval()


def _make_subnormal(weights: Any) -> None:
    weights[5, :, ::2] *= np.float32(1e-38)


class Denormals(Incident):
    kind, saying = "denormals", "'dense5'"

    def load(self, **entries: str) -> None:
        self.model = self.session(_dense(384, 8, _make_subnormal), **entries)

    def feed(self) -> dict[str, Any]:
        return {"t0": np.ones((self.chance.randint(64, 192), 384), "f")}

    def on_remedy(self) -> None:
        self.model = self.session(_dense(384, 8))

    @staticmethod
    def can_occur() -> bool:
        """Say whether subnormal weights slow this processor at all."""
        feed = {"t0": np.ones((64, 384), "f")}
        sessions = [
            onnxruntime.InferenceSession(_dense(384, 8, one)) for one in (None, _make_subnormal)
        ]
        plain, subnormal = (seconds_of(lambda s=one: s.run(None, feed), 51) for one in sessions)
        return subnormal > 2 * plain


class NewShapes(Incident):
    kind = "new_shapes"

    def load(self) -> None:
        import torch

        layers = (torch.nn.Conv1d(48 + 8 * n, 56 + 8 * n, 3) for n in range(8))
        self._torch, self.model = (
            torch,
            self.telemetry.instrument(torch.nn.Sequential(*layers).eval(), name="m"),
        )

    def on_infer(self) -> None:
        length = self.chance.randint(450, 1200)
        with self._torch.inference_mode():
            self.model(self._torch.ones(1, 48, length if self.is_ill else length + -length % 128))


class NoKvCache(Incident):
    kind, requests = "no_kv_cache", 40

    def load(self) -> None:
        self._writer = causes.Writer(self.telemetry)

    def on_infer(self) -> None:
        self._writer.write(6, self.chance.randint(150, 250), use_cache=not self.is_ill)


class Padding(Incident):
    kind, requests = "padding", 80

    def feed(self) -> dict[str, Any]:
        length = self.chance.randint(8, 48)
        feed = feeds_of(128 if self.is_ill else length)
        feed["attention_mask"][:, length:] = 0
        return feed


class ListInput(Incident):
    kind, requests = "input_copies", 80

    def load(self) -> None:
        self.model = self.session(_dense(384, 4))
        self._array = np.ones((384, 384), "f")
        self._list = self._array.tolist()

    def feed(self) -> dict[str, Any]:
        return {"t0": (self._list if self.is_ill else self._array)[: self.chance.randint(128, 384)]}


class Reloading(Incident):
    kind, requests = "reloading", 80

    def load(self) -> None:
        self._source = _dense(384, 8)
        self.model = self.session(self._source)

    def on_infer(self) -> None:
        model = self.session(self._source) if self.is_ill else self.model
        model.run(None, {"t0": np.ones((self.chance.randint(64, 192), 384), "f")})


class Preloaded(Incident):
    kind, forks, requests = "forked_session", True, 80

    def on_remedy(self) -> None:
        self._inherited, self.model = self.model, self.session()  # Freeing it would hang.


INCIDENTS = (
    *(OneJobRegresses, FewerThreads, TooManyRuns, Neighbours, SpinningPools, BlockedLoop),
    *(TrainingMode, Denormals, NewShapes, NoKvCache, Padding, ListInput, Reloading, Preloaded),
)


class Outcome(NamedTuple):
    incident: type[Incident]
    found: dict[str, str]  # each finding's explanation
    left: set[str]  # after the remedy
    before: float
    after: float

    @property
    def is_right(self) -> bool:
        kind = self.incident.kind
        return kind in self.found and self.incident.saying in self.found[kind]


def _serve(service: Service, incident: type[Incident], rate: float, count: int) -> float:
    """Send so many requests, and return the usual time of those that the remedy should speed up."""
    pings = service.poisson(50, "ping") if incident.timed == "ping" else nullcontext([])
    with pings as ping_times:
        if incident.clients:
            times = service.closed_loop(incident.clients, count)
        else:
            with service.poisson(rate) as times:
                while len(times) < count:
                    time.sleep(0.05)
    return statistics.fmean(ping_times) if ping_times else statistics.median(times)


def try_incident(incident: type[Incident]) -> Outcome:
    with running(incident) as service:

        def findings() -> dict[str, str]:
            return {one["kind"]: one["explanation"] for one in service.get("findings")}

        if incident.healthy_first:
            rate = _LOAD / statistics.median(service.closed_loop(1, 20))
            _serve(service, incident, rate, incident.healthy_first)
        service.get("begin")
        probes = service.closed_loop(1, 10)
        rate = rate if incident.healthy_first else _LOAD / statistics.median(probes)
        before = _serve(service, incident, rate, incident.requests - len(probes))
        found = findings()
        service.get("remedy")
        after = _serve(service, incident, rate, incident.requests)
        return Outcome(incident, found, set(findings()), before, after)


def results(receiver: Receiver) -> Iterator[Result]:
    outcomes = [try_incident(one) for one in INCIDENTS if one is not Denormals or one.can_occur()]
    missed = sum(not one.is_right for one in outcomes)
    wrong = sum(len(one.found.keys() - {one.incident.kind}) for one in outcomes)
    lasting = sum(one.incident.kind in one.left or one.after >= one.before for one in outcomes)
    total = [len(outcomes)]
    yield Result("Planted findings not named rightly", [missed], "all", total, 0.05, unit="plants")
    yield Result("Other findings beside them", [wrong], "all", total, 0.01, unit="plants")
    yield Result(
        "Remedies that did not help, or end it", [lasting], "all", total, 1e-9, unit="plants"
    )
    print(
        "\n| Planted | Found | After the remedy | Time after, against before |\n"
        + "| --- " * 4
        + "|"
    )
    for one in outcomes:
        found, left = (", ".join(sorted(kinds)) or "nothing" for kinds in (one.found, one.left))
        print(f"| {one.incident.__name__} | {found} | {left} | {one.after / one.before:.2f}× |")
    if len(outcomes) < len(INCIDENTS):
        print("\nSubnormal weights do not slow this processor, so they were not planted.")
    print()
