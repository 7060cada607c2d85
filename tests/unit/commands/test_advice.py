"""What `profile` advises, from measurements that are made up here."""

import math
from pathlib import Path

import pytest

from otel_infer import analysis
from otel_infer._tools.cli import advice
from otel_infer._tools.profiling.contention import Contention
from otel_infer._tools.profiling.loading import LoadOptions
from otel_infer._tools.tuning import variants
from otel_infer._tools.tuning.results import Outcome, Timing, Tuning
from otel_infer._tools.tuning.variants import Variant
from support.needs import need_module
from support.request_traces import Spans

OPTIONS = LoadOptions(Path("m.onnx"), None, (), True)


def outcome(title, speedups, difference=0.0, runtime="onnxruntime", **more):
    speedups = speedups if isinstance(speedups, list) else [speedups] * 11
    rounds = [(Timing(1e6, 1e6), Timing(1e6 / ratio, 1e6)) for ratio in speedups]
    return Outcome(Variant(runtime), title, [f"{title}()"], rounds, difference, **more)


def advised(*outcomes, control=1.0):
    tuning = Tuning(outcome("control", control), list(outcomes))
    return [one.change.partition(":")[0] for one in advice.from_tuning(tuning)]


@pytest.mark.parametrize(
    ("tried", "control", "verdict"),
    [
        (outcome("", 1.2), 1.0, "faster"),
        (outcome("", [0.5, *[1.2] * 10]), 1.0, "faster"),
        (outcome("", 1.04), 1.0, "within noise"),
        (outcome("", [0.9, 1.0, *[1.5] * 9]), 1.0, "within noise"),
        (outcome("", 1.2), 1.25, "within noise"),
        (outcome("", 1.2), 0.8, "within noise"),
        (outcome("", 0.8), 1.0, "slower"),
        (outcome("", 3, 0.9), 1.0, "wrong outputs"),
        (outcome("", 3, math.inf), 1.0, "wrong outputs"),
        (outcome("", [], problem="it crashed"), 1.0, "failed"),
    ],
)
def test_only_a_gain_beyond_the_noise_is_advised(tried, control, verdict):
    assert Tuning(outcome("control", control)).verdict(tried) == verdict
    assert bool(advised(tried, control=control)) == (verdict == "faster")


def test_outputs_that_differ_from_run_to_run_do_not_rule_a_variant_out():
    tuning = Tuning(outcome("control", 1, 1.4))
    assert tuning.verdict(outcome("threads", 2, 1.5)) == "faster"


def test_the_advice_is_short_and_keeps_a_change_that_leaves_the_outputs():
    assert advised(
        outcome("threads", 1.3),
        outcome("spinning", 1.2),
        outcome("int8", 3, 0.2),
        outcome("bfloat16", 2.5, 0.01, "openvino"),
        outcome("float16", 2, 0.001, "openvino"),
    ) == ["int8", "bfloat16", "threads"]


@pytest.mark.parametrize(("speedup", "expected"), [(2.05, "int8"), (2.5, "both")])
def test_a_combination_must_beat_its_best_part(speedup, expected):
    both = outcome("both", speedup, 0.1, is_combination=True)
    assert advised(outcome("int8", 2, 0.1), both) == [expected]


def test_a_sweep_advises_the_fewest_threads_that_none_beats():
    times = {1: [20_000_000] * 8, 2: [10_200_000] * 8, 4: [10_000_000] * 8}
    assert list(advice.from_thread_sweep(times, "onnxruntime", OPTIONS)) == [
        (
            "Use 2 threads",
            "A run takes 10.2 ms, against 20.0 ms with 1.",
            ["options.intra_op_num_threads = 2"],
        )
    ]


def test_a_page_opens_with_the_best_change_and_its_cost():
    tuning = Tuning(outcome("control", 1), [outcome("int8", 2, 0.2)])
    changes = list(advice.from_tuning(tuning))
    summary = advice.conclusion([], changes, tuning, None, True, for_page=True).summary
    assert summary.startswith(
        "int8: 2.00× as fast. 500 µs against 1.00 ms. The outputs differ by 20%"
    )


def test_a_sweeps_line_changes_nothing_but_the_threads():
    options = OPTIONS._replace(providers=("cpu",))
    (one,) = advice.from_thread_sweep({1: [20] * 8, 2: [10] * 8}, "litert", options)
    (line,) = one.code
    assert "num_threads=2" in line
    assert "WITHOUT_DEFAULT_DELEGATES" in line


@pytest.mark.parametrize(
    ("busy", "expected"),
    [
        (9, "90% of the time goes in CONV_2D×30+ADD×30."),
        (1, "90% of the time goes in work outside jobs."),
    ],
)
def test_the_conclusion_names_what_takes_the_most_time(tmp_path, busy, expected):
    spans, kind = Spans(), "+".join(["CONV_2D", "ADD"] * 30)
    own = {"infer.model.name": "m", "infer.operation.type": kind}
    spans.add(spans.run(None, 0, 10, job=None), "partition", 0, busy, own)
    models = analysis.analyze(spans.write(tmp_path / "t.json")).models
    assert advice.conclusion(models, [], None, None, True).summary.endswith(expected)


@pytest.mark.parametrize(
    "times", [{1: [20] * 2, 2: [10] * 2}, {1: [10, 30] * 4, 2: [9, 20] * 4}, {1: [5] * 8}]
)
def test_a_sweep_advises_nothing_from_few_or_scattered_runs(times):
    assert list(advice.from_thread_sweep(times, "onnxruntime", OPTIONS)) == []


def test_batches_are_advised_only_if_an_item_costs_less_in_them():
    (one,) = advice.from_batch_sweep({0: [1] * 8, 1: [100] * 8, 8: [400] * 8})
    assert one.change == "For throughput, make batches of 8"
    assert list(advice.from_batch_sweep({1: [100] * 8, 8: [780] * 8})) == []


@pytest.mark.parametrize(
    ("waiting", "others", "cores", "is_busy"),
    [(0.5, 1, 2, True), (0.5, 0.05, 2, False), (0.01, 1, 2, False), (0.5, 1, 64, False)],
)
def test_a_machine_is_busy_if_others_make_the_model_wait(waiting, others, cores, is_busy):
    assert Contention(waiting, others, cores).is_busy == is_busy


def test_a_files_name_stays_text_in_the_code():
    name = '"); exit("\\\n\N{GRINNING FACE}'
    for stem in (name, name[:-1]):
        options = OPTIONS._replace(path=Path(f"{stem}.onnx"))
        *_, line, _ = variants.program(Variant("onnxruntime", "int8"), options, {})
        assert f"{stem}.int8.onnx" in compile(line, "", "exec").co_consts


def test_outputs_are_compared_by_their_kind():
    np = need_module("numpy", "NumPy")
    from otel_infer._tools.tuning.outputs import arrays_in, difference

    def between(expected, actual):
        return difference(list(arrays_in(expected)), list(arrays_in(actual)))

    floats, labels = np.array([3.0, 4.0, np.nan]), np.arange(4)
    assert between({"y": floats, "rest": (labels, None)}, [floats, labels]) == 0
    assert between(floats, floats + np.array([0, 0.5, 0])) == pytest.approx(0.1)
    assert between([floats, labels], [floats, np.array([0, 1, 2, 9])]) == 0.25
    assert between(np.zeros(2), np.zeros(2)) == 0
    for other in (floats[:2], np.full(3, np.nan), np.array([3.0, 4, 5]), [floats, floats]):
        assert between(floats, other) == math.inf
