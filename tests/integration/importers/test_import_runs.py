"""What a run is, in another program's trace."""

import gzip
import json

import pytest

import otel_infer as oi
from otel_infer import analysis
from otel_infer._model.records import self_times
from support.needs import need_module
from support.processes import DATA, cli, error_line
from support.slices import TRACES, Read, event, write

EPOCH = 1_700_000_000_000_000


def calls(count=3, tid=1, start=0, name="predict", cats=("", "")):
    return [
        one
        for ts in range(start, start + 100 * count, 100)
        for one in (event(name, ts, 50, cats[0], tid), event("mm", ts + 5, 30, cats[1], tid))
    ]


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
    assert (read.durations, read.rules) == (durations, {rule})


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
    read = Read(write(tmp_path, calls() + strays))
    assert (read.durations, read.jobs) == ([50] * 3, [["mm"]] * 3)
    assert read.warnings[0].startswith("left out events with a duration: ")
    assert strays[0]["name"] in read.warnings[0]


def test_calls_on_several_threads_and_work_on_others(tmp_path):
    assert Read(write(tmp_path, calls() + calls(tid=2, start=2))).jobs == [["mm"]] * 6
    handed_over = [one | {"tid": 2} if one["name"] == "mm" else one for one in calls()]
    assert Read(write(tmp_path, handed_over)).jobs == [["mm"]] * 3


def test_the_operators_of_one_call_are_no_runs(tmp_path):
    layers = calls(name="conv") + [event("relu", ts, 5) for ts in (60, 160, 260)]
    assert Read(write(tmp_path, layers)).rules == {"the whole file"}


@pytest.mark.parametrize(("name", "count"), [("layer_{}", 1), ("request {}", 3), ("go#{}", 3)])
def test_numbered_annotations_are_runs_if_the_number_counts_calls(tmp_path, name, count):
    cats = ("user_annotation", "cpu_op")
    events = [e for n in range(3) for e in calls(1, 1, n * 100, name.format(n), cats)]
    assert len(Read(write(tmp_path, events)).runs) == count


def test_one_run_around_repeats_suggests_the_option(tmp_path):
    path = write(tmp_path, [event("main", 0, 900), *calls(start=10, name="my call")])
    assert Read(path).warnings == [
        "read as one run, which holds 3 slices named 'my call'; "
        "if each is a call, say --run 'my call'"
    ]
    read = Read(path, "my call")
    assert (read.durations, read.rules) == ([50] * 3, {"each my call, as --run says"})
    assert read.warnings == ["left out events with a duration: main (1)"]


def test_the_functions_take_a_runs_name(tmp_path):
    path = write(tmp_path, calls())
    assert analysis.analyze(path, run="mm").models[0].runs.p99_ns == 30_000
    assert analysis.analyze(path, run="whole-file").models[0].runs.p99_ns == 250_000
    assert "30" in analysis.render(analysis.explain(path, run="mm"), "table")
    assert [model.name for model in analysis.compare(path, path, run="mm").models] == ["mm"]
    with pytest.raises(oi.ProfileError, match=r"'predcit'; likely .*: 'predict' \(3\), 'mm' \(3\)"):
        analysis.analyze(path, run="predcit")


@pytest.mark.once
def test_every_command_takes_a_runs_name(tmp_path, http):
    path = write(tmp_path, calls())
    for command in (
        ["report", path],
        ["explain", path],
        ["diff", path, path],
        ["convert", path, "--to", "chrome", "-o", tmp_path / "out.json"],
    ):
        assert "no slice is named 'other'" in error_line(*command, "--run", "other")
    cli("send", path, "--run", "mm", "--otlp-endpoint", http.endpoint)
    assert [span.name for span in http.spans] == ["infer mm"] * 3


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
    read = Read(write(tmp_path, events))
    assert read.durations == [50]
    assert read.warnings == ["left out events stamped 0, long before all others: 1"]


def test_a_closing_step_that_only_waits_for_the_device_is_no_run(tmp_path):
    events = calls(1, name="ProfilerStep#1", cats=("user_annotation", "cpu_op"))
    events += [
        event("ProfilerStep#2", 60, 9, "user_annotation"),
        event("cudaDeviceSynchronize", 61, 5, "cuda_runtime"),
    ]
    read = Read(write(tmp_path, events))
    assert read.durations == [50]
    assert "the profiler's empty closing step (1)" in read.warnings[0]


