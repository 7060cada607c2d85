"""Proves the hook against PyTorch's own profiler, as a script in a process of its own.

Its one argument is JSON: where PyTorch is, the search path, and the files to load.
"""

import importlib
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def main(runtime_file: str, search_path: list[str], natives: list[str]) -> None:
    sys.path[:] = search_path
    import torch

    if torch.__file__ != runtime_file:
        raise RuntimeError("a new process imports another copy of it")
    sys.path[:0] = [str(Path(file).parent) for file in natives]
    core, hook = (importlib.import_module(Path(file).name.partition(".")[0]) for file in natives)
    del sys.path[: len(natives)]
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
    tap = hook.Tap(buffer.handle(), {}, [])
    tap.open()
    output = work()
    tap.close()
    work()  # This must leave no trace.
    ids, _, _, failed, _ = buffer.read()
    seen = [hook.operator_name(id) for id in memoryview(ids).cast("I")]
    if seen != outermost or failed != b"\0\0\0\1" or not torch.equal(output, expected):
        raise RuntimeError("the hook and its profiler do not see the same operators")
    print("proven hook", flush=True)


if __name__ == "__main__":
    try:
        main(*json.loads(sys.argv[1]))
    except Exception as error:
        sys.exit(str(error))
