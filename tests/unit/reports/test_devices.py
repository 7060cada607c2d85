"""Device time apart from the host's."""

import csv
import io
import json
import random
import re

import pytest

from otel_infer import analysis
from support.devices import host, kernel, run_of, write_device_runs


def reported(tmp_path, *runs):
    return analysis.analyze(write_device_runs(tmp_path / "t.jsonl", runs))


def times(rows):
    return {row.name: (row.self_ns // 1000, round(row.share, 3)) for row in rows}


def waiting(gemm=800, prepare=100):
    """The host launches a kernel, and then waits for it."""
    launched, end = prepare + 50, prepare + 50 + gemm
    mm = host("mm", prepare, launched, kernel("gemm", launched, end))
    return run_of(end, host("prepare", 0, prepare), mm, host("synchronize", launched, end))


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
def test_a_kernel_takes_no_time_from_the_operator_that_it_outlasts(tmp_path, name):
    run = run_of(1000, host("mm", 10, 70, host("launch", 20, 30), kernel("gemm", 50, 1000)))
    (model,) = analysis.analyze(write_device_runs(tmp_path / name, [run])).models
    assert times(model.jobs) == {"gemm": (950, 0.95), "mm": (50, 0.05), "launch": (10, 0.01)}
    assert [row.on_device for row in model.jobs] == [True, False, False]
    assert times(model.device.by_operator) == {"mm": (950, 0.95)}
    assert model.unaccounted.total_ns == 10_000


def test_what_overlaps_on_several_streams_and_devices_counts_once_in_a_share(tmp_path):
    kernels = [kernel("gemm", 100, 900, stream=n) for n in (7, 8, 9)]
    other = kernel("copy", 500, 1000, stream=10, device="gpu:1")
    run = run_of(1000, host("mm", 0, 100, *kernels), other)
    (model,) = reported(tmp_path, run, run).models
    assert times(model.jobs) == {"gemm": (4800, 0.8), "copy": (1000, 0.5), "mm": (200, 0.1)}
    assert times(model.operation_types)["kernel"] == (5800, 0.9)
    assert times(model.device.by_operator) == {
        "mm": (4800, 0.8),
        "(no known operator)": (1000, 0.5),
    }
    assert model.device.busy_ns == 1_800_000
    assert model.device.share == 0.9


def test_shares_agree_with_counting_microseconds_and_none_passes_the_whole(tmp_path):
    generator, runs, busy = random.Random(0), [], {name: set() for name in "abc"}
    for number in range(20):
        operators = []
        for place in range(generator.randrange(1, 6)):
            name, launched = generator.choice("abc"), []
            for stream in range(generator.randrange(4)):
                start = generator.randrange(place * 10, 100)
                end = start + generator.randrange(60)  # Some outlast the run.
                launched.append(kernel("k", start, end, stream=10 + place * 4 + stream))
                busy[name] |= {(number, moment) for moment in range(start, min(end, 100))}
            operators.append(host(name, place * 10, place * 10 + 9, *launched))
        runs.append(run_of(100, *operators))
    report = reported(tmp_path, *runs)
    assert {row.name: row.share for row in report.models[0].device.by_operator} == pytest.approx(
        {name: len(moments) / 2000 for name, moments in busy.items()}
    )
    for format in ("table", "markdown", "html"):
        text = analysis.render(report, format, full=True).split("</style>")[-1]
        shares = re.findall(r"(\d+\.\d)%", text)
        assert 50 < max(map(float, shares)) <= 100


def test_a_device_job_within_another_is_not_counted_twice(tmp_path):
    module = kernel("module", 100, 900, kernel("fusion", 200, 800))
    (model,) = reported(tmp_path, run_of(1000, host("jit", 0, 100, module))).models
    assert times(model.jobs) == {"fusion": (600, 0.6), "module": (200, 0.2), "jit": (100, 0.1)}
    assert times(model.device.by_operator) == {"jit": (800, 0.8)}


def test_a_kernel_with_its_launchers_name_stays_apart(tmp_path):
    run = run_of(1000, host("MatMul", 0, 30), kernel("MatMul", 50, 1000))
    path = write_device_runs(tmp_path / "t.jsonl", [run] * 3)
    frames = analysis.analyze(path).models[0].flame.children.values()
    assert {(f.on_device, f.total_ns) for f in frames} == {(False, 90_000), (True, 2_850_000)}
    expected = {"MatMul": 30_000, "MatMul (device)": 950_000, "(in no job)": 20_000}
    assert {job.name: job.self_ns for job in analysis.explain(path).jobs} == expected
    assert {j.name: j.after_ns for j in analysis.compare(path, path).models[0].jobs} == expected


def test_every_format_has_device_time_by_operator_and_the_rule_for_runs(tmp_path):
    duration, jobs, _ = waiting()
    report = reported(tmp_path, *[run_of(duration, *jobs, run_rule="each <step>")] * 2)
    table = analysis.render(report, full=True)
    assert "rule for runs: each <step>" in table
    assert re.search(r"launched by .*\n─+\nmm +2 +1.60 ms", table)
    assert "gemm" not in table.partition("on the host")[2]
    assert "| mm | 2 | 1.60 ms |" in analysis.render(report, "markdown")
    page = analysis.render(report, "html")
    assert all(text in page for text in ("each &lt;step&gt;", "gemm: 800 µs a run, 100.0%"))
    (model,) = json.loads(analysis.render(report, "json"))["models"]
    assert model["run_rules"] == {"each <step>": 2}
    assert model["device"]["busy_ns"] == 1_600_000
    rows = csv.DictReader(io.StringIO(analysis.render(report, "csv")))
    by_section = {(row["section"], row["name"]): row for row in rows}
    assert by_section["device_by_operator", "mm"]["total_ns"] == "1600000"
    assert by_section["job", "gemm"]["on_device"] == "True"
    assert by_section["run_rule", "each <step>"]["count"] == "2"
    assert "Rule for runs: each <step>" in analysis.render(analysis.explain(tmp_path / "t.jsonl"))


@pytest.mark.parametrize(
    ("slow", "blamed"), [({"gemm": 1800}, "gemm"), ({"prepare": 1100}, "prepare")]
)
def test_the_host_is_not_blamed_for_waiting_for_a_slow_kernel(tmp_path, slow, blamed):
    path = write_device_runs(tmp_path / "t.jsonl", [waiting()] * 12 + [waiting(**slow)])
    found = analysis.explain(path)
    assert {job.name: job.share_of_gap for job in found.jobs if job.share_of_gap} == {blamed: 1}
    (launcher,) = found.device_by_operator
    assert launcher.name == "mm"
    assert launcher.extra_ns == 10**6 * (blamed == "gemm")
    assert re.search(r"launched by .*\n─+\nmm ", analysis.render(found))
    cause = analysis.analyze(path).models[0].slow_runs.causes[0]
    assert cause.name == blamed
    assert (cause.on_device) == (blamed == "gemm")
    assert cause.share_of_gap == 1
