"""`device_time` on simulated CUDA streams. tests/gpu has the checks on a real GPU."""

import os
import threading
import time
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor

import otel_infer as oi
from otel_infer import testing
from otel_infer._adapters import Generation, Options, Stage
from otel_infer._delivery import deferred
from otel_infer._run import batch, generation, spans, stage
from otel_infer._verdict.sampler import ProcessSampler, Reading, ThreadTime
from support.batches import ticket_of
from support.needs import need_module
from support.providers import stock_provider

torch = pytest.importorskip("torch")

from otel_infer._runtimes.torch import calls, cuda  # noqa: E402
from support.simulated_cuda import Kernel, SimulatedCuda, Stream, on_gpu  # noqa: E402

MS = 1_000_000
HOUR = 3_600_000  # in milliseconds, and longer than any host takes
KIND, DEVICE_NS, CAUSE = "infer.time.kind", "infer.time.device_ns", "infer.slow.cause"
X = on_gpu(torch.ones(1, 1))


@pytest.fixture
def gpu(monkeypatch):
    yield (made := SimulatedCuda(monkeypatch))
    assert made.violations == []


@pytest.fixture
def net(gpu):
    return torch.nn.Sequential(Kernel(gpu, HOUR), Kernel(gpu, 2 * HOUR)).eval()


@pytest.fixture
def timed(captured, net):
    return captured.telemetry.instrument(net, name="m", device_time=True)


def length(span):
    return span.end_time - span.start_time


def kinds(captured):
    return [span.attributes[KIND] for span in captured.spans]


def all_events_are_free():
    return all(len(pool.free) == len(pool.made) for pool in cuda._pools.values())


def test_a_run_and_its_modules_get_the_devices_times_on_every_route(traced, gpu, net):
    traced.telemetry.instrument(net, name="m", device_time=True)
    gpu.streams[0].is_busy = True
    for _ in range(3):  # The C core starts the later ones.
        assert net(X) is X
        assert not trace.get_current_span().get_span_context().is_valid
    assert gpu.calls["elapsed_time"] == 0
    assert threading.current_thread() not in gpu.readers
    gpu.streams[0].is_busy = False
    found = sorted((s.name, s.attributes[KIND], s.attributes[DEVICE_NS]) for s in traced.spans())
    hours = {"0": 1, "1": 2, "infer m": 3}
    assert found == sorted([(name, "device", n * HOUR * MS) for name, n in hours.items()] * 3)


def test_a_processor_may_flush_as_a_run_ends_on_the_worker(configure, http, gpu, net):
    with stock_provider(http) as provider:
        flushes, flushing = [], SpanProcessor()
        flushing.on_end = lambda span: flushes.append(provider.force_flush(5000))
        provider.add_span_processor(flushing)
        telemetry = configure(tracer_provider=provider, detail=oi.Detail(ratio=0))
        telemetry.instrument(net, name="m", device_time=True)(X)
        assert telemetry.flush()
    assert flushes == [True]


def test_the_spans_lie_as_the_work_did(captured, timed):
    timed(X)
    run, first, second = map(captured.span, ("infer m", "0", "1"))
    assert captured.tree() == "infer m\n  0\n  1"
    assert [length(span) / (HOUR * MS) for span in (run, first, second)] == [3, 1, 2]
    assert (first.start_time, second.start_time) == (run.start_time, first.end_time)
    assert 0 < run.attributes["infer.time.launch_ns"] < HOUR * MS


