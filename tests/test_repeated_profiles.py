"""A profile that repeats another is only skimmed, and gives what decoding it would."""

import json
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_infer._jobs import span_attributes
from otel_infer._runtimes.onnxruntime import profile, repeats
from otel_infer._runtimes.onnxruntime.placing import complete_run
from support.processes import DATA

REAL = {path.name: path.read_bytes() for path in sorted((DATA / "onnxruntime").glob("*.json"))}
SMALL = REAL["ort_failed_run.json"]


@pytest.fixture
def reader(c_core, monkeypatch):
    monkeypatch.setattr(repeats, "core", c_core)
    return repeats.RepeatReader()


def described(runs):
    return [
        (run.start, run.end, run.thread_id, [node_described(*node) for node in run.nodes])
        for run in runs
    ]


def node_described(start, end, thread_id, job, parent):
    return start, end, thread_id, parent, job.name, span_attributes(job)


def decoded(content):
    return described(profile.ProfileReader().runs(profile.decode(content)))


def later(content):
    return re.sub(rb'("(?:ts|dur|tid)" :[1-9]\d*)', rb"\g<1>0", content)


@pytest.mark.parametrize("name", REAL)
def test_a_repeat_with_other_times_is_not_decoded(reader, monkeypatch, name):
    expected = decoded(later(REAL[name]))
    assert expected != described(reader.runs(REAL[name]))
    monkeypatch.delattr(profile, "decode")
    assert described(reader.runs(later(REAL[name]))) == expected


@pytest.mark.parametrize("field", profile._Args.__struct_fields__)
def test_a_change_to_any_field_that_is_read_is_noticed(reader, field):
    events = json.loads(SMALL)
    first = described(reader.runs(json.dumps(events).encode()))
    args = next(event["args"] for event in events if field in event["args"])
    args[field] = "7" if isinstance(args[field], str) else [{"float": [7]}]
    changed = json.dumps(events).encode()
    assert described(reader.runs(changed)) == decoded(changed) != first


@pytest.mark.parametrize(
    ("name", "change", "stays"),
    [
        ("ort_mlp_run.json", b"", True),
        ("ort_mlp_run.json", b"1", False),  # One node is on another thread.
        ("ort_loop_if_run.json", b"", False),
        ("ort_mlp_session.json", b"", False),
    ],
)
def test_a_run_that_stays_skimmed_gives_the_same_spans(captured, core, reader, name, change, stays):
    content, shown = REAL[name].replace(b'"tid" :', b'"tid" :' + change, 1), []
    for may in (False, True):
        profiled = reader.runs(content, may_stay_skimmed=may)[-1]
        assert (profiled.skimmed is not None) == (may and stays)
        with captured.telemetry.run("m") as run:
            run._defer()
            time.sleep((profiled.end - profiled.start) / 1e9 + 0.001)
        complete_run(run, profiled, None, None)
        whole, *jobs = captured.spans
        origin = whole.start_time
        shown.append(
            [(s.name, s.attributes, s.start_time - origin, s.end_time - origin) for s in jobs]
        )
        captured.clear()
    assert shown[0] == shown[1] != []


def test_no_unfinished_file_passes_for_a_repeat(c_core):
    whole = SMALL.rstrip()
    assert c_core.skim_profile(whole) is not None
    assert not any(c_core.skim_profile(whole[:size]) for size in range(len(whole)))


PIECES = [*(bytes([byte]) for byte in b'"\\{}[],: \x00\xff-.07e'), b"", b'"ts":5,', b'"args":{},']


@settings(max_examples=1000)
@given(
    st.lists(
        st.tuples(st.integers(0, len(SMALL)), st.integers(0, 3), st.sampled_from(PIECES)),
        max_size=3,
    )
)
def test_whatever_decodes_is_read_the_same(reader, edits):
    reader.runs(SMALL)
    content = SMALL
    for at, cut, piece in edits:
        content = content[:at] + piece + content[at + cut :]
    try:
        ours = described(reader.runs(content))
    except ValueError:
        ours = None
    try:
        expected = decoded(content)
    except ValueError:
        return  # Skimming may overlook damage to a field that nobody reads.
    assert ours == expected


def test_the_smallest_events_fit(c_core):
    content = b"[%b]" % b",".join([b'{"ts":1,"dur":2,"tid":3}'] * 500)
    _, times = c_core.skim_profile(content)
    assert set(repeats.SKIMMED_TIMES.iter_unpack(times)) == {(1, 2, 3)}


def test_what_is_remembered_is_bounded(reader, monkeypatch):
    monkeypatch.setattr(repeats, "_OUTLINE_BYTES_KEPT", 2000)
    for number in range(100):
        reader.runs(SMALL.replace(b"_kernel_time", b"%d_kernel_time" % number))
    assert 0 < sum(map(len, reader._known)) <= 2000
