"""Which slices are runs, in another program's Chrome trace."""

import pytest

import otel_infer as oi
from otel_infer import analysis
from otel_infer._tools.importers.files import ProfileFile
from support.processes import DATA
from support.profiles import ONERT_WHILE, TORCH_STEP, events_of, outline, read_records
from support.slices import TRACES, Read, calls, event, write_trace
from support.traces import write_runs

EPOCH = 1_700_000_000_000_000


def test_another_programs_trace(save):
    events = [{"ph": "B", "name": "main", "ts": 1}, {"ph": "X", "name": "f", "ts": 2, "dur": 1.5}]
    events += [
        {"ph": "E", "ts": 9},
        {"ph": "b", "name": "later", "ts": 3},
        {"ph": "B", "name": "g", "ts": 10},
    ]
    file = ProfileFile(save(events))
    assert outline(file.records(), times=True) == ["infer main", ("  f", 1000, 1500, "unknown", 0)]
    assert [warning.partition("left out ")[2] for warning in file.warnings] == [
        "asynchronous or unknown events: 1",
        "slices that never ended: 1",
    ]


def test_a_stray_name_does_not_decide_the_format(save, tmp_path):
    runs = write_runs(tmp_path / "t.json", [{"a": 5}] * 2, "model_run")
    assert outline(read_records(runs)) == ["infer m", "  a"] * 2
    document, events = events_of(ONERT_WHILE)
    events.append({"ph": "X", "name": "foreign", "ts": 1, "dur": 1})
    assert outline(read_records(save(document))) == outline(read_records(ONERT_WHILE))


@pytest.mark.parametrize(
    ("file", "durations", "rule"),
    [
        ("torch_calls_as_annotations", [1000] * 5, "each predict"),
        ("chrome_one_stray_slice", [1000] * 5, "each outermost slice that holds others"),
        ("torch_empty_last_step", [9000], "each ProfilerStep"),
        ("torch_kernel_outlasts_run", [990], "each ProfilerStep"),
        ("tensorflow_cpu", [17_699], "the whole file"),
        ("ort_gpu_kernels", [1000], "each model_run"),
    ],
)
def test_each_run_says_by_which_rule_it_was_found(file, durations, rule):
    read = Read(TRACES / f"{file}.json")
    assert read.durations == durations
    assert read.rules == {rule}


@pytest.mark.parametrize(
    "strays",
    [
        [event("beat", ts, 1, tid=2) for ts in range(60, 5000, 100)],
        [event("idle", 0, 10_000, tid=2)],
        [event("loop", 0, 10_000, tid=2), event("poll", 7, 9000, tid=2)],
        [event("gc", 40, 30, tid=2), event("mark", 41, 9, tid=2)],
        [event("gc", 60, 5)],
    ],
)
def test_stray_slices_change_no_run_and_are_counted(tmp_path, strays):
    read = Read(write_trace(tmp_path, calls() + strays))
    assert read.durations == [50] * 3
    assert read.jobs == [["mm"]] * 3
    assert read.warnings[0].startswith("left out events with a duration: ")
    assert strays[0]["name"] in read.warnings[0]


def test_calls_on_several_threads_and_work_on_others(tmp_path):
    assert Read(write_trace(tmp_path, calls() + calls(tid=2, start=2))).jobs == [["mm"]] * 6
    handed_over = [item | {"tid": 2} if item["name"] == "mm" else item for item in calls()]
    assert Read(write_trace(tmp_path, handed_over)).jobs == [["mm"]] * 3


def test_the_operators_of_one_call_are_no_runs(tmp_path):
    layers = calls(name="conv") + [event("relu", ts, 5) for ts in (60, 160, 260)]
    assert Read(write_trace(tmp_path, layers)).rules == {"the whole file"}


@pytest.mark.parametrize(("name", "count"), [("layer_{}", 1), ("request {}", 3), ("go#{}", 3)])
def test_numbered_annotations_are_runs_if_the_number_counts_calls(tmp_path, name, count):
    cats = ("user_annotation", "cpu_op")
    events = [e for n in range(3) for e in calls(1, 1, n * 100, name.format(n), cats)]
    assert len(Read(write_trace(tmp_path, events)).runs) == count