def test_the_worker_ends_a_run_without_a_flush(configure, app, gpu, net, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(app.exporter, "export", lambda spans: ended.set())
    configure(tracer_provider=app.provider).instrument(net, device_time=True)(X)
    assert ended.wait(100)
    assert threading.current_thread() not in gpu.readers


def test_a_run_that_is_not_detailed_takes_two_events_and_they_are_reused(gpu, net):
    with testing.capture(oi.Detail(ratio=0)) as captured:
        captured.telemetry.instrument(net, device_time=True)
        for _ in range(5):
            net(X)
            captured.clear()
    assert (gpu.calls["create"], gpu.calls["record"]) == (2, 10)


def test_a_model_on_the_cpu_meets_no_event(captured, gpu, model, x):
    captured.telemetry.instrument(model, device_time=True)(x)
    assert KIND not in captured.span("infer Sequential").attributes
    assert not gpu.calls


def test_the_variable_is_the_default_also_with_no_code(
    monkeypatch, configure, app, net, instrument_all
):
    monkeypatch.setenv("OTEL_INFER_DEVICE_TIME", "true")
    telemetry = configure(tracer_provider=app.provider, detail=oi.Detail(ratio=0))
    instrument_all(SimpleNamespace(telemetry=telemetry))
    net(X)
    telemetry.flush()
    telemetry.instrument(net, device_time=False)(X)
    assert [span.attributes[KIND] for span in app.spans] == ["device", "launch"]


@pytest.mark.parametrize("other", ["synchronize", "operators"])
def test_what_it_cannot_be_had_with(captured, net, other):
    with pytest.raises(TypeError, match=other):
        captured.telemetry.instrument(net, device_time=True, **{other: True})
    with pytest.raises(TypeError, match="device_time is for PyTorch"):
        Options(device_time=True).reject_torch_options("a session")


def test_without_the_driver_runs_hold_launch_time(captured, timed, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "_capture_mode_exchanger", lambda: None)
    timed(X)
    assert kinds(captured) == ["launch"] * 3
    assert "needs NVIDIA's CUDA" in caplog.text


def test_a_capture_gets_no_event(captured, gpu, timed):
    gpu.streams[0].is_capturing = True
    timed(X)
    assert kinds(captured) == ["launch"] * 3
    assert not gpu.calls


def test_a_capture_within_a_run_leaves_only_its_modules_untimed(captured, gpu, timed):
    timed[0].on_host = lambda: setattr(gpu.streams[0], "is_capturing", True)
    timed[1].on_host = lambda: setattr(gpu.streams[0], "is_capturing", False)
    timed(X)
    assert kinds(captured) == ["device", "launch", "launch"]


@pytest.mark.parametrize("call", ["create", "record", "query", "elapsed_time", "exchange"])
def test_a_failing_call_costs_only_that_runs_time(captured, gpu, timed, call, caplog):
    gpu.broken.add(call)
    assert timed(X) is X
    assert kinds(captured) == ["launch"] * 3
    assert CAUSE not in captured.span("infer m").attributes
    assert "could not be" in caplog.text
    gpu.broken.clear()
    captured.clear()
    timed(X)
    assert kinds(captured) == ["device"] * 3
    assert all_events_are_free()


def test_a_failed_run_ends_at_once(captured, gpu, timed):
    gpu.streams[0].is_busy = True
    timed[1].on_host = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        timed(X)
    assert all_events_are_free()
    assert captured.tree(KIND).startswith(f"infer m {KIND}=launch !ZeroDivisionError")


@pytest.mark.parametrize("how", ["flush", "shutdown", "age"])
def test_a_device_that_never_finishes_loses_no_run(captured, gpu, timed, how, monkeypatch, caplog):
    gpu.streams[0].is_busy = True
    monkeypatch.setattr(deferred, "_MAX_WAIT_SECONDS", 30 if how == "age" else 1e9)
    slept = []  # Each of a flush's sleeps counts as a second, which spares the test the wait.
    faked = SimpleNamespace(
        monotonic=lambda: time.monotonic() + min(len(slept), 60), sleep=slept.append
    )
    monkeypatch.setattr(deferred, "time", faked)
    with Stage("call", captured.telemetry._host.route, None, "m"):
        timed(X)
    if how != "age":
        assert getattr(captured.telemetry, how)(110)
    assert captured.tree().startswith("call\n  infer m")
    assert captured.span("infer m").attributes[KIND] == "launch"
    assert "had not finished" in caplog.text
    assert all_events_are_free()


def test_a_run_after_shutdown_takes_no_event(captured, gpu, timed):
    captured.telemetry.shutdown()
    assert timed(X) is X
    assert not gpu.calls


def test_waiting_runs_and_events_are_bounded(captured, gpu, timed, monkeypatch):
    monkeypatch.setattr(deferred, "_MAX_WAITING", 3)
    monkeypatch.setattr(cuda, "_MAX_EVENTS_FOR_JOBS", 8)
    gpu.streams[0].is_busy = True
    for _ in range(10):
        timed(X)
    gpu.streams[0].is_busy = False
    runs = [span.attributes[KIND] for span in captured.spans if span.name == "infer m"]
    assert runs == ["device"] * 3 + ["launch"] * 7
    assert kinds(captured).count("device") == 3 + 2
    assert len(gpu.events) == 8 + 3


def test_a_stuck_stream_holds_up_no_other(captured, gpu, timed):
    stuck = gpu.streams[0]
    stuck.is_busy = True
    timed(X)
    gpu.streams[0] = Stream(0)
    timed(X)
    waiting = captured.telemetry._destinations.worker.deferred
    while len(waiting) > 1:
        waiting.poll()
    assert len(waiting) == 1
    stuck.is_busy = False
    assert kinds(captured) == ["device"] * 6


def test_a_model_on_two_devices_lasts_until_both_have_finished(captured, gpu):
    net = torch.nn.Sequential(Kernel(gpu, HOUR), Kernel(gpu, 5 * HOUR, device=1)).eval()
    captured.telemetry.instrument(net, name="m", device_time=True)(X)
    hours = {span.name: span.attributes[DEVICE_NS] / (HOUR * MS) for span in captured.spans}
    assert hours == {"infer m": 5, "0": 1, "1": 5}


def test_observers_hear_of_the_end_once_on_the_callers_thread(captured, timed):
    heard = []

    class Observer(oi.ExecutionObserver):
        def on_run_end(self, run, outcome):
            heard.append(threading.current_thread())

    captured.telemetry.add_observer(Observer())
    timed(X)
    assert kinds(captured) == ["device"] * 3
    assert heard == [threading.current_thread()]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_the_events_and_the_waiting_runs_alone(captured, gpu, timed):
    gpu.streams[0].is_busy = True
    timed(X)
    if (child := os.fork()) == 0:
        try:
            gpu.calls.clear()
            timed(X)
            waiting = captured.telemetry._destinations.worker.deferred
            os._exit(len(gpu.calls) + len(waiting))
        finally:
            os._exit(99)
    assert os.waitpid(child, 0)[1] == 0
    gpu.streams[0].is_busy = False
    assert kinds(captured) == ["device"] * 3


@pytest.mark.parametrize(("device_time", "kind"), [(True, "device"), (False, "launch")])
def test_the_metrics_say_what_their_times_are(configure, net, device_time, kind):
    reader = InMemoryMetricReader()
    meters = MeterProvider([reader], shutdown_on_exit=False)
    telemetry = configure(meter_provider=meters, detail=oi.Detail())
    telemetry.instrument(net, device_time=device_time)(X)
    assert telemetry.flush()
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points[0] for metric in scope.metrics}
    for name in ("infer.run.duration", "infer.run.slow", "infer.operation.time"):
        assert points[name].attributes[KIND] == kind
    assert (points["infer.run.duration"].sum == 3 * 3600) == device_time
    assert (points["infer.operation.time"].value == 3 * 3600) == device_time


