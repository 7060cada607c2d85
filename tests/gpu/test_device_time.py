"""`device_time` on a real GPU, for `make test-gpu`."""

import os
import threading
import time

import pytest

import otel_infer as oi
from otel_infer import testing
from support.needs import need, need_module

torch = pytest.importorskip("torch")

KIND, DEVICE_NS = "infer.time.kind", "infer.time.device_ns"
CYCLES = 40_000_000  # about 20 ms


class Spin(torch.nn.Module):
    """Keeps its input's device busy for so many cycles."""

    def __init__(self, cycles=CYCLES):
        super().__init__()
        self.cycles = cycles

    def forward(self, x):
        with torch.cuda.device(x.device):
            torch.cuda._sleep(self.cycles)
        return x + 1


@pytest.fixture
def x():
    need(torch.cuda.is_available(), "an NVIDIA GPU")
    with torch.no_grad():
        made = Spin()(torch.ones(4, device="cuda"))  # This loads the kernels.
        torch.cuda.synchronize()
        yield made


@pytest.fixture
def net(captured):
    module = torch.nn.Sequential(Spin(), Spin(3 * CYCLES)).eval()
    return captured.telemetry.instrument(module, name="m", device_time=True)


def runs(captured):
    return [span.attributes for span in captured.spans if span.name == "infer m"]


def test_the_times_agree_with_a_wait_for_the_device(captured, net, x):
    net(x)
    captured.clear()
    start_ns = time.monotonic_ns()
    output = net(x)
    assert not torch.cuda.current_stream().query(), "the call waited for the device"
    torch.cuda.synchronize()
    waited_ns = time.monotonic_ns() - start_ns
    assert torch.equal(output, x + 2)
    times = {span.name: span.attributes[DEVICE_NS] for span in captured.spans}
    assert times["infer m"] == pytest.approx(waited_ns, rel=0.1)
    assert times["1"] == pytest.approx(3 * times["0"], rel=0.2)


def test_the_worker_can_read_the_events(captured, net, x):
    net(x)
    while len(captured.telemetry._destinations.worker.deferred):
        time.sleep(0.05)
    assert runs(captured)[0][KIND] == "device"


def test_slow_work_gets_the_cause_device(x):
    with testing.capture(oi.Detail(ratio=0)) as captured:
        net = captured.telemetry.instrument(Spin().eval(), name="m", device_time=True)
        for cycles in [CYCLES] * 40 + [10 * CYCLES]:
            net.cycles = cycles
            net(x).cpu()
    assert runs(captured)[-1]["infer.slow.cause"] == "device"


def test_a_capture_survives_the_workers_queries_and_gets_no_event(captured, net, x):
    busy, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        net(x)
        captured.clear()
        with torch.cuda.stream(busy):
            torch.cuda._sleep(100 * CYCLES)
            net(x)
        graph.capture_begin()  # `torch.cuda.graph` would first wait for the device.
        output = net(x)
        time.sleep(1)  # The worker queries the first run's events meanwhile.
        graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(output, x + 2)
    assert [run[KIND] for run in runs(captured)] == ["device", "launch"]


def test_threads_with_streams_of_their_own(captured, net, x):
    def serve():
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(5):
                net(x)

    threads = [threading.Thread(target=serve) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [run[KIND] for run in runs(captured)] == ["device"] * 20


def test_a_second_device(captured, net, x):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    net(x.to("cuda:1"))
    assert runs(captured)[0][DEVICE_NS] > 10_000_000
    assert torch.cuda.current_device() == 0


def test_a_compiled_model_with_cuda_graphs(captured, x):
    plain = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()).cuda().eval()
    compiled = torch.compile(plain, mode="reduce-overhead")
    captured.telemetry.instrument(compiled, name="m", device_time=True)
    for _ in range(5):
        torch.testing.assert_close(compiled(x), plain(x))
    assert [run[KIND] for run in runs(captured)] == ["device"] * 5


def test_a_generations_steps(captured, x):
    transformers = need_module("transformers", "transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config).cuda().eval()
    captured.telemetry.instrument(model, name="m", device_time=True)
    model.generate(torch.ones(1, 8, dtype=torch.long, device="cuda"), max_new_tokens=6)
    assert [run[KIND] for run in runs(captured)] == ["device"] * 6
    assert captured.span("generate m").attributes["infer.generation.steps"] == 6


def test_a_fork_while_a_run_waits(captured, net, x):
    net(x)
    if (child := os.fork()) == 0:
        try:
            os._exit(not captured.telemetry.shutdown())
        finally:
            os._exit(99)
    assert os.waitpid(child, 0)[1] == 0
    assert runs(captured)[0][KIND] == "device"
