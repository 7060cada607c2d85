"""Jobs on an asynchronous backend. The device is a thread, which works on after each launch."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import otel_infer as oi
from support.spans import named, tree

ON_NPU, ON_CPU = oi.Job("conv", "npu"), oi.Job("argmax")


@pytest.fixture
def device():
    with ThreadPoolExecutor(1) as queue:
        yield queue


def timer_reading(nanoseconds):
    class Timer:
        def start(self):
            pass

        def stop(self):
            return nanoseconds

    return Timer


def test_synchronising_charges_a_job_its_own_work_only(traced, device):
    traced.telemetry.add_backend(oi.Backend("npu", synchronize=lambda: device.submit(int).result()))
    with traced.run("m") as run:
        earlier = device.submit(lambda: (time.sleep(0.01), time.time_ns())[1])
        run.begin(ON_NPU)
        assert earlier.done()
        device.submit(time.sleep, 0.01)
        run.end(ON_NPU)
        with run.job(ON_CPU):
            pass
    spans = traced.spans()
    conv = named(spans, "conv")
    assert conv.end - conv.start >= 1e7
    assert conv.attributes["infer.time.kind"] == "synchronized"
    assert named(spans, "argmax").attributes["infer.time.kind"] == "host"


def test_runs_without_job_spans_are_never_synchronised(http, configure):
    calls = []
    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0))
    telemetry.add_observer(oi.ExecutionObserver())
    telemetry.add_backend(oi.Backend("npu", synchronize=lambda: calls.append(1)))
    with telemetry.run("m") as run, run.job(ON_NPU):
        pass
    assert calls == []


@pytest.mark.parametrize(("reading", "clipped"), [(7000, False), (10**12, True)])
def test_a_timers_reading_is_the_jobs_time(http, configure, tmp_path, reading, clipped):
    telemetry = configure(**http.settings, exec_time=tmp_path / "e.json")
    telemetry.add_backend(oi.Backend("npu", timer=timer_reading(reading)))
    job = oi.CallableJob("conv", time.sleep, backend="npu")
    with oi.ParallelExecutor(telemetry, "m", [job]) as executor:
        executor.run(0.001)
    assert telemetry.flush()
    assert tree(http.spans) == ["infer m", "  conv"]
    conv = named(http.spans, "conv")
    assert conv.attributes["infer.time.kind"] == "device"
    assert conv.attributes["infer.time.device_ns"] == reading
    assert conv.attributes.get("infer.time.clipped", False) == clipped
    assert (conv.end - conv.start != reading) == clipped
    assert oi.ExecTimeTable(tmp_path / "e.json").lookup("npu", "conv", False, 0) == reading // 1000


@pytest.mark.parametrize(
    "how",
    [{}, {"synchronize": lambda: 1 / 0}, {"timer": lambda: 1 / 0}, {"timer": timer_reading(-1)}],
)
def test_without_a_working_clock_it_is_launch_time_and_no_exec_time(http, configure, tmp_path, how):
    telemetry = configure(**http.settings, exec_time=tmp_path / "e.json")
    telemetry.add_backend(oi.Backend("npu", **how))
    with telemetry.run("m") as run, run.job(ON_NPU):
        pass
    assert telemetry.flush()
    assert named(http.spans, "conv").attributes["infer.time.kind"] == "launch"
    assert json.loads((tmp_path / "e.json").read_text()) == {}
