"""TensorFlow's timeline."""

import json

from support.slices import TRACES, Read, event, label, write_trace


def test_tensorflows_summaries_count_only_where_no_stream_has_the_work(tmp_path):
    events = json.loads((TRACES / "tensorflow_timeline.json").read_text())["traceEvents"]
    events += [label("process", "/device:GPU:0/memcpy Compute", 3)]
    events += [label("process", "/host:CPU Compute", 4), event("MatMul", 1000, 30, "Op", 0, 4)]
    events += [event("MEMCPYHtoD", 1001, 9, "Op", 0, pid) for pid in (1, 2, 3)]
    events += [event("Relu", 1980, 5, "Op", 0, 1)]
    read = Read(write_trace(tmp_path, events))
    assert sorted(work[3] for work in read.device[0]) == [5, 9, 950]
    assert read.warnings == [
        "left out events with a duration: stream:all (2), /host:CPU (1), memcpy (1)"
    ]
