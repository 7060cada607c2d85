"""A file that cannot be used is refused with the place and the cause."""

import pytest

import otel_infer as oi
from otel_infer import analysis
from otel_infer._model import attributes as names
from support.profiles import ort_runs, otlp, otlp_span, own_events, read_records

LATE_LAUNCH = [
    {"ph": "X", "cat": "cuda_runtime", "ts": 17 * 10**14, "dur": 1, "args": {"correlation": 1}},
    {"ph": "X", "cat": "cpu_op", "ts": 17 * 10**14, "dur": 2},
    {"ph": "X", "cat": "kernel", "name": "gemm", "ts": -5, "dur": 1, "args": {"correlation": 1}},
]
BEFORE_1970 = {"otel.events": [{"name": "e", "time_unix_ns": "-1", "attributes": {}}]}


def chrome_with_base(base):
    return {"baseTimeNanoseconds": base, "traceEvents": [{"ph": "X", "ts": -3 * 10**15}]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "byte 0: the file is empty"),
        (b"\x08\x08:3", "byte 0: not a Chrome trace, an ONNX Runtime profile or OTLP JSON"),
        (b"// saved on Monday\n[]", "it begins with '// saved on Monday\\n[]'"),
        (b'{"cpu": {}}', "the top level: not a Chrome trace"),
        (b"[]", "no runs"),
        (b"[1, 2]", "byte 1: element 1 is not an object"),
        (b'[{"ph": "X", "ts": "soon"}]', "event 1: its ts is 'soon', not a number"),
        (b'[{}, {"ph": "X", "ts": []}]', "element 2.ts: Expected"),
        (b'[{}, {"ph": X}, {}]', "byte 12: JSON is malformed"),
        (b'[{}, {"name": "a, "ph": "X"}, {"name": "b", "ph": "X"}]', "byte 19: JSON is malformed"),
        (b'[{"ph": "X", "ts"', "cut off before its first whole event"),
        (b"\x1f\x8b" + b"x" * 20, "broken gzip data"),
        (b'[{"args": ' + b"[" * 100_000, "nested deeper than the limit of 200"),
        (otlp(otlp_span("a", 1, 0, 4, 5) | {"status": 2}), "span 1: a field has the wrong type"),
        (
            otlp(otlp_span("a", 2, 1, 4, 5, infer_operation_type="A", infer_operation_types="AB")),
            "differ in length",
        ),
        (otlp(otlp_span("a", 1, 0, 5, 4)), "span 1: it ends before it starts"),
        (
            otlp(otlp_span("a", 1, 2, 4, 4), otlp_span("b", 2, 1, 4, 4)),
            "some spans are their own ancestors",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_gets_the_file_the_place_and_the_cause(save, tmp_path, content, message):
    with pytest.raises(oi.ProfileError) as caught:
        analysis.analyze(save(content))
    assert str(caught.value).startswith(f"{tmp_path / 'file'}: ")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ort_runs((0, 2**64)), "ts or dur is out of range"),
        (ort_runs((-(2**63), 1)), "ts or dur is out of range"),
        (ort_runs((0, 1), (3 * 10**15, 1)), "a time of 'infer m' is out of range"),
        (LATE_LAUNCH, "a time of 'gemm' is out of range"),
        (chrome_with_base(10**19), "a time of 'infer m' is out of range"),
        (chrome_with_base("n/a"), "baseTimeNanoseconds is 'n/a', not a whole number"),
        ([{"ph": "X", "ts": 2**64}], "event 1: its ts is out of range"),
        ([{"ph": "X", "ts": None}], "event 1: it has no ts"),
        (own_events(**BEFORE_1970), "time_unix_ns is out of range"),
        (own_events(**{"infer.operation.size": "big"}), "size is 'big', not a whole number"),
        (own_events(**{names.DEVICE_NS: -1}), f"{names.DEVICE_NS} is out of range"),
        (own_events(span_id="xyz"), "'xyz' is not an id"),
        (otlp(otlp_span("a", 1, 0, -1, 4)), "span 1: startTimeUnixNano is out of range"),
        (otlp(otlp_span("a", 1, 0, 1, 2**64)), "span 1: endTimeUnixNano is out of range"),
        (
            otlp(otlp_span("a", 1, 0, 0, 4) | {"startTimeUnixNano": "n/a"}),
            "startTimeUnixNano is 'n/a', not a whole number",
        ),
        (otlp(otlp_span("a", 1, 0, 0, 17 * 10**17)), "span 1: it has no startTimeUnixNano"),
        (otlp(otlp_span("a", 1, 0, 1, 2) | {"kind": "odd"}), "'odd' is none of UNSPECIFIED"),
        (otlp(otlp_span("a", 1, 0, 1, 2) | {"status": {"code": 2.5}}), "2.5 is none of UNSET"),
        (otlp(otlp_span("a", 1, 0, 1, 2) | {"flags": 1.5}), "flags is '1.5', not a whole number"),
        (otlp(otlp_span("a", 1, 0, 1, 2) | {"flags": "1e999999"}), "not a whole number"),
        (otlp(otlp_span("a", 1, 0, 1, 2) | {"spanId": 7}), "'7' is not an id of 8 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_number_that_cannot_be_exported_is_refused_by_name(save, content, message):
    with pytest.raises(oi.ProfileError) as caught:
        read_records(save(content))
    assert message in str(caught.value)
