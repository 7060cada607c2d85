"""Checks the observer hook on a known model. trial_host.py runs this in a process of its own."""

import os
from collections import Counter
from pathlib import Path
from typing import Any, Final

# Reshape(Dequantize(Quantize(While(x < 2, x + 1))), shape). onert loads a model only from a file.
_MODEL_FILE: Final = str(Path(__file__).with_name("trial.tflite"))
# Each job is as the hook's `describe` gives it.
_CONDITION: Final = [(1, None), (1, (0, "Comparison", "cpu", 9, 0, "[1], [1]", "[1]"))]
_EXPECTED_JOBS: Final = [
    (0, (0, "While", "builtin", 8, 0, "[1]", "[1]")),
    *_CONDITION,
    (2, None),
    (2, (0, "Add", "cpu", 12, 0, "[1], [1]", "[1]")),
    *_CONDITION,
    (0, (1, "Quantize", "cpu", 5, 0, "[1]", "[1]")),
    (0, (2, "Dequantize", "cpu", 5, 1, "[1]", "[1]")),
    (0, (3, "Reshape", "cpu", -1, 0, "[1], [2]", "[1,1]")),
]


def _feeds(rows: int = 1) -> list[Any]:
    import numpy as np

    return [np.ones(1, np.float32), np.array([rows, 1], np.int32)]


class _ObservedSession:
    """A session of the known model, whose calls the hook records."""

    def __init__(self, onert: Any, core: Any, hook: Any) -> None:
        self.session, self._core, self._hook = onert.infer.session(_MODEL_FILE), core, hook
        self._graphs = hook.new_graphs()
        if hook.model_path(self.session.session) != _MODEL_FILE:
            raise RuntimeError("its sessions have an unknown layout")

    def run_async(self) -> None:
        self.session.run_async()
        self.session.wait()

    def run_and_fail(self) -> None:
        try:
            self.session.infer(_feeds(rows=3))
        except Exception:
            return
        raise RuntimeError("a run that must fail did not")

    def check(self, call: Any, *args: Any, failures: int = 0) -> None:
        """Make the call, and raise unless the hook records just the expected jobs."""
        hook, graphs, buffer = self._hook, self._graphs, self._core.Buffer()
        hook.call(graphs, self.session.session, buffer.handle(), call, args, {})
        ids, _, _, _, outcomes, _ = buffer.read(0, 0)
        jobs = Counter(hook.describe(graphs, id) for id in memoryview(ids).cast("I"))
        is_doubtful = any(hook.latest_run(graphs))  # resized, or incomplete
        if jobs != Counter(_EXPECTED_JOBS) or sum(outcomes) != failures or is_doubtful:
            raise RuntimeError("the hook does not see the jobs that its model has")


def main(onert: Any, core: Any, hook: Any) -> None:
    os.environ.clear()  # onert's settings are all variables, and the program's must not count.
    hook.install(core.API)
    for executor in ("Linear", "Dataflow", "Parallel"):
        os.environ["EXECUTOR"] = executor
        observed = _ObservedSession(onert, core, hook)
        observed.check(observed.session.infer, _feeds())
        observed.check(observed.run_async)
        if executor == "Linear":  # The others do not survive a failure.
            observed.check(observed.run_and_fail, failures=1)
    # It must also work beside onert's own tracing, whose file cannot be made in this place.
    os.environ.update(TRACING_MODE="1", WORKSPACE_DIR=os.devnull)
    observed = _ObservedSession(onert, core, hook)
    observed.check(observed.session.infer, _feeds())
