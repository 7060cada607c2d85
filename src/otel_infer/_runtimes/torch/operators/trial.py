"""Checks the hook against PyTorch's profiler. trial_host.py runs this in a separate process."""

from contextlib import suppress
from typing import Any


def main(torch: Any, core: Any, hook: Any) -> None:
    hook.install(core.API)
    image, weights = torch.ones(1, 1, 4, 4), torch.ones(2, 1, 3, 3)

    def work() -> Any:
        output = torch.conv2d(image, weights).relu().flatten()
        with suppress(RuntimeError):
            torch.matmul(output, image)
        return output

    with torch.autograd.profiler.profile() as profile:
        expected = work()
    outermost = [event.name for event in profile.function_events if event.cpu_parent is None]
    buffer = core.Buffer()
    writer = hook.Writer(buffer.handle(), {}, [])
    writer.open()
    work()  # It shows the hook which operators to switch itself off in.
    output = work()
    writer.close()
    work()  # This must leave no trace.
    ids, _, _, _, failed, _ = buffer.read(0, 0)
    seen = [hook.operator_name(id) for id in memoryview(ids).cast("I")]
    if seen != 2 * outermost or failed != 2 * b"\0\0\0\1" or not torch.equal(output, expected):
        raise RuntimeError("the hook and its profiler do not see the same operators")
