"""Triton's trace file."""

import json

import pytest

from otel_infer import analysis
from otel_infer._tools.importers import source
from support.profiles import job_times, read_with_warnings, refusal


def triton_request(number, model, parent=0, **moments):
    about = {"id": number, "model_name": model, "model_version": 1}
    stamps = [
        {"id": number, "timestamps": [{"name": name, "ns": 10**12 + ns}]}
        for name, ns in moments.items()
    ]
    return [*stamps[:1], about | ({"parent_id": parent} if parent else {}), *stamps[1:]]


def computing(start):
    steps = ("REQUEST_START", "QUEUE_START", "COMPUTE_START", "COMPUTE_INPUT_END")
    steps += ("COMPUTE_OUTPUT_START", "COMPUTE_END", "REQUEST_END")
    return {name: start + ns for name, ns in zip(steps, (0, 1, 11, 13, 43, 47, 48), strict=True)}


def test_a_request_is_a_run_of_its_phases(save):
    http = {"HTTP_RECV_START": 0, "HTTP_RECV_END": 8, "HTTP_SEND_START": 55}
    http |= {"INFER_RESPONSE_COMPLETE": 54, "HTTP_SEND_END": 70}
    entries = triton_request(1, "m", **http, **computing(10))
    tensor = {"name": "ids", "data": "1,2", "shape": "1,2", "dtype": "INT32"}
    entries.append({"id": 1, "activity": "TENSOR_QUEUE_INPUT", "tensor": tensor})
    (record,), warnings = read_with_warnings(save(entries))
    assert record.model == "m"
    assert record.end_ns - record.start_ns == 70
    assert warnings == []
    assert record.run.attributes["infer.input.shapes"] == "ids[1,2]"
    assert job_times(record) == {
        "receive": (0, 8),
        "queue": (11, 21),
        "compute": (21, 57),
        "compute > compute input": (21, 23),
        "compute > compute infer": (23, 53),
        "compute > compute output": (53, 57),
        "send": (57, 70),
    }


def test_waiting_for_a_request_is_no_part_of_it(save):
    grpc = {"GRPC_WAITREAD_START": -(10**10), "GRPC_WAITREAD_END": 0}
    entries = triton_request(1, "m", **grpc, **computing(2), GRPC_SEND_START=51, GRPC_SEND_END=60)
    assert analysis.analyze(save(entries)).models[0].run_durations_ns == [60]


def test_the_first_releases_words(save):
    stamps = [
        {"name": name.lower().replace("request", "request handler").replace("_", " "), "ns": ns}
        for name, ns in computing(0).items()
    ]
    entry = {"model_name": "m", "model_version": -1, "id": 1, "timestamps": stamps}
    assert job_times(read_with_warnings(save([entry]))[0][0])["queue"] == (1, 11)


def test_an_ensembles_steps_are_its_jobs(save):
    entries = triton_request(3, "b", 1, **computing(6)) + triton_request(2, "a", 1, **computing(5))
    entries += triton_request(1, "pipeline", REQUEST_START=0, QUEUE_START=1, REQUEST_END=60)
    (record,), warnings = read_with_warnings(save(entries))
    found = job_times(record)
    assert record.model == "pipeline"
    assert warnings == []
    assert found["a"] == (5, 53)
    assert found["b"] == (6, 54)
    assert found["b > b/queue"] == (7, 17)


def test_a_scripts_call_is_within_its_compute(save):
    entries = triton_request(1, "script", **computing(0), FETCH_START=14, FETCH_END=16)
    entries += triton_request(2, "inner", 1, REQUEST_START=20, REQUEST_END=30)
    found = job_times(read_with_warnings(save(entries))[0][0])
    assert found["compute > compute infer > fetch"] == (14, 16)
    assert found["compute > compute infer > inner"] == (20, 30)


