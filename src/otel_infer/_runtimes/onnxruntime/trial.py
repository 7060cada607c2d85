"""Finds the private layout, and checks the step hook on a model whose nodes are known.

trial_host.py runs this in a process of its own.
"""

import queue
from contextlib import suppress
from typing import Any, Final

# y = Reshape(If(c, Neg, Abs)(Add(x, x)), s). The If has no name; both branches are named "inner".
_MODEL: Final = bytes.fromhex(
    "08083aeb010a150a01780a01781201721a05666972737422034164640a760a0163120169220249662a340a0b656c"
    "73655f6272616e636832220a120a01721201651a05696e6e6572220341627312016562090a016512040a020801a0"
    "01052a340a0b7468656e5f6272616e636832220a120a01721201741a05696e6e657222034e656712017462090a01"
    "7412040a020801a001050a180a01690a01731201791a046c6173742207526573686170651201675a140a0178120f"
    "0a0d080112090a0312016e0a0208035a0b0a016312060a04080912005a0f0a0173120a0a08080712040a02080162"
    "090a017912040a02080142040a001011"
)
_CPU: Final = "CPUExecutionProvider"
_X: Final = "float[2,3]"


def _expected_nodes(branch: str, size: int) -> list[tuple[object, ...]]:
    """Return each node's name, type, provider, bytes, inputs, outputs, parent and failure."""
    fails = size != 6
    last_bytes, last_output = (32, "") if fails else (56, "float[6]")
    return [
        ("first", "Add", _CPU, 72, f"{_X}, {_X}", _X, -1, False),
        ("", "If", _CPU, 25, "bool[]", _X, -1, False),
        ("inner", branch, _CPU, 48, _X, _X, 1, False),
        ("last", "Reshape", _CPU, last_bytes, f"{_X}, int64[1]", last_output, -1, fails),
    ]


def _feeds(branch: str, size: int) -> dict[str, Any]:
    import numpy as np

    shape = np.array([size], np.int64)
    return {"x": np.ones((2, 3), np.float32), "c": np.array(branch == "Neg"), "s": shape}


def _open_session(onnxruntime: Any, mode: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 2
    options.execution_mode = getattr(onnxruntime.ExecutionMode, mode)
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(_MODEL, options, [_CPU])


def _recorded_nodes(hook: Any, nodes: object, buffer: Any) -> list[tuple[object, ...]]:
    _, notes, entries, _, outcomes, _ = buffer.read(0, 0)
    recorded = []
    parents = memoryview(entries).cast("i")[4::6]  # the fifth of each entry's six numbers
    for note, parent, failed in zip(notes, parents, outcomes, strict=True):
        id, *shapes = hook.read_note(note or b"")
        texts = map(bytes.decode, hook.node(nodes, id)[:3])
        recorded.append((*texts, *shapes, parent, bool(failed)))
    return recorded


def main(onnxruntime: Any, layout: Any, core: Any, hook: Any) -> list[int]:
    untraced, options = _open_session(onnxruntime, "ORT_SEQUENTIAL"), onnxruntime.RunOptions()
    offsets = layout.find_offsets(untraced, onnxruntime.RunOptions(), b"first")
    layout.install(hook, core.API, onnxruntime, offsets)
    callbacks = queue.SimpleQueue[object]()

    def run(session: Any, feeds: dict[str, Any]) -> None:
        untraced.run(None, _feeds("Neg", 6), options)  # It must leave no trace.
        with suppress(Exception):
            session.run(None, feeds)

    for mode in ("ORT_SEQUENTIAL", "ORT_PARALLEL"):
        session, nodes = _open_session(onnxruntime, mode), hook.new_session(print)
        for case, blocks in ((("Neg", 6), True), (("Abs", 5), True), (("Abs", 6), False)):
            buffer, feeds = core.Buffer(), _feeds(*case)
            if blocks:
                hook.record(nodes, run, buffer.handle(), session, feeds)
            else:
                terminate = layout.address_of(options) + offsets.terminate
                claim = hook.claim(nodes, session, buffer.handle(), terminate)
                # Python code could lose the GIL half way, and abort us if it woke during our exit.
                session.run_async(None, feeds, callbacks.put, None, options)
                callbacks.get(timeout=30)
                del claim
            if _recorded_nodes(hook, nodes, buffer) != _expected_nodes(*case):
                raise RuntimeError("the hook does not see the nodes that a known model has")
    return list(offsets)
