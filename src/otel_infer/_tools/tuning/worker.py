"""The process that loads one variant and times its runs, so that a crash or a hang costs no more.

Its arguments are a `Request`'s file and a socket. It sends a `Loaded`, and then answers each
number of seconds with a `Timing`. If anything fails, it sends the reason as text and ends.
"""

import contextlib
import importlib
import pickle
import signal
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Final, NamedTuple

from otel_infer._tools.profiling.loading import LoadedModel, LoadOptions
from otel_infer._tools.tuning.outputs import arrays_in
from otel_infer._tools.tuning.results import Timing
from otel_infer._util.text import one_line

_MAX_RUNS_PER_TIMING: Final = 200
_SETTLE_SECONDS: Final = 0.005
_MAX_SETTLE_STEPS: Final = 60


class Request(NamedTuple):
    runtime: str
    options: LoadOptions
    program: list[str]
    feeds: Mapping[str, Any]
    max_seconds: int  # after which it ends itself, in case nobody is left to do so


class Loaded(NamedTuple):
    outputs: list[Any]
    precision: str | None  # if the runtime chooses it


def _load(request: Request, folder: Path) -> LoadedModel:
    """Execute the variant's program, which writes any files in the folder."""
    home, options = Path.cwd(), request.options._replace(native_hooks=False)
    loaded: list[LoadedModel] = []

    def loader() -> Any:  # The program imports the runtime first, after setting its variables.
        return importlib.import_module(f"otel_infer._tools.profiling.{request.runtime}")

    def load() -> Any:
        with contextlib.chdir(home):
            loaded.append(loader().load(options))
        return loaded[0].target

    names: dict[str, Any] = {"path": str(options.path.absolute()), "load": load}
    with contextlib.chdir(folder):
        exec("\n".join(request.program), names)
    if loaded:
        return loaded[0]
    target = next(names[name] for name in ("session", "compiled", "interpreter") if name in names)
    model: LoadedModel = loader().describe(target, options)
    return model


def _bind(model: LoadedModel, feeds: Mapping[str, Any]) -> Callable[[], object]:
    names = [spec.name for spec in model.inputs if spec.name in feeds or not spec.optional]
    if not feeds.keys() >= set(names):  # Runtimes may name the inputs of one file differently.
        feeds = dict(zip(names, feeds.values(), strict=True))
    return model.bind({name: feeds[name] for name in names})


def _time(run: Callable[[], object], seconds: float) -> Timing:
    """Make runs for about that long, and at least one."""
    times = list[int]()
    cpu_ns, end = time.process_time_ns(), time.monotonic() + seconds
    while not times or (time.monotonic() < end and len(times) < _MAX_RUNS_PER_TIMING):
        started = time.perf_counter_ns()
        run()
        times.append(time.perf_counter_ns() - started)
    cpu_ns = time.process_time_ns() - cpu_ns
    # The first run finds the caches filled by the other variant.
    return Timing(statistics.median(times[1:] or times), cpu_ns / len(times))


def _settle() -> None:
    """Wait until the runtime's threads stop spinning, as they would slow the other variant."""
    for _ in range(_MAX_SETTLE_STEPS):
        before = time.process_time()
        time.sleep(_SETTLE_SECONDS)
        if time.process_time() - before < _SETTLE_SECONDS / 5:
            return


def serve(request_file: Path, parent: Connection) -> None:
    request: Request = pickle.loads(request_file.read_bytes())
    signal.alarm(request.max_seconds)
    try:
        model = _load(request, request_file.parent)
        run = _bind(model, request.feeds)
        outputs = list(arrays_in(model.outputs(run())))
        reply: Loaded | Timing = Loaded(outputs, model.precision)
        while True:
            _settle()
            parent.send(reply)
            reply = _time(run, parent.recv())
    except Exception as error:
        with contextlib.suppress(OSError):
            parent.send(one_line(error))


def main() -> None:
    serve(Path(sys.argv[1]), Connection(int(sys.argv[2])))
