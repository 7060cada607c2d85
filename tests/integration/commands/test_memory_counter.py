"""The resident memory of a load, as Perfetto shows it."""

import json

import otel_infer as oi
from support.perfetto import query

BEFORE, AFTER = "infer.memory.resident.before", "infer.memory.resident.after"


def test_the_chrome_trace_shows_memory_as_a_counter_whatever_detail_says(configure, tmp_path):
    telemetry = configure(chrome_trace=tmp_path / "t.json", detail=oi.Detail(ratio=0))
    with telemetry.load("m"):
        pass
    assert telemetry.flush()
    (attributes,) = [
        e["args"] for e in json.loads((tmp_path / "t.json").read_text()) if e["ph"] == "X"
    ]
    sql = "select name, value from counter join counter_track t on track_id = t.id order by ts"
    assert query(tmp_path / "t.json", [sql]) == [
        [{"name": "resident memory bytes", "value": attributes[key]} for key in (BEFORE, AFTER)]
    ]
