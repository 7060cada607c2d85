"""A whole number means the same when it is written as 2.0."""

import gzip
import json
import re

import pytest

from otel_infer._tools.importers.files import ProfileFile
from support.processes import DATA
from support.profiles import JAEGER, NOW, ORT_SESSION, SAMPLES, otlp, otlp_span, read_records

STRING_OR_INTEGER = re.compile(rb'"(?:[^"\\]|\\.)*"|(?<![\d.eE+-])(-?\d+)(?![\d.eE])')


def contents(path):
    """Return what is imported, as text, in which 2 and 2.0 differ."""
    file, found = ProfileFile(path, "m"), []
    for record in file.records():
        run = record.run
        # Only a user's own attributes and values may truly be floats.
        ours = {k: v for k, v in run.attributes.items() if not k.endswith(".value")}
        found += [record.end_ns - record.start_ns, record.threads, run.failed, run.kind, ours]
        found += [(job.name, job.backend, job.operations, job.attributes) for job in record.jobs]
        found += [entry[1] - entry[0] for entry in record.unpacked()]
    return repr(found), file.warnings


@pytest.mark.parametrize(
    "sample",
    [
        *SAMPLES,
        JAEGER,
        DATA / "traces" / "jax_steps.json.gz",
        *(DATA / "formats" / name for name in ("trace-1.json", "trace-1-verdicts.json")),
        DATA / "formats" / "otlp-1-toy.jsonl",
    ],
    ids=lambda path: path.name,
)
def test_a_point_after_every_integer_changes_nothing(save, sample):
    content = sample.read_bytes()
    content = gzip.decompress(content) if sample.suffix == ".gz" else content
    expected = contents(save(content))
    pointed = STRING_OR_INTEGER.sub(lambda m: m[0] + b".0" if m[1] else m[0], content)
    assert contents(save(pointed)) == expected


@pytest.mark.parametrize("spelling", ["%d.0", '"%d.0"', "%d.00", "%de0", '"%d"'])
def test_a_span_keeps_its_failure_its_kind_and_every_digit(save, spelling):
    span = otlp_span("a", 1, 0, 0, 0) | {"kind": "@3", "status": {"code": "@2"}}
    span |= {"startTimeUnixNano": f"@{NOW + 1}", "endTimeUnixNano": f"@{NOW + 8}"}
    span["attributes"] = [
        {"key": "int", "value": {"intValue": "@2"}},
        {"key": "double", "value": {"doubleValue": "@2"}},
        {"key": "infer.slow.own_work", "value": {"doubleValue": "@1"}},
    ]
    text = re.sub(r'"@(\d+)"', lambda m: spelling % int(m[1]), json.dumps(otlp(span)))
    (record,) = read_records(save(text))
    assert (record.run.failed, record.run.kind) == (True, 3)
    assert (record.start_ns, record.end_ns) == (NOW + 1, NOW + 8)
    values = [record.run.attributes[pair["key"]] for pair in span["attributes"]]
    assert repr(values) == "[2, 2.0, True]"


def test_our_own_trace_keeps_a_users_float(save):
    events = json.loads((DATA / "formats" / "trace-1.json").read_text())
    next(event for event in events if event.get("cat") == "run")["args"]["temperature"] = 1.0
    runs = [record.run.attributes for record in read_records(save(events))]
    assert [repr(run["temperature"]) for run in runs if "temperature" in run] == ["1.0"]


def test_a_point_in_a_size_that_is_text_changes_nothing(save):
    content = ORT_SESSION.read_bytes()
    pointed, count = re.subn(rb'(_size" ?: ?"\d+)"', rb'\1.0"', content)
    assert count
    assert contents(save(pointed)) == contents(save(content))