def test_one_run_around_repeats_suggests_the_option(tmp_path):
    path = write_trace(tmp_path, [event("main", 0, 900), *calls(start=10, name="my call")])
    assert Read(path).warnings == [
        "read as one run, which holds 3 slices named 'my call'; "
        "if each is a call, say --run 'my call'"
    ]
    read = Read(path, "my call")
    assert read.durations == [50] * 3
    assert read.rules == {"each my call, as --run says"}
    assert read.warnings == ["left out events with a duration: main (1)"]


def test_the_functions_take_a_runs_name(tmp_path):
    path = write_trace(tmp_path, calls())
    assert analysis.analyze(path, run="mm").models[0].runs.p99_ns == 30_000
    assert analysis.analyze(path, run="whole-file").models[0].runs.p99_ns == 250_000
    assert analysis.explain(path, run="mm").run.duration_ns == 30_000
    assert [model.name for model in analysis.compare(path, path, run="mm").models] == ["mm"]
    with pytest.raises(oi.ProfileError, match=r"'predcit'; likely .*: 'predict' \(3\), 'mm' \(3\)"):
        analysis.analyze(path, run="predcit")


@pytest.mark.parametrize(
    "file",
    [
        "onert/while.chrome.json",
        "formats/trace-1.json",
        "traces/ort_gpu_kernels.json",
        "traces/tensorflow_cpu.json",
    ],
)
def test_a_format_that_knows_its_runs_says_that_it_ignores_the_option(file):
    read = Read(DATA / file, "other")
    assert read.durations == Read(DATA / file).durations
    assert read.warnings[0].startswith("--run is ignored: ")


@pytest.mark.parametrize("cats", [("", ""), ("user_annotation", "cpu_op")])
@pytest.mark.parametrize("duration", [5, EPOCH + 20])
def test_an_event_stamped_0_stretches_no_run(tmp_path, cats, duration):
    events = [event("lost", 0, duration, cats[1]), *calls(1, start=EPOCH, cats=cats)]
    read = Read(write_trace(tmp_path, events))
    assert read.durations == [50]
    assert read.warnings == ["left out events stamped 0, long before all others: 1"]


@pytest.mark.parametrize(
    ("name", "models"),
    [("step#{}", {"step": 3}), ("request {}", {"request": 3}), ("resnet{}", None)],
)
def test_numbered_calls_are_runs_of_one_model(name, models, tmp_path):
    events = [item for n in range(3) for item in calls(1, start=100 * n, name=name.format(n))]
    report = analysis.analyze(write_trace(tmp_path, events))
    apart = {name.format(n): 1 for n in range(3)}
    assert {model.name: model.runs.count for model in report.models} == (models or apart)


@pytest.mark.parametrize(
    ("file", "work", "warnings"),
    [
        (
            "ort_gpu_kernels",
            [("proj", "big_gemm", "gpu", 900), ("act", "relu_kernel", "gpu", 20)],
            [],
        ),
        ("torch_kernel_outlasts_run", [("aten::mm", "sgemm", "gpu:0", 950)], []),
        ("torch_other_accelerator", [("aten::mm", "npu_matmul", "mtia:0", 700)], []),
        (
            "tensorflow_timeline",
            [("dense/MatMul", "dense/MatMul (kernel)", "gpu:0", 950)],
            ["left out events with a duration: stream:all (1)"],
        ),
    ],
)
def test_device_work_is_beneath_its_launcher(file, work, warnings):
    read = Read(TRACES / f"{file}.json")
    assert read.device == [work]
    assert read.warnings == warnings
    assert all(row.share <= 1 for row in analysis.analyze(TRACES / f"{file}.json").models[0].jobs)


def test_asynchronous_events_are_counted_by_category(tmp_path):
    read = Read(
        write_trace(tmp_path, [*TORCH_STEP, {"ph": "b", "cat": "net", "ts": 1}, {"dur": 4}])
    )
    assert read.warnings == [
        "left out asynchronous or unknown events: 1",
        "left out asynchronous or unknown events of the category net: 1",
    ]
