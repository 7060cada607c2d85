"""Services in which a request can ask for a cause of slowness to be planted in it."""

import itertools
import queue
import random
import statistics
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from tempfile import mkdtemp

import otel_infer as oi
from benchmarks.plants import Plants, seconds_of, spin
from benchmarks.server import App
from otel_infer._verdict import sampler

EXTRA = 5  # A plant aims to add so many times the typical duration.
_FROM_OUTSIDE = ("gc", "gil", "cpu_wait", "cpu_throttled", "overload")
_ANYWHERE = (*_FROM_OUTSIDE, "job", "input_size")
_IN_PYTHON = ("page_faults", "outside_jobs", "after_idle", "denormals")


class CauseApp(App):
    """`judged` begins the name of the span whose verdict counts.

    `on_plant` may return the seconds that such a request typically takes.
    """

    causes: tuple[str, ...]
    judged = "infer "

    def on_causes(self) -> tuple[str, tuple[str, ...]]:
        return self.judged, self.causes

    def on_prepare(self, cause: str) -> None:
        pass


class OneModel(CauseApp):
    """Serves one of the subjects, at mixed lengths."""

    def __init__(self, name: str, telemetry: oi.Telemetry) -> None:
        from benchmarks import subjects

        super().__init__(telemetry)
        self._subject = subject = getattr(subjects, name)(telemetry)
        self.causes = _ANYWHERE + _IN_PYTHON * subject.runs_python + subject.own_causes
        self._chance, self._plants = random.Random(0), Plants().__enter__()
        # Even lengths are ordinary, so that an odd one is new and yet no larger.
        self._lengths = [length for length in subject.mixed if length % 2 == 0]
        self._new_lengths = iter(length for length in subject.mixed if length % 2)
        self._seconds: defaultdict[int, list[float]] = defaultdict(list)
        self._others = ThreadPoolExecutor(6)
        # Only a privileged process can set a quota, so the cgroup's counter is acted.
        self._throttled = Path(mkdtemp(), "cpu.stat")
        self._throttled_ns = 0
        self._throttle(0)
        telemetry._route.judge.sampler._files = [self._throttled] * sampler._IS_READABLE

    def _throttle(self, seconds: float) -> None:
        self._throttled_ns += int(seconds * 1e9)
        (written := self._throttled.with_suffix(".new")).write_text(
            f"throttled_time {self._throttled_ns}"
        )
        written.replace(self._throttled)

    def on_infer(self) -> None:
        length = self._chance.choice(self._lengths)
        if "new_shape" in self.causes and not self._seconds[length]:
            self._subject.plant.within = lambda: spin(0.05)  # It makes a plan for each shape.
        self._seconds[length].append(seconds_of(lambda: self._subject.call(length), 1))

    def _typical(self, length: int) -> float:
        return statistics.median_low(self._seconds[length][-15:])

    def on_prepare(self, cause: str) -> None:
        """Make the garbage beforehand, which takes long enough for requests to pile up."""
        if cause == "gc":
            self._collect = self._plants.collection(EXTRA * self._typical(self._lengths[-1]))

    def on_plant(self, cause: str) -> float:
        subject, plants, around = self._subject, self._plants, nullcontext()
        length = self._chance.choice([one for one in self._lengths if self._seconds[one]])
        if cause in _FROM_OUTSIDE:  # A short run may be over before another thread gets a core.
            length = self._lengths[-1]
        typical = self._typical(length)
        extra = EXTRA * typical
        if cause == "gc" and subject.runs_python:
            subject.plant.within = self._collect
        elif cause in ("gc", "gil"):
            work = self._collect if cause == "gc" else plants.holding_the_gil(extra)
            around = plants.on_another_thread(work, subject.during_the_next_run)
        elif cause in ("cpu_wait", "cpu_throttled"):
            around = plants.busy_processes(2, 4 * EXTRA)
            if cause == "cpu_throttled":
                subject.during_the_next_run(
                    threading.Timer(0.002, self._throttle, [10 * extra]).start
                )
        elif cause == "overload":
            around = plants.other_calls(self._others, lambda: subject.call(length))
        elif cause == "job" and not subject.runs_python:
            subject.slow_a_node(extra)
        elif cause == "page_faults":
            subject.plant.within = plants.page_faults(extra)
        elif cause == "input_size":
            length = min(self._lengths[-1] * (1 + EXTRA), subject.longest)
        elif cause == "denormals":  # Some processors are not slowed by them, so the time is acted.
            subject.plant.within = lambda: (float("1e-320") * 1.5, spin(extra))
        elif cause in ("compile", "device"):
            setattr(subject.plant, f"{cause}_seconds", extra)
        else:
            # A CPU has no device to wake and no plan to make, so those two are acted.
            place = "before" if cause in ("outside_jobs", "after_idle") else "within"
            setattr(subject.plant, place, lambda: spin(extra))
            length = next(self._new_lengths) if cause == "new_shape" else length
        with around:
            subject.call(length)
        return typical


class Writer(CauseApp):
    causes, judged = ("output_length",), "generate "

    def __init__(self, telemetry: oi.Telemetry) -> None:
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__(telemetry)
        config = GPT2Config(
            vocab_size=512, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
        )
        self._model = telemetry.instrument(GPT2LMHeadModel(config).eval(), name="writer")
        self._chance, self._prompt = random.Random(0), torch.arange(1, 33)[None]
        self._long = itertools.cycle((100, 200, 400))

    def write(self, tokens: int, prompt: int = 0, **how: object) -> None:
        ids = self._prompt.repeat(1, 8)[:, : prompt or self._chance.randint(4, 32)]
        self._model.generate(
            ids, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0, **how
        )

    def on_infer(self) -> None:
        self.write(self._chance.randint(4, 16))

    def on_plant(self, cause: str) -> None:
        self.write(next(self._long))


class Encoder(CauseApp):
    causes, judged = ("processing",), "encode "

    def __init__(self, telemetry: oi.Telemetry) -> None:
        from sentence_transformers import SentenceTransformer

        super().__init__(telemetry)
        self.model = telemetry.instrument(
            SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
        )
        self.model.max_seq_length, self.chance = 64, random.Random(0)
        self.model.encode("Its tokenizer sets its own options on the first call.")

    def on_infer(self) -> None:
        self.model.encode("The harbour was quiet. " * self.chance.randint(1, 16))

    def on_plant(self, cause: str) -> None:
        self.model.encode("The harbour was quiet. " * 20_000)


class Batcher(CauseApp):
    causes, judged = ("queue",), "batched "

    def __init__(self, telemetry: oi.Telemetry) -> None:
        from benchmarks.subjects import OnnxMiniLm

        super().__init__(telemetry)
        self._subject, self._chance = OnnxMiniLm(telemetry), random.Random(0)
        self._waiting: queue.SimpleQueue[tuple[oi.Ticket | None, Future[None]]] = (
            queue.SimpleQueue()
        )
        threading.Thread(target=self._serve_batches, daemon=True).start()

    def _serve_batches(self) -> None:
        while requests := [self._waiting.get()]:
            if requests[0][0] is None:  # The batcher is busy with something else.
                time.sleep(0.1)
                continue
            with self.telemetry.batch([ticket for ticket, _ in requests]):
                self._subject.call(self._chance.choice(self._subject.mixed))
            requests[0][1].set_result(None)

    def on_infer(self) -> None:
        self._waiting.put((self.telemetry.ticket(), answer := Future[None]()))
        answer.result()

    def on_plant(self, cause: str) -> None:
        self._waiting.put((None, Future()))
        self.on_infer()
