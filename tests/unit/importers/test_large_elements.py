"""An element past the limit is refused without being parsed, and one within it is read."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_infer._tools.importers import json_stream, source
from support.profiles import read_records, refusal

LIMIT = 2**21
CONSOLE = b'{"name": "a", "context": {"trace_id": "0x1"}, "kind": "SpanKind.SERVER", "events": ['
texts = st.text('"\\[]{}a', max_size=4)
values = st.recursive(texts, lambda v: st.lists(v) | st.dictionaries(texts, v), max_leaves=8)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_ELEMENT_BYTES", LIMIT)
    monkeypatch.setattr(json_stream, "_LARGE_ELEMENT_BYTES", 0)
    monkeypatch.setattr(source, "_CHUNK_BYTES", 2**16)


@pytest.mark.once
@given(value=values, data=st.data())
def test_more_is_read_up_to_the_elements_end_and_no_further(value, data):
    text = json.dumps(value).encode()
    buffer = bytearray(text[: (cut := data.draw(st.integers(1, len(text) - 1)))])
    rest = text[cut:] + b', {"next": [' + b" " * len(text)
    assert json_stream.read_more(buffer, (bytes([byte]) for byte in rest))
    assert len(buffer) == max(len(text), 2 * cut)


@pytest.mark.parametrize(
    ("start", "filling"),
    [
        (b'[{"ph": "X", "name": "', b'a\\"'),
        (b'[{"ph": "X", "args": [', b"[], "),
        (b'{"resourceSpans": [{"scopeSpans": [{"spans": [', b'{"name": "}]"}, '),
        (b'{"systemTraceEvents": "', b"a\\n"),
        (b'[{"id":1,"model_name":"m","model_version":1,"request_id":"', b'"}'),
        (CONSOLE, b'{"a": 1}, '),
    ],
)
def test_an_element_past_the_limit_is_refused_wherever_it_is(save, start, filling):
    content = start + filling * ((LIMIT + 2**18) // len(filling))
    assert refusal(save(content)).endswith("one element is over the limit of 2 MiB")


def test_elements_just_within_the_limit_are_read(save):
    event = {"ph": "X", "ts": 1, "args": {"text": "]" * (LIMIT - 100)}}
    (run,) = read_records(save([event | {"name": name} for name in "ab"]))
    assert [job.name for job in run.jobs] == ["a", "b"]
