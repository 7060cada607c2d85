"""Formats that are recognised only to be refused."""

import gzip
import io
import os
import zipfile

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from support.processes import DATA
from support.profiles import XPLANE, gzipped_trace, read_with_warnings, refusal


def otlp_protobuf():
    provider, kept = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(kept))
    provider.get_tracer("t").start_span("s").end()
    return encode_spans(kept.get_finished_spans()).SerializeToString()


def archive():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as packed:
        packed.writestr("a", "b")
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("file", XPLANE, "an XProf profile"),
        ("file", otlp_protobuf(), "OTLP in protobuf"),
        ("file", b"\0\0\1\0" + otlp_protobuf(), "OTLP in protobuf"),
        ("file", b"\n\x02\x50\x01", "traceconv json"),
        ("a.pftrace.gz", gzip.compress(b"\n\x7b\x50\x01"), "traceconv json"),
        ("a.nsys-rep", b"\x01\x02\x03\x04", "nsys export"),
        ("file", b"SQLite format 3\0", "an SQLite database"),
        ("m.onnx", DATA / "onnxruntime" / "loop_if.onnx", "otel-infer profile"),
        ("file", b"\x1c\0\0\0TFL3\x14\0\x20\0", "a LiteRT model"),
        ("m.xml", b'<?xml version="1.0"?>\n<net name="m">', "an OpenVINO model"),
        ("m.pt2", archive(), "an exported PyTorch model"),
        ("file", archive(), "a zip archive"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.json", b"<!DOCTYPE html><title>Sign in", "a web page"),
        ("a.json", [{"traceId": "a", "id": "b", "localEndpoint": {}}], "Zipkin's JSON"),
        ("a.json", {"traces": [{"traceID": "a", "rootServiceName": "s"}]}, "a search in Tempo"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_is_not_read_is_named(name, content, message, save):
    content = content.read_bytes() if isinstance(content, os.PathLike) else content
    assert message in refusal(save(content, name))


def test_a_readable_file_is_read_whatever_its_name(save):
    assert len(read_with_warnings(save(gzipped_trace(7), "a.pftrace"))[0]) == 1
