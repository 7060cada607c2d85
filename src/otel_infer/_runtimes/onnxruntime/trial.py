"""Proves the private layouts. trial_host.py runs this in a process of its own.

It prints a line for each thing that it has proven, and stops at the first that it cannot.
"""

import json
import queue
import tempfile
from pathlib import Path
from typing import Any, Final

# y = Reshape(If(c, Neg, Abs)(Relu(x)), s). The Relu has no name; both branches are named "inner".
_MODEL: Final = bytes.fromhex(
    "08083ae6010a0c0a0178120172220452656c750a7e0a01631201691a066272616e6368220249662a340a0b656c73"
    "655f6272616e636832220a120a01721201651a05696e6e6572220341627312016562090a016512040a020801a001"
    "052a340a0b7468656e5f6272616e636832220a120a01721201741a05696e6e657222034e656712017462090a0174"
    "12040a020801a001050a180a01690a01731201791a046c6173742207526573686170651201675a100a0178120b0a"
    "09080112050a0312016e5a0b0a016312060a04080912005a0f0a0173120a0a08080712040a02080162090a017912"
    "040a02080142040a001011"
)


def _feeds(branch: bool = True, size: int = 2) -> dict[str, Any]:
    import numpy as np

    return {"x": np.ones(2, np.float32), "c": np.array(branch), "s": np.array([size], np.int64)}


class _Trial:
    def __init__(self, onnxruntime: Any, private_api: Any) -> None:
        self._runtime = onnxruntime
        self._private = private_api
        self._api = private_api.CApi(onnxruntime)
        self._options = onnxruntime.RunOptions()

    def _session(self, mode: str = "ORT_SEQUENTIAL") -> Any:
        settings = self._runtime.SessionOptions()
        settings.intra_op_num_threads = settings.inter_op_num_threads = 2
        settings.execution_mode = getattr(self._runtime.ExecutionMode, mode)
        settings.log_severity_level = 4
        return self._runtime.InferenceSession(_MODEL, settings, ["CPUExecutionProvider"])

    def _profile(self, session: Any, feeds: dict[str, Any]) -> list[tuple[str, str]]:
        """The name and type of each node, in the order in which they ended."""
        with tempfile.TemporaryDirectory() as folder:
            self._api.enable(self._options, f"{folder}/run")
            session.run(None, feeds, self._options)
            self._api.disable(self._options)
            (file,) = Path(folder).iterdir()
            events = json.loads(file.read_bytes())
            file.unlink()
            session.run(None, feeds, self._options)
            if "model_run" not in [e["name"] for e in events] or any(Path(folder).iterdir()):
                raise RuntimeError("its profiler did not start and stop when told")
        nodes = [event for event in events if event["name"].endswith("_kernel_time")]
        return [(n["name"].removesuffix("_kernel_time"), n["args"]["op_name"]) for n in nodes]

    def prove_profiler(self) -> None:
        self._options.logid = "a tag too long for a string's own buffer"
        if self._api.tag(self._options) != self._options.logid:
            raise RuntimeError("its RunOptions has an unknown layout")
        self._profile(self._session(), _feeds())

    def prove_hook(self, core: Any, module: Any) -> int:
        """Returns where `terminate` lies in a RunOptions."""
        sample = self._runtime.RunOptions()
        offset: int = self._private.flag_offset(sample, lambda: setattr(sample, "terminate", True))
        hook = self._private.StepHook(self._api, core, module, offset)
        for mode in ("ORT_SEQUENTIAL", "ORT_PARALLEL"):
            self._compare(hook, self._session(mode))
        return offset

    def _compare(self, hook: Any, session: Any) -> None:
        graphs, answers = hook.new_graphs(), queue.SimpleQueue[object]()

        def seen(
            feeds: dict[str, Any], blocking: bool = True, copied: bool = False
        ) -> tuple[list[Any], bytes]:
            buffer = hook.new_buffer()
            claim = hook.claim(graphs, buffer, None if copied else self._options, blocking)
            if not copied:
                session.run(None, _feeds())  # It has other options, so it must leave no trace.
            if blocking:
                try:
                    session.run(None, feeds, self._options)
                except Exception as error:
                    if "Reshape" not in str(error):
                        raise
            else:
                session.run_async(None, feeds, lambda *_: answers.put(None), None, self._options)
                answers.get(timeout=30)
            del claim
            node_ids, entries, _, failed, _ = buffer.read()
            ends = memoryview(entries).cast("q")[1::3]
            ended = sorted(zip(ends, memoryview(node_ids).cast("I"), strict=True))
            return [hook.node(graphs, node_id) for _, node_id in ended], failed

        then, otherwise = (self._profile(session, _feeds(branch)) for branch in (True, False))
        if not (
            seen(_feeds()) == seen(_feeds(), blocking=False) == (then, bytes(4))
            and seen(_feeds(False), copied=True) == (otherwise, bytes(4))
            and seen(_feeds(size=3)) == (then, b"\0\0\0\1")
        ):
            raise RuntimeError("the hook and its profiler do not see the same nodes")


def main(onnxruntime: Any, private_api: Any, *natives: Any) -> None:
    trial = _Trial(onnxruntime, private_api)
    trial.prove_profiler()
    print("proven profiler", flush=True)
    if natives:
        print("proven hook", trial.prove_hook(*natives), flush=True)
