"""Finds the device that a call runs on, waits for it, and says what a job's time means there."""

from collections.abc import Iterable
from typing import Any, Final

import torch

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, Operation
from otel_infer._util.log import warn

CPU: Final = torch.device("cpu")


def first_tensor(values: Iterable[Any]) -> Any:
    for value in values:
        if isinstance(value, torch.Tensor):
            return value
    return None


def first_device(values: Iterable[Any], default: Any) -> Any:
    """Return the first tensor's device. For the CPU it is `CPU`, so that `is` can compare it."""
    for value in values:
        if isinstance(value, torch.Tensor):
            return CPU if value.is_cpu else value.device
    return default


def is_asynchronous(device: Any) -> bool:
    return device is not CPU and device.type != "meta"


def wait_for(device: Any) -> bool:
    """Wait for the work queued on a device. Return False if that cannot be done."""
    try:
        interface = getattr(torch, device.type)
        if device.type == "cuda" and interface.is_current_stream_capturing():
            return False  # Waiting would void the CUDA graph.
        if device.type == "mps":
            interface.synchronize()
        else:
            interface.synchronize(device)
    except Exception:
        warn("could not wait for %s, so its jobs hold launch time", device, traceback=True)
        return False
    return True


def time_kind(device: Any, waited: bool) -> str:
    if not is_asynchronous(device):
        return names.HOST_TIME
    return names.SYNCHRONIZED_TIME if waited else names.LAUNCH_TIME


def make_job(name: str, operation_type: str, device: Any, waited: bool) -> Job:
    attributes = {names.TIME_KIND: time_kind(device, waited), names.SIZE_UNKNOWN: True}
    return Job(name, device.type, [Operation(operation_type)], attributes)