class Service:
    """Serves a model whose launch takes 1 ms, and whose work takes 10, on a clock that it moves."""

    def __init__(self, captured, clock, gpu):
        self.captured, self.telemetry, self.clock = captured, captured.telemetry, clock
        self.kernel = Kernel(gpu, 10)
        self.net = torch.nn.Sequential(self.kernel).eval()
        self.stream = gpu.streams[0]

    def warm_up(self, device_time=True):
        self.telemetry.instrument(self.net, name="m", device_time=device_time)
        for _ in range(30):
            self.call()
        self.captured.clear()

    def call(self, work=10, launch=1, waits=True, **counts):
        self.kernel.milliseconds = max(work, launch)
        self.kernel.on_host = lambda: self.clock.advance(launch / 1000)
        self.clock.counts = counts
        self.net(X)
        self.clock.advance(waits * max(0, work - launch) / 1000)

    def judge(self, **how):
        self.call(**how)
        return self.captured.span("infer m").attributes

    def generate(self, slow_step=None):
        self.captured.clear()
        self.stream.is_busy = True
        with Generation("m", "toy", self.telemetry._host.route, None, [], [id(self.net)]) as whole:
            whole.begin_decoding(1)
            for step in range(8):
                self.call(300 if step == slow_step else 10)
            whole.end_decoding()
        self.stream.is_busy = False
        return self.captured.span("generate m")