@pytest.mark.parametrize("with_stack", [False, True])
@pytest.mark.parametrize("marks", ["steps", "annotations", "none"])
def test_real_torch_calls_are_runs_whose_jobs_add_up(tmp_path, marks, with_stack):
    torch = need_module("torch", "PyTorch")
    nn, profiler = torch.nn, torch.profiler
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), torch.ones(2, 4)
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU],
        schedule=(lambda step: profiler.ProfilerAction.RECORD) if marks == "steps" else None,
        with_stack=with_stack,
    ) as profile:
        for _ in range(4):
            if marks == "annotations":
                with profiler.record_function("predict"):
                    model(x)
            else:
                model(x)
            profile.step()
    profile.export_chrome_trace(str(tmp_path / "t.json"))
    read = Read(tmp_path / "t.json")
    assert [jobs.count("aten::linear") for jobs in read.jobs] == [2] * 4
    assert [sum(self_times(run)) for run in read.runs] == [r.end_ns - r.start_ns for r in read.runs]
    guessed = any("--run whole-file" in warning for warning in read.warnings)
    assert guessed == (marks == "none" and not with_stack)
    assert len(Read(tmp_path / "t.json", "whole-file").runs) == 1


def test_frames_that_cross_a_step_or_only_wait_are_not_counted_again(tmp_path):
    events = calls(2, name="ProfilerStep#1", cats=("user_annotation", "cpu_op"), start=100)
    frames = [("step", 140, 62, 1), ("forward", 102, 36, 1), ("wait", 101, 40, 2)]
    events += [event(name, ts, dur, "python_function", tid) for name, ts, dur, tid in frames]
    read = Read(write(tmp_path, events))
    assert read.jobs == [["forward", "mm"], ["mm"]]
    assert read.warnings == ["left out events with a duration: python_function (2)"]


@pytest.mark.parametrize(
    ("file", "model", "rule"),
    [
        ("jax_calls", "predict", "each call of a compiled function"),
        ("jax_queued", "predict", "each call of a compiled function"),
        ("jax_steps", "jax_steps", "each step"),
    ],
)
def test_each_call_in_a_real_jax_trace_has_its_own_execution(file, model, rule):
    path = TRACES / f"{file}.json.gz"
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    fusions = sorted((e["ts"], e["dur"]) for e in events if e.get("name") == "ynn_fusion")
    read = Read(path, model=None)
    assert ({run.model for run in read.runs}, read.rules) == ({model}, {rule})
    assert read.device == [
        [("PjitFunction(predict)", "ynn_fusion", "cpu:0", int(duration))] for _, duration in fusions
    ]
    assert all(whole >= part for whole, (_, part) in zip(read.durations, fusions, strict=True))


def test_explain_takes_the_name_of_a_run_from_python_too(tmp_path):
    path = write(tmp_path, calls())
    assert analysis.explain(path, run="mm").run.duration_ns == 30_000


@pytest.mark.parametrize(
    ("name", "models"),
    [("step#{}", {"step": 3}), ("request {}", {"request": 3}), ("resnet{}", None)],
)
def test_numbered_calls_are_runs_of_one_model(name, models, tmp_path):
    events = [one for n in range(3) for one in calls(1, start=100 * n, name=name.format(n))]
    report = analysis.analyze(write(tmp_path, events))
    apart = {name.format(n): 1 for n in range(3)}
    assert {model.name: model.runs.count for model in report.models} == (models or apart)


def test_a_report_says_why_its_shares_pass_the_whole(tmp_path):
    alone = [event("ProfilerStep#1", 0, 100, "user_annotation"), event("mm", 5, 90, "cpu_op")]
    note = "on several threads at once"
    assert note not in analysis.render(analysis.analyze(write(tmp_path, alone)))
    both = [*alone, event("mm", 5, 90, "cpu_op", tid=2)]
    text = analysis.render(analysis.analyze(write(tmp_path, both)))
    assert "180.0%" in text
    assert text.count(note) == 3
