"""The verdicts on whole generations, calls and batched requests, on a clock that the tests move."""

import random
from types import SimpleNamespace

import pytest

import otel_infer as oi
from otel_infer import testing
from otel_infer._adapters import Generation, Stage, record_stage
from otel_infer._run import batch, generation, spans, stage
from otel_infer._verdict import causes
from otel_infer.adapters import TracedModel
from support.batches import ticket_of

MS = 1_000_000
JOB = oi.Job("a")


class Service:
    def __init__(self, captured, clock):
        self.captured, self.clock, self._host = captured, clock, captured.telemetry._host
        self.model = TracedModel(self._host, "m", "toy")

    def run(self, milliseconds=2, on_device=False, **counts):
        with self.model.run(lambda: {"input_ids": (1, 1)}, target=self) as run:
            run.record(JOB, self.clock.now, self.clock.now + round(milliseconds * MS))
            self.clock.now += round(milliseconds * MS)
            self.clock.counts = counts
            if on_device:
                run.set_attribute("infer.time.kind", "launch")

    def generate(self, steps=10, slow=None, after_prefill=0, **how):
        """`slow` gives the arguments of `run` for some steps."""
        self.captured.clear()
        with Generation("m", "toy", self._host.route, None, [], [id(self)]) as whole:
            whole.begin_decoding(1)
            for step in range(steps):
                self.run(**how, **(slow or {}).get(step, {}))
                self.clock.now += MS // 10 + after_prefill * MS * (step == 0)
            whole.end_decoding()
        return self.captured.span("generate m").attributes

    def encode(self, tokenising=1, runs=1, each=2, **counts):
        self.captured.clear()
        with Stage("encode m", self._host.route, None, "m"):
            start = self.clock.now
            self.clock.now += tokenising * MS
            record_stage("preprocess m", self._host.route, start, self.clock.now, prepares=True)
            for _ in range(runs):
                self.run(each)
            self.clock.counts = counts
        return self.captured.span("encode m").attributes

    def batched(self, wait, milliseconds=2):
        self.captured.clear()
        ticket = ticket_of(self.captured.telemetry, 1)
        self.clock.now += wait * MS
        with self.captured.telemetry.batch([ticket]):
            self.run(milliseconds)
        return self.captured.span("batched m").attributes


@pytest.fixture
def service(native, clock, monkeypatch):
    faked = SimpleNamespace(monotonic_ns=lambda: clock.now, time_ns=lambda: clock.now + 10**18)
    for module in (batch, generation, spans, stage):
        monkeypatch.setattr(module, "time", faked)
    with testing.capture(oi.Detail(ratio=0)) as captured:
        made = Service(captured, clock)
        made.run()
        yield made


def cause(attributes):
    return attributes.get("infer.slow.cause")


def test_a_long_output_is_not_blamed_on_one_hiccup(service):
    assert {cause(service.generate()) for _ in range(20)} == {None}
    whole = service.generate(400, {5: {"milliseconds": 10}})
    assert cause(whole) == "output_length"
    assert "for 400 steps against the usual 10" in whole["infer.slow.explanation"]
    assert whole["infer.generation.slow_steps"] == 1
    assert whole["infer.slow.typical_ns"] == 21 * MS


def test_outputs_of_mixed_lengths_are_ordinary(service):
    chance = random.Random(0)
    found = [cause(service.generate(chance.randint(2, 30))) for _ in range(60)]
    assert not any(found[20:])


def test_a_hiccup_that_leaves_the_whole_ordinary_is_not_inherited(service):
    service.generate(30)
    assert cause(service.generate(30, {5: {"milliseconds": 10}})) is None


def test_a_step_that_holds_most_of_the_excess_gives_its_cause(service):
    service.generate(30)
    whole = service.generate(30, {5: {"milliseconds": 202, "gc": 2e8, "own_gc": 2e8}})
    assert cause(whole) == "gc"
    assert (
        "step 5 (decode) took 202 ms against a typical 2.00 ms" in whole["infer.slow.explanation"]
    )


def test_the_time_that_judging_takes_is_not_the_programs_processing(service, monkeypatch):
    def slowly(evidence):
        service.clock.now += 10 * MS
        return explain(evidence)

    assert {cause(service.generate()) for _ in range(20)} == {None}
    explain, collecting = causes.explain, {"milliseconds": 8, "gc": 6e6, "own_gc": 6e6}
    monkeypatch.setattr(causes, "explain", slowly)
    assert cause(service.generate(10, dict.fromkeys((3, 6), collecting))) is None
    whole = service.generate(10, dict.fromkeys((2, 4, 6, 8), collecting))
    assert (cause(whole), whole["infer.slow.own_work"]) == ("gc", True)
    assert whole["infer.slow.typical_ns"] == 21 * MS
    assert "otel-infer took 40.0 ms to judge" in whole["infer.slow.explanation"]


def test_a_slowdown_that_outlasts_the_steps_baseline_still_counts(service):
    service.generate(200)
    waiting = {"milliseconds": 6, "cpu": 2e6, "queue_wait": 4e6}
    whole = service.generate(200, dict.fromkeys(range(2, 200), waiting))
    assert cause(whole) == "cpu_wait"
    assert whole["infer.slow.excess_ns"] == pytest.approx(198 * 4 * MS, rel=0.05)


def test_a_wait_between_launched_steps_is_for_the_device_and_delays_the_first_token(service):
    for _ in range(20):
        service.generate(on_device=True)
    whole = service.generate(on_device=True, after_prefill=300)
    assert cause(whole) == "device"
    assert whole["infer.generation.first_token_ns"] == 302.1 * MS


def test_the_only_token_is_not_there_before_the_wait_for_it(service):
    assert service.generate(1, after_prefill=300)["infer.generation.first_token_ns"] == 302.1 * MS


@pytest.mark.parametrize("earlier", [3, 20])
def test_slow_tokenising_is_processing(service, earlier):
    for _ in range(earlier):
        service.encode()
    whole = service.encode(tokenising=60)
    assert cause(whole) == "processing"
    assert whole["infer.slow.excess_ns"] == 59 * MS


@pytest.mark.parametrize(("tokenising", "expected"), [(13, "unknown"), (60, "processing")])
def test_tokenising_is_not_blamed_for_slowing_as_the_model_did(service, tokenising, expected):
    for _ in range(40):
        service.encode(tokenising=6)
    assert cause(service.encode(tokenising=tokenising, each=3.2)) == expected


def test_a_collection_while_tokenising_is_not_processing(service):
    for _ in range(20):
        service.encode()
    assert cause(service.encode(tokenising=60, gc=59e6)) == "gc"


def test_many_more_texts_than_usual_are_input_size(service):
    for _ in range(20):
        service.encode()
    assert cause(service.encode(tokenising=20, runs=20)) == "input_size"


def test_a_request_that_was_slow_for_its_wait_says_queue(service):
    assert {cause(service.batched(wait=10)) for _ in range(20)} == {None}
    request = service.batched(wait=100)
    assert cause(request) == "queue"
    assert (
        "waited 100 ms for its batch, against the usual 10.0 ms"
        in request["infer.slow.explanation"]
    )
    assert cause(service.batched(wait=20, milliseconds=100)) == "job"


def test_a_batchers_window_is_no_queue(service):
    chance = random.Random(0)
    causes = [cause(service.batched(chance.randint(0, 50))) for _ in range(300)]
    assert not any(causes[40:])