@pytest.fixture
def service(clock, gpu, monkeypatch):
    faked = SimpleNamespace(monotonic_ns=lambda: clock.now, time_ns=lambda: clock.now + 10**18)
    for module in (batch, generation, spans, stage):
        monkeypatch.setattr(module, "time", faked)
    monkeypatch.setattr(ProcessSampler, "unusual_steal_ns", lambda *_: 0)
    with testing.capture(oi.Detail(ratio=0)) as captured:
        yield Service(captured, clock, gpu)


def test_slow_work_behind_an_ordinary_launch_is_the_devices(service, monkeypatch):
    monkeypatch.setattr(ProcessSampler, "unusual_steal_ns", lambda *_: 80 * MS)  # which it hides
    service.warm_up()
    run = service.judge(work=60)
    assert (run[CAUSE], run["infer.slow.typical_ns"]) == ("device", 10 * MS)
    assert run["infer.slow.excess_ns"] == 50 * MS
    assert run["infer.run.cpu_ns"] == MS


def test_a_pause_of_the_host_counts_only_if_it_outlasts_the_work(service):
    service.warm_up()
    assert CAUSE not in service.judge(launch=9, gc=8 * MS, own_gc=8 * MS)
    service.captured.clear()
    assert service.judge(launch=60, gc=59 * MS, own_gc=59 * MS)[CAUSE] == "gc"


def test_a_slow_launch_is_reported_only_for_what_held_up_the_host(service):
    service.warm_up(device_time=False)
    assert CAUSE not in service.judge(launch=60)
    service.captured.clear()
    run = service.judge(launch=60, gc=59 * MS, own_gc=59 * MS)
    assert run[CAUSE] == "gc"
    assert run["infer.slow.explanation"].endswith("the host's times for the launch.")


@pytest.mark.once
@pytest.mark.parametrize("device_time", [True, False])
def test_only_the_devices_time_shows_that_a_model_is_slower(service, device_time):
    service.warm_up(device_time)
    for milliseconds in [10] * 8 + [30] * 8:
        for _ in range(32):
            service.call(work=milliseconds, launch=milliseconds / 10)
        service.captured.clear()
    assert [one.kind for one in service.telemetry.findings()] == ["slower"] * device_time


def test_a_generation_is_judged_once_its_steps_are(service):
    service.warm_up()
    for _ in range(18):
        usual = service.generate()
    assert CAUSE not in usual.attributes
    whole = service.generate(slow_step=5)
    assert (whole.attributes[CAUSE], length(whole)) == ("device", 370 * MS)
    assert "step 5 (decode)" in whole.attributes["infer.slow.explanation"]
    assert whole.attributes["infer.generation.slow_steps"] == 1
    assert whole.attributes["infer.generation.first_token_ns"] == 10 * MS


def test_a_batch_that_returns_before_its_run_lasts_as_long_and_has_its_verdict(service):
    service.warm_up()
    service.stream.is_busy = True
    with service.telemetry.batch([ticket_of(service.telemetry, 1)]):
        service.call(work=60, waits=False)
    service.stream.is_busy = False
    assert length(service.captured.span("batch m")) == 60 * MS
    assert service.captured.span("batched m").attributes[CAUSE] == "device"


def test_a_run_that_the_worker_judges_is_not_its_own_rival():
    caller, rival = 2**30, 2**30 + 1
    now = Reading({id: ThreadTime(str(id), 50 * MS) for id in (caller, rival)}, None)
    assert list(now.busy_threads(Reading({}, None), 0, 50 * MS, caller)) == [rival]


@pytest.mark.once
def test_the_steps_of_a_real_generation(captured, gpu, monkeypatch, leave_calls_to_python):
    transformers = need_module("transformers", "transformers")
    config = transformers.GPT2Config(
        n_layer=1, n_embd=8, n_head=1, vocab_size=16, eos_token_id=None, bos_token_id=None
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    monkeypatch.setattr(calls, "first_device", lambda *_: X.device)
    leave_calls_to_python()  # C sees the true device.
    captured.telemetry.instrument(model, name="m", depth=1, device_time=True)
    gpu.streams[0].is_busy = True
    model.generate(torch.ones(1, 4, dtype=torch.long), max_new_tokens=3)
    gpu.streams[0].is_busy = False
    whole = captured.span("generate m")
    steps = [span for span in captured.spans if span.parent == whole.context]
    assert [step.attributes[KIND] for step in steps] == ["device"] * 3
    assert whole.attributes["gen_ai.usage.output_tokens"] == 3
    assert whole.end_time >= steps[-1].end_time
