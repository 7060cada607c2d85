"""Imports the per-layer totals of TensorRT's `trtexec` and of OpenVINO's `benchmark_app`.

They tell of no single run and no start, so they never become records.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final

from otel_infer._tools.importers.source import Source
from otel_infer._tools.importers.values import JSON_DECODER, parse_uint
from otel_infer._util.errors import ProfileError

MAX_BYTES: Final = 64 * 2**20
_MAX_MS: Final = 1e12
_TRTEXEC: Final = re.compile(
    rb'\s*\[\s*(\{\s*"count"\s*:[^{}]*\}\s*(\]|$)|(\{[^{}]*\}\s*,\s*)?'
    rb'\{([^{}"]|"(?!averageMs")[^"]*")*+"averageMs"\s*:)'
)
# The C++ tool sorts its keys, and the Python one does not.
_OPENVINO_JSON: Final = re.compile(
    rb'\s*\{\s*("report_type"\s*:\s*"\w*"\s*,\s*)?"(avg|detailed)_performance"'
)
_HEADER: Final = (
    r"(?im)(?:^|(?<=\r))(?=[^\r\n]{0,300}\blayerName\b)(?=[^\r\n]{0,300}\bexecStatus\b)"
    r"[^\r\n;,\t|]*+([;,\t|])[^\r\n]*+"
)
_STATISTICS: Final = re.compile(rb'\s*("?Command line parameters|\{\s*"cmd_options")')
_TRTEXEC_NAME: Final = re.compile(r'(?m)^(, \{ "name" : ")(.*)(", "timeMs" : )')
_NOT_A_PERCENTAGE: Final = re.compile(r'("percentage" : )-?nan(\(ind\))?(?= \})')
_TRAILING_COMMA: Final = re.compile(r'("(?:[^"\\]++|\\.)*+(?:"|\\?\Z))|,(?=\s*+[\]}])', re.DOTALL)
_TIME_COLUMN: Final = "realtime (ms)"
_ROUNDING_NS: Final = 1000


@dataclass(frozen=True, slots=True)
class Layer:
    """A layer, with its mean time in one inference. What the tool omits is empty or None."""

    name: str
    mean_ns: float
    operation_type: str = ""
    implementation: str = ""
    total_ns: float | None = None
    median_ns: float | None = None


@dataclass(frozen=True, slots=True)
class LayerTotals:
    model: str
    tool: str
    layers: list[Layer]
    iterations: int | None = None
    requests: int = 1  # how many tables of counters were averaged


class OnlyTotalsError(ProfileError):
    """The file has no runs. A caller that can do without them catches this and takes `totals`."""

    def __init__(self, totals: LayerTotals, path: Path) -> None:
        super().__init__(
            f"{path}: it holds {totals.tool}'s totals for each layer, and no runs or timeline; "
            "only report and diff can read it"
        )
        self.totals = totals


def recognises(head: bytes) -> bool:
    if head.lstrip().startswith((b"[", b"{")):
        return any(pattern.match(head) for pattern in (_TRTEXEC, _OPENVINO_JSON, _STATISTICS))
    return bool(_STATISTICS.match(head) or re.search(_HEADER.encode(), head))


def read(source: Source, model: str) -> LayerTotals:
    """Read the whole file's totals. Raises ProfileError."""
    data = bytearray()
    for chunk in source.chunks():
        data += chunk
        if len(data) > MAX_BYTES:
            limit = f"larger than the limit of {MAX_BYTES >> 20} MiB for per-layer totals"
            raise source.error(f"byte {len(data)}", limit)
    if _STATISTICS.match(data):
        raise source.error(
            "the top level",
            "this report of benchmark_app has no layers; "
            "give the one that -report_type detailed_counters writes beside it",
        )
    text, model = data.decode(errors="backslashreplace"), model.removesuffix(".csv") or model
    try:
        if text.lstrip().startswith("["):
            totals = _read_trtexec(text, model)
        else:
            tables = _json_tables(text) if text.lstrip().startswith("{") else _csv_tables(text)
            totals = _average_tables(list(tables), model)
    except json.JSONDecodeError as error:
        raise source.error(f"line {error.lineno}", f"cut off, or not JSON ({error.msg})") from None
    except KeyError as error:
        raise source.error("its layers", f"{error} is missing") from None
    except (TypeError, AttributeError) as error:
        raise source.error("its layers", f"a field has the wrong type ({error})") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise source.error("its layers", str(error)) from None
    if not any(layer.mean_ns for layer in totals.layers):
        raise source.error("its layers", f"{totals.tool} timed no layer")
    return totals


def _nanoseconds(milliseconds: Any, layer: str) -> float:
    try:
        number = float(str(milliseconds))
    except ValueError:
        number = -1
    if not 0 <= number <= _MAX_MS:
        raise ValueError(
            f"{layer[:80]!r} has the time {str(milliseconds)[:40]!r}, not milliseconds"
        )
    return round(number * 1e6, 3)


def _decode(text: str) -> Any:
    """Decode JSON that may have trailing commas, as a trace may."""
    return JSON_DECODER.decode(_TRAILING_COMMA.sub(lambda match: match[1] or "", text))


