"""Recognises formats that cannot be read, so that the error can say how to get one that can."""

import re
from typing import Final, NamedTuple

from otel_infer._tools.importers.source import Source

_VARINT: Final = rb"[\x80-\xff]{0,5}[\x00-\x7f]"
_HEAD_BYTES: Final = 2**12
_PROFILE_IT: Final = "to measure it, use `otel-infer profile`"
_UNPACK_IT: Final = "unpack it first"


class _Format(NamedTuple):
    name: str
    remedy: str
    signature: bytes = b""  # a pattern for the start of the file
    suffixes: tuple[str, ...] = ()

    def matches(self, head: bytes) -> bool:
        return bool(self.signature and re.match(self.signature, head, re.DOTALL))


# Protobuf has no signature, so its formats are told by their first fields, or by the file's name.
_OTHER_FORMATS: Final = (
    _Format(
        "an XProf profile (xplane.pb)",
        "give the .trace.json.gz beside it, or install xprof and save the first result of"
        ' xprof.convert.raw_to_tool_data.xspace_to_tool_data([PATH], "trace_viewer", {})',
        rb"\n%b(\x08%b)?\x12.(/host:|/device:|Task Environment)" % (_VARINT, _VARINT),
        (".xplane.pb",),
    ),
    _Format(
        "OTLP in protobuf",
        "have it written as JSON, as by `format: json` in the Collector's file exporter",
        # That exporter puts each message's length before it.
        rb"(\x00...)?\n%b\n%b\n.*?\n\x0cservice\.name\x12" % (_VARINT, _VARINT),
    ),
    _Format(
        "a Perfetto trace in protobuf",
        "convert it with Perfetto's `traceconv json IN OUT`",
        rb"(?=.{0,64}[\x00-\x08])\n%b[\x18\x32\x40\x50]" % _VARINT,
        (".pftrace", ".perfetto-trace", ".perfetto_trace", ".perfetto"),
    ),
    _Format(
        "an Nsight Compute report",
        "it has no timeline, so record one with torch.profiler or ONNX Runtime's profiler",
        suffixes=(".ncu-rep",),
    ),
    _Format(
        "an Nsight Systems report",
        "run `nsys export --type sqlite`, and convert that to a Chrome trace with a tool such as"
        " nsys2json",
        rb"NVIDIA Tegra Profiler Report",
        (".nsys-rep", ".qdrep", ".qdstrm"),
    ),
    _Format(
        "an SQLite database",
        "if Nsight Systems exported it, convert it to a Chrome trace with a tool such as nsys2json",
        rb"SQLite format 3\x00",
    ),
    _Format(
        "TensorBoard's event log",
        "give the folder that holds it, if that has plugins/profile",
        rb".{8,40}brain\.Event:",
    ),
    _Format(
        "a recording of perf",
        "it holds samples and not runs, so trace the program with `otel-infer run`",
        rb"PERFILE2",
    ),
    _Format("an ONNX model", _PROFILE_IT, suffixes=(".onnx", ".ort")),
    _Format("a LiteRT model", _PROFILE_IT, rb"....TFL3"),
    _Format("a Circle model", _PROFILE_IT, rb"....CIR0"),
    _Format("an OpenVINO model", _PROFILE_IT, rb"(<\?xml[^>]*>)?\s*<net\s"),
    _Format("an exported PyTorch model", _PROFILE_IT, suffixes=(".pt2",)),
    _Format(
        "a model's weights",
        "trace the program that loads them with `otel-infer run`",
        rb"GGUF",
        (".pt", ".pth", ".safetensors", ".ckpt", ".h5", ".keras", ".engine", ".plan"),
    ),
    _Format("a zip archive", _UNPACK_IT, rb"PK\x03\x04"),
    _Format("a tar archive", _UNPACK_IT, rb".{257}ustar[\x00 ]"),
    _Format("compressed with zstd", _UNPACK_IT, rb"\x28\xb5\x2f\xfd"),
    _Format("compressed with xz", _UNPACK_IT, rb"\xfd7zXZ\x00"),
    _Format("compressed with bzip2", _UNPACK_IT, rb"BZh[1-9]1AY"),
    _Format(
        "a Git LFS pointer",
        "fetch the file itself with `git lfs pull`",
        rb"version https://git-lfs",
    ),
    _Format(
        "a web page",
        "download the trace as JSON, and check that no sign-in page came in its place",
        rb"(?i)\s*<(!doctype html|html)",
    ),
    _Format(
        "the text of the Collector's debug exporter",
        "use its file exporter, which writes OTLP JSON",
        rb".{0,4000}ResourceSpans #0",
    ),
)
_JSON_FORMATS: Final = (
    _Format(
        "Zipkin's JSON",
        "post it to a Collector's Zipkin receiver, and read what its file exporter writes",
        rb'[\[\s]+\{(?=[^\[\]]{0,600}"traceId")(?=[^\[\]]{0,600}"localEndpoint")',
    ),
    _Format(
        "the result of a search in Tempo",
        "it lacks most spans, so download each trace by its id",
        rb'\{\s*"traces"\s*:\s*\[\s*\{[^\[\]]{0,600}"rootServiceName"',
    ),
    _Format(
        "Grafana's data frames",
        'use "Download traces" in the inspector, or "Export" above the trace',
        rb'\[\s*\{\s*"schema"\s*:\s*\{',
    ),
    _Format(
        "a speedscope profile",
        "if py-spy made it, record with `--format chrometrace`",
        rb'\{\s*"\$schema"\s*:\s*"https://www\.speedscope\.app',
    ),
)
_IS_JSON: Final = re.compile(rb'\s*(\[\s*)*(\{\s*["}]|\]|\{?\s*$)')


def refusal(source: Source) -> str | None:
    """Return the error's message if the file is of a known format that is not read."""
    head = source.head()[:_HEAD_BYTES]
    formats = _JSON_FORMATS if _IS_JSON.match(head) else _OTHER_FORMATS
    name = source.path.name.lower().removesuffix(".gz")
    by_content = [f for f in formats if f.matches(head) or f.matches(source.undecoded_head)]
    by_name = [f for f in formats if name.endswith(f.suffixes)]
    # A name says more than a container's signature, unless Git LFS never fetched the file.
    matches = by_content if head.startswith(b"version ") else by_name + by_content
    if not matches:
        return None
    return f"this is {matches[0].name}, which is not read; {matches[0].remedy}"
