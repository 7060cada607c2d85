"""Makes the files that other programs write, and outlines what is imported from them."""

import gzip
import json
import random

import pytest

import otel_infer as oi
from otel_infer import analysis
from otel_infer._tools.importers.files import ProfileFile
from support.processes import DATA
from support.slices import event
from support.traces import write_runs

ORT_SESSION = DATA / "onnxruntime" / "ort_mlp_session.json"
ONERT_WHILE = DATA / "onert" / "while.chrome.json"
SAMPLES = [
    ORT_SESSION,
    DATA / "onnxruntime" / "ort_loop_if_run.json",
    ONERT_WHILE,
    DATA / "torch" / "mlp.json",
]
TORCH_STEP = [event("ProfilerStep#1", 0, 100, "user_annotation"), event("mm", 5, 30, "cpu_op")]
JAEGER = DATA / "spans" / "jaeger_download.json"
NOW = 1_790_000_000 * 10**9 + 123_000
XPLANE = b"\n\x0d\x12\x09/host:CPU\x1a\x00"
# The Python benchmark_app of OpenVINO 2026 wrote these.
OPENVINO = DATA / "openvino"
OPENVINO_AVERAGE = OPENVINO / "benchmark_average_counters_report.csv"


def read_records(path):
    return list(ProfileFile(path, "m").records())


def outline(records, times=False):
    """List the runs with their jobs indented beneath them. A failure is marked with `!`."""
    lines = []
    for record in records:
        lines.append(record.name + " !" * record.run.failed)
        depths = {-1: 0}
        for index, (start, end, parent, _) in enumerate(record.unpacked()):
            job, depths[index] = record.jobs[index], depths[parent] + 1
            failed = index in record.annotations and record.annotations[index].failed
            line = "  " * depths[index] + job.name + " !" * failed
            lines.append(
                (line, start - record.start_ns, end - start, job.backend, job.size)
                if times
                else line
            )
    return lines


def saved(folder, content, name="file"):
    """Write bytes or text as they are, and anything else as JSON."""
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def events_of(path):
    document = json.loads(path.read_bytes())
    return document, document["traceEvents"] if isinstance(document, dict) else document


def otlp(*spans, service="s"):
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": service}}]}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": list(spans)}]}]}


def otlp_span(name, number, parent, start, end, now=0, **attributes):
    return {
        "traceId": "AB" * 16,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "kind": "SPAN_KIND_SERVER",
        "startTimeUnixNano": str(now + start),
        "endTimeUnixNano": now + end,
        "attributes": [
            {"key": k.replace("_", "."), "value": {"stringValue": v}} for k, v in attributes.items()
        ],
    }


DEEP_PLACES = {
    "arguments": b'[{"ph": "X", "ts": 1, "args": {"a": "]\\\\", "b": "\\"]", "c": %b}}]',
    "an unknown field": b'[{"ph": "X", "ts": 1, "other": %b}, {"ph": "X", "ts": 2}]',
    "a header": b'{"other": %b, "traceEvents": [{"ph": "X", "ts": 1}]}',
    "ONNX Runtime": b'[{"cat": "Session", "name": "model_run", "args": {"other": %b}}]',
    "OTLP": json.dumps(otlp(otlp_span("a", 1, 0, 0, 1) | {"other": "@"}))
    .encode()
    .replace(b'"@"', b"%b"),
}


def own_events(**changes):
    """Return format 1's sample, with the last job's arguments changed."""
    events = json.loads((DATA / "formats" / "trace-1.json").read_text())
    [event for event in events if event.get("cat") == "job"][-1]["args"].update(changes)
    return events


def ort_runs(*times):
    return [{"cat": "Session", "name": "model_run", "ts": ts, "dur": dur} for ts, dur in times]


def read_with_warnings(path, **options):
    file = ProfileFile(path, **options)
    records = list(file.records())
    return records, [warning.removeprefix(f"{path}: ") for warning in file.warnings]


def job_times(record):
    """Map each job's path to its start and end, from the run's start."""
    paths, found = {-1: ()}, {}
    for index, (start, end, parent, _) in enumerate(record.unpacked()):
        paths[index] = (*paths[parent], record.jobs[index].name)
        found[" > ".join(paths[index])] = (start - record.start_ns, end - record.start_ns)
    return found


def refusal(path, **options):
    """Return the one line with which a file is refused."""
    with pytest.raises(oi.ProfileError) as caught:
        read_with_warnings(path, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def gzipped_trace(microseconds):
    event = {"ph": "X", "name": "a", "ts": 1, "dur": microseconds}
    return gzip.compress(json.dumps({"traceEvents": [event]}).encode())


def analysis_error(path):
    """Return the message with which a report refuses a file."""
    with pytest.raises(oi.ProfileError) as caught:
        analysis.analyze(path)
    return str(caught.value)


def write_noisy(path, seed, runs=30, **scales):
    """Write runs in which `big` and `half` are 30% each, `tiny` 0.3%, and 100 jobs the rest."""
    generator = random.Random(seed)
    usual = {"big": 10_000, "half": 10_000, "tiny": 100} | {f"job{n}": 130 for n in range(100)}
    times = {name: time * scales.get(name, scales.get("every", 1)) for name, time in usual.items()}
    times |= {"added": 500 * scales.get("added", 0)}
    draws = [
        {n: round(t * generator.lognormvariate(0, 0.08)) for n, t in times.items() if t}
        for _ in range(runs)
    ]
    return write_runs(path / f"{seed}.json", draws)


def write_trtexec(path, layers, count=200):
    """Write each layer's name, total and average, escaping nothing, as trtexec does."""
    lines = [
        f', {{ "name" : "{name}", "timeMs" : {total}, "averageMs" : {mean}, '
        f'"medianMs" : {mean}, "percentage" : 50 }}'
        for name, total, mean in layers
    ]
    path.write_text("\n".join(["[", f'  {{ "count" : {count} }}', *lines, "]", ""]))
    return path


def write_cut_off(path, runs):
    text = write_runs(path, [{"a": 100, "b": 50}] * runs).read_text()
    path.write_text(text[:-30])
    return path
