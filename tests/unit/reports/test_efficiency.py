"""Rating jobs against given peaks, and showing that."""

from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import otel_infer as oi
from otel_infer._model.records import ENTRY, Annotations, Record
from otel_infer._tools.analysis.efficiency import Efficiency, Peaks
from otel_infer._tools.profiling import peaks_probe
from otel_infer._tools.reports.blocks import text_of
from otel_infer._tools.reports.efficiency import efficiency_section

MB, MS = 2**20, 10**6
PEAKS = Peaks(2, {"float32": 100e9, "int8": 400e9}, {MB: 100e9, 16 * MB: 50e9, 256 * MB: 10e9})


def job(flops, size, name="dense", shapes="float[4,8], float[8,2]", backend="cpu", **more):
    attributes = {"infer.input.shapes": shapes, "infer.output.shapes": "float[4,2]"}
    operation = oi.Operation("MatMul", size, more.pop("quantized", False), flops)
    return oi.Job(name, backend, [operation], attributes | more)


def assessed(*runs, peaks=PEAKS, annotations=None):
    """Each run is pairs of a job and its nanoseconds."""
    efficiency = Efficiency()
    for run in runs:
        jobs, times = zip(*run, strict=True)
        entries = b"".join(ENTRY.pack(0, round(ns), -1, 0) for ns in times)
        record = Record("m", "m", None, None, None, None, 0, sum(times), 0, Annotations())
        efficiency.add(record._replace(jobs=jobs, entries=entries, annotations=annotations or {}))
    return efficiency.assess(lambda *_: peaks)


def rating(*run):
    (model,) = assessed(run)
    return [(each.limit, each.share and round(each.share, 2)) for each in model.kernels]


@pytest.mark.parametrize(
    ("timed", "expected"),
    [
        ((job(10**9, MB), 20 * MS), ("arithmetic", 0.5)),
        ((job(10**9, MB, quantized=True), 5 * MS), ("arithmetic", 0.5)),
        ((job(10**9, MB), 9 * MS), ("arithmetic", 1)),
        ((job(10**8, 10**9), 200 * MS), ("memory", 0.5)),
        ((job(10**6, 2 * 10**7), 0.8 * MS), ("cache", 0.5)),
        ((job(10**9, MB), MS), (None, None)),
        ((job(10**9, 0), 20 * MS), (None, None)),
        ((job(10**9, MB, shapes="bf16[4,8]"), 20 * MS), (None, None)),
        ((job(10**9, MB, backend="cuda"), 20 * MS), (None, None)),
        (
            (job(10**9, MB, shapes="float[4,8]", backend="CPUExecutionProvider"), MS * 20),
            (None, None),
        ),
    ],
)
def test_a_job_is_held_to_the_limit_that_binds_it_or_to_none(timed, expected):
    assert rating(timed) == [expected]


def test_a_job_that_outruns_memory_has_its_data_in_the_cache():
    large, small = (job(10**8, 10**9), 200 * MS), (job(10**5, 10**6), 20_000)
    assert rating(large, small) == [("memory", 0.5), ("cache", 0.5)]


def test_packed_weights_count_among_the_bytes():
    packed = {"infer.input.packed_shapes": "float[10000,25000]"}
    dense = job(10**8, 1, shapes="float[1,10000]", backend="CPUExecutionProvider", **packed)
    assert rating((dense, 200 * MS)) == [("memory", 0.5)]


def test_jobs_without_flops_or_a_true_time_are_left_out():
    launched = job(10**9, MB, **{"infer.time.kind": "launch"})
    assert assessed([(job(None, MB), MS), (launched, MS)]) == []
    unfinished = {0: Annotations({"infer.time.unfinished": True})}
    assert assessed([(job(10**9, MB), MS)], annotations=unfinished) == []


def test_alike_jobs_share_a_row_whose_time_ignores_a_stray_run():
    one, other = job(10**9, MB, "one"), job(10**9, MB, "other")
    (model,) = assessed(*([(one, ms * MS), (other, ms * MS)] for ms in (20, 900, 20)))
    section = efficiency_section(model)
    (row,) = section.blocks[0].rows
    shapes = "[4,8], [8,2] → [4,2]"
    assert list(map(text_of, row)) == [
        "1. MatMul",
        shapes,
        "2",
        "40.0 ms",
        "50",
        "float32",
        "50%",
    ]
    assert section.summary.startswith("2 GFLOP a run, at 50 GFLOP/s, in jobs that take 100%")


def test_a_name_stays_text_in_the_chart():
    (model,) = assessed([(job(10**9, MB, "</g><script>\0&"), 20 * MS)])
    chart = ElementTree.fromstring(efficiency_section(model).blocks[1].svg)
    assert chart.find("g/title").text.startswith("MatMul </g><script>\\x00& [4,8]")


def test_dots_that_cover_each_other_share_a_label():
    alike = [(job(10**9 + n, MB), 30 * MS - n) for n in range(2)]
    (model,) = assessed([*alike, (job(10**7, MB), 2 * MS)])
    chart = ElementTree.fromstring(efficiency_section(model).blocks[1].svg)
    assert [text.text for text in chart.findall("text")[-2:]] == ["1, 2", "3"]


def test_without_peaks_there_are_rates_but_no_chart():
    (model,) = assessed([(job(10**9, MB), 20 * MS)], peaks=None)
    (table,) = efficiency_section(model).blocks
    assert list(map(text_of, table.rows[0][-3:])) == ["50", "", ""]


def test_limits_that_were_measured_on_a_busy_machine_say_so():
    (model,) = assessed([(job(10**9, MB), 20 * MS)], peaks=PEAKS._replace(is_disturbed=True))
    assert "busy" in efficiency_section(model).summary


def test_a_peak_is_never_taken_from_a_first_call_alone(monkeypatch):
    monkeypatch.setattr(
        peaks_probe, "time", SimpleNamespace(perf_counter=iter([0, 0, 9, 9, 10]).__next__)
    )
    assert peaks_probe.fastest_seconds(lambda: None, 0.1) == 1
