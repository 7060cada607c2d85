"""Stands in for CUDA's streams and events, with the rules that the real ones enforce."""

import threading
from collections import defaultdict
from contextlib import contextmanager

import torch

from otel_infer._runtimes.torch import cuda

_RELAXED = 2


class Stream:
    """Its clock is in milliseconds. While it `is_busy`, what is queued on it does not complete."""

    def __init__(self, device):
        self.device, self.now = device, 0.0
        self.is_busy = self.is_capturing = False


class _Thread(threading.local):
    device = mode = 0


class SimulatedCuda:
    def __init__(self, monkeypatch):
        self.streams = {index: Stream(index) for index in range(2)}  # the current one of each
        self.events, self.violations, self.broken = [], [], set()
        self.readers = set()  # the threads that have queried an event
        self.thread = _Thread()
        self.calls = defaultdict(int)
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: Event(self))
        monkeypatch.setattr(torch.cuda, "device", self._device)
        monkeypatch.setattr(torch.cuda, "current_stream", self.streams.__getitem__)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", self._is_capturing)
        monkeypatch.setattr(cuda, "_capture_mode_exchanger", lambda: self._exchange)
        monkeypatch.setattr(cuda, "_pools", {})

    @contextmanager
    def _device(self, index):
        before, self.thread.device = self.thread.device, index
        try:
            yield
        finally:
            self.thread.device = before

    def _is_capturing(self):
        return self.streams[self.thread.device].is_capturing

    def _exchange(self, mode):
        self.thread.mode, mode.contents.value = mode.contents.value, self.thread.mode
        return "exchange" in self.broken

    def call(self, name, **rules):
        self.calls[name] += 1
        self.violations += [rule for rule, holds in rules.items() if not holds]
        if name in self.broken:
            raise RuntimeError(f"CUDA error in {name}")


class Event:
    def __init__(self, gpu):
        gpu.call("create")
        gpu.events.append(self)
        self._gpu, self._stream = gpu, None

    def record(self, stream):
        is_own = self._stream is None or self._stream.device == stream.device
        self._gpu.call("record", on_its_own_device=is_own, in_no_graph=not stream.is_capturing)
        self._stream, self._at = stream, stream.now

    def query(self):
        gpu = self._gpu
        gpu.readers.add(threading.current_thread())
        gpu.call(
            "query",
            voids_no_capture=gpu.thread.mode == _RELAXED,
            makes_no_context=gpu.thread.device == self._stream.device,
        )
        return not self._stream.is_busy

    def elapsed_time(self, end):
        is_alike = self._stream.device == end._stream.device
        self._gpu.call("elapsed_time", is_complete=self.query() and end.query(), is_alike=is_alike)
        return end._at - self._at


def on_gpu(tensor, index=0):
    """Return the tensor as one that says that it is on a GPU."""
    members = {"is_cpu": False, "device": torch.device("cuda", index)}
    return tensor.as_subclass(type("OnGpu", (torch.Tensor,), members))


class Kernel(torch.nn.Module):
    """Queues so many milliseconds of work on a device's current stream."""

    def __init__(self, gpu, milliseconds, device=0):
        super().__init__()
        self.gpu, self.milliseconds, self.index = gpu, milliseconds, device
        self.on_host = lambda: None
        self._parameters["weight"] = on_gpu(torch.ones(1), device)

    def forward(self, x):
        self.on_host()
        self.gpu.streams[self.index].now += self.milliseconds
        return x