def test_what_is_not_used_is_counted(save):
    entries = triton_request(1, "m", **computing(0), MARK=5) + triton_request(
        2, "m", REQUEST_START=0
    )
    entries.append({"id": 3, "timestamps": [{"name": "HTTP_RECV_START", "ns": 1}]})
    assert read_with_warnings(save(entries), run="queue")[1] == [
        "--run is ignored: in Triton's trace, each request is a run",
        "left out MARK timestamps that bound no phase: 1",
        "left out requests that reached no model: 1",
        "left out requests without REQUEST_START and REQUEST_END: 1",
    ]


def test_if_no_request_can_be_used_the_error_says_why(save):
    assert "no runs; left out requests without" in refusal(save(triton_request(1, "m", MARK=0)))


def test_the_file_of_a_server_that_still_runs_has_no_end(save):
    entries = [item for n in range(3) for item in triton_request(n + 1, "m", **computing(100 * n))]
    report = analysis.analyze(save(json.dumps(entries)[:-1]))
    assert report.models[0].runs.count == 2
    assert "cut off" in report.warnings[0]


def test_ids_that_cannot_be_right_are_refused(save):
    assert "a second request has the id 1" in refusal(
        save(triton_request(1, "m", **computing(0)) * 2)
    )
    circle = triton_request(1, "m", 2, **computing(0)) + triton_request(2, "m", 1, **computing(0))
    assert "their own ancestors" in refusal(save(circle))


def as_triton_writes(*texts):
    """Write a request for each text, which is its id and its input, and is not escaped."""
    entries = []
    for number, text in enumerate(texts, 1):
        stamps = triton_request(number, "m", **computing(100 * number))
        entries += [
            b'{"id":%d,"model_name":"m","model_version":1,"request_id":"%b"}' % (number, text),
            *(json.dumps(s, separators=",:").encode() for s in stamps if "timestamps" in s),
            b'{"id":%d,"activity":"TENSOR_QUEUE_INPUT","tensor":{"name":"TEXT",' % number
            + b'"data":"\\"%b\\"","shape":"1,1","dtype":"BYTES"}}' % text,
        ]
    return b"[%b]" % b",".join(entries)


TEXTS = [
    'say "hi"',
    "C:\\Users\\",
    "two\nlines\0",
    '{"id":7,"a":[{"b":"}]"}]}',
    '","shape":"9","dtype":"X"}}',
    '{"kind": "SpanKind.X", "context": {"trace_id": "0x1"}}',
    "[" * 300,
    "plain 🙂",
]


@pytest.mark.parametrize("chunk", [7, 2**20])
def test_ids_and_tensors_are_read_unescaped(save, monkeypatch, chunk):
    path = save(as_triton_writes(*map(str.encode, TEXTS), b'\xff\xd8"\\'))
    with monkeypatch.context() as patch:
        chunks = source.Source.chunks

        def in_pieces(self):
            text = b"".join(chunks(self))
            return (text[n : n + chunk] for n in range(0, len(text), chunk))

        patch.setattr(source.Source, "chunks", in_pieces)
        records, warnings = read_with_warnings(path)
    assert warnings == []
    assert [r.run.attributes["triton.request_id"] for r in records] == [*TEXTS, '\ufffd\ufffd"\\']
    assert {r.run.attributes["infer.input.shapes"] for r in records} == {"TEXT[1,1]"}


def test_text_that_a_json_tool_has_escaped_is_not_escaped_again(save):
    entries = triton_request(1, "m", **computing(0))
    entries[1]["request_id"] = 'say "hi"\n'
    (record,), _ = read_with_warnings(save(json.dumps(entries, separators=",:")))
    assert record.run.attributes["triton.request_id"] == 'say "hi"\n'


def test_a_cut_within_unescaped_text_is_only_a_cut(save):
    content = as_triton_writes(b"a", b'say "hi" and then a great deal more')
    records, warnings = read_with_warnings(save(content[: content.index(b"deal")]))
    assert len(records) == 1
    assert warnings == ["cut off; read the 9 events that are whole"]