def _read_trtexec(text: str, model: str) -> LayerTotals:
    try:
        items = JSON_DECODER.decode(text)
    except json.JSONDecodeError:
        # It writes each name as it is, on one line, and 0/0 as C++ does.
        text = _TRTEXEC_NAME.sub(lambda m: m[1] + json.dumps(m[2])[1:-1] + m[3], text)
        items = _decode(_NOT_A_PERCENTAGE.sub(r"\g<1>0", text))
    has_header = "count" in items[0] and "name" not in items[0]
    count = items.pop(0)["count"] if has_header else None
    count = None if count is None else parse_uint(count, "the count")
    layers = []
    for item in items:
        name = str(item["name"])
        total, median = (
            _nanoseconds(item[key], name) if key in item else None for key in ("timeMs", "medianMs")
        )
        mean = _nanoseconds(item["averageMs"], name)
        # averageMs is over the layer's executions, and a layer in a loop has several an inference.
        if total is not None and count and abs(total / count - mean) > mean / 1000:
            mean, median = total / count, None
        layers.append(Layer(name, mean, total_ns=total, median_ns=median))
    return LayerTotals(model, "trtexec", layers, count)


def _json_tables(text: str) -> Iterator[list[Layer]]:
    report = _decode(text)
    tables = report.get("detailed_performance")
    for table in [report["avg_performance"]] if tables is None else tables:
        nodes = table["nodes"]
        # Only the Python tool writes its numbers as text.
        by_python = isinstance(table.get("total_real_time"), str)
        if by_python and len(nodes) == 1 and report.get("report_type") == "average":
            raise ValueError(
                "the Python benchmark_app writes only the first layer into its average report in "
                "JSON; leave out -json_stats, or use -report_type detailed_counters"
            )
        yield [
            Layer(
                name := str(node["name"]),
                _nanoseconds(node["real_time"], name),
                str(node["node_type"]),
                str(node.get("exec_type", "")),
            )
            for node in nodes
        ]


def _csv_rows(text: str) -> Iterator[tuple[str, list[str]]]:
    header = re.search(_HEADER, text)
    if header is None:
        raise ValueError("there is no header with layerName")
    separator = header[1]
    # The tools quote nothing, so a quote is part of a name unless a spreadsheet saved the file.
    quoted = separator != ";" or '"' in header[0]
    # The sorted report has a line break in a quoted heading, which may have been moved first.
    start = header.start() + header[0].startswith(f'"{separator}')
    lines = io.StringIO(text[start:], newline="")
    quote = '"' if quoted else None
    for row in csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True):
        while row and not row[-1].strip():
            row.pop()
        if row:
            yield separator, row


def _csv_tables(text: str) -> Iterator[list[Layer]]:
    """Yield the file's tables. Each has a header of its own, and ends with its total."""
    columns: list[str] = []
    layers: list[Layer] | None = None
    for separator, row in _csv_rows(text):
        if "layername" in (lowered := [cell.strip().lower() for cell in row]):
            if layers:
                break
            columns, layers = lowered, []
            if _TIME_COLUMN not in columns:
                raise ValueError("the header has no column realTime (ms)")
            continue
        # The Python tool's sorted report ends with these.
        if any(cell.startswith(("total time:", "total cpu time:")) for cell in lowered):
            if layers is not None:
                yield layers
            layers = None
            continue
        if layers is None:
            if len(row) >= len(columns):
                raise ValueError(f"the row {separator.join(row)[:80]!r} comes after the Total")
            continue
        if (extra := len(row) - len(columns)) > 0 and (separator, columns[0]) == (";", "layername"):
            row[: extra + 1] = [separator.join(row[: extra + 1])]  # It was in the name.
        cells = dict(zip(columns, (cell.strip() for cell in row), strict=False))
        if _TIME_COLUMN not in cells or len(row) > len(columns):
            raise ValueError(f"the row {separator.join(row)[:80]!r} does not fit the header")
        name = cells.get("layername", "")
        time = _nanoseconds(cells[_TIME_COLUMN].replace(",", "."), name)
        if name == "Total" and not cells.get("execstatus"):
            _check_total(layers, time)
            yield layers
            layers = None
        else:
            layers.append(Layer(name, time, cells.get("layertype", ""), cells.get("exectype", "")))
    if layers is not None:
        raise ValueError("a table has no Total row, so the file may be cut off")


def _check_total(layers: list[Layer], total_ns: float) -> None:
    sum_ns = sum(layer.mean_ns for layer in layers)
    # The C++ tool writes the total to six digits.
    if abs(sum_ns - total_ns) > _ROUNDING_NS * len(layers) / 2 + total_ns / 10**5:
        raise ValueError(f"they add up to {sum_ns / 1e6:g} ms, but Total is {total_ns / 1e6:g} ms")


def _average_tables(tables: list[list[Layer]], model: str) -> LayerTotals:
    """Average the tables, one for each request. A request that never ran has only zeros."""
    used = [table for table in tables if any(layer.mean_ns for layer in table)]
    # Names can repeat within a table, and each request may have had another implementation.
    groups: dict[tuple[str, int], list[Layer]] = {}
    for table in used:
        seen = Counter[str]()
        for layer in table:
            seen[layer.name] += 1
            groups.setdefault((layer.name, seen[layer.name]), []).append(layer)
    layers = [
        replace(group[0], mean_ns=sum(layer.mean_ns for layer in group) / len(used))
        for group in groups.values()
    ]
    return LayerTotals(model, "benchmark_app", layers, requests=len(used))
