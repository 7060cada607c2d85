"""Imports what `trtexec --exportTimes` writes: the copies and the compute of each inference."""

import re
from collections import Counter
from typing import Any, Final

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job
from otel_infer._tools.importers.runs import service_resource, synthetic_run
from otel_infer._tools.importers.tree import RunTree, TreeNode
from otel_infer._tools.importers.values import MILLISECOND, parse_time
from otel_infer._util.threads import Thread

_RUNTIME: Final = "tensorrt"
_THREAD: Final = Thread(0, "inferences")
_PHASES: Final = {"h2dMs": "copy to device", "computeMs": "compute", "d2hMs": "copy to host"}
_SIGNATURE: Final = re.compile(rb'\[\s*\{[^{}]{0,2000}?"startComputeMs"\s*:')


def recognises(head: bytes) -> bool:
    return _SIGNATURE.match(head) is not None


def _time(row: dict[str, Any], key: str) -> int:
    if (time := parse_time(row.get(key), key, MILLISECOND)) < 0:
        raise ValueError(f"its {key} is negative")
    return time


class TrtexecTimesReader:
    """Collects the inferences. `add` raises ValueError for one that cannot be used."""

    run_rule = "in trtexec's times, each inference is a run"

    def __init__(self, model: str) -> None:
        self.left_out: Counter[str] = Counter()
        self._model = model
        self._jobs = {key: Job(name, _RUNTIME) for key, name in _PHASES.items()}
        self._trees: list[RunTree] = []

    def add(self, row: dict[str, Any]) -> None:
        """Lay the phases end to end, so that a run takes what trtexec calls its latency.

        Their own starts would not do. trtexec copies an input in while the inference before is
        still computing, and it writes only six digits, which after a minute are tenths of a ms.
        """
        phases, now = [], _time(row, "startComputeMs") - _time(row, "h2dMs")
        for key, job in self._jobs.items():
            start, now = now, now + _time(row, key)
            phases.append(TreeNode(job.name, start, now, _THREAD, job=job))
        root = synthetic_run(phases, self._model, _RUNTIME)
        root.attributes[names.RUN_RULE] = "each inference of trtexec"
        if row.keys() >= {"startEnqMs", "endEnqMs"}:
            enqueue_ns = _time(row, "endEnqMs") - _time(row, "startEnqMs")
            root.attributes["trtexec.enqueue_ns"] = enqueue_ns
        self._trees.append(RunTree(root, self._model, service_resource(self._model)))

    def trees(self) -> list[RunTree]:
        return self._trees
