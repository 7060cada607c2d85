"""What `trtexec --exportTimes` writes."""

import json

import pytest

from otel_infer import analysis
from support.profiles import job_times, read_with_warnings, refusal


def inferences(*computes):
    """Each input is copied in while the inference before is computing, as trtexec does it."""
    rows, now = [], 200.0
    for compute in computes:
        times = {"Enq": (-3.5, -3.25), "H2d": (-3, -2.875), "Compute": (0, compute)}
        times["D2h"] = compute, compute + 0.25
        row = {}
        for phase, (start, end) in times.items():
            row |= {f"start{phase}Ms": now + start, f"end{phase}Ms": now + end}
        row |= {"h2dMs": 0.125, "computeMs": compute, "d2hMs": 0.25, "latencyMs": compute + 0.375}
        rows.append(row)
        now += compute
    return rows


def test_an_inference_is_a_run_that_takes_trtexecs_latency(save):
    (record, _), warnings = read_with_warnings(save(inferences(4, 4), "resnet.json"))
    assert warnings == []
    assert (record.model, record.end_ns - record.start_ns) == ("resnet", 4_375_000)
    assert record.run.attributes["trtexec.enqueue_ns"] == 250_000
    assert job_times(record) == {
        "copy to device": (0, 125_000),
        "compute": (125_000, 4_125_000),
        "copy to host": (4_125_000, 4_375_000),
    }


def test_a_slow_inference_is_blamed_on_its_compute(save):
    (model,) = analysis.analyze(save(inferences(*[4] * 20, 15, *[4] * 9))).models
    assert model.runs.count == 30
    assert model.slow_runs.slow_ns == 15_375_000
    assert model.slow_runs.causes[0].name == "compute"


def test_a_cut_keeps_every_whole_inference(save):
    report = analysis.analyze(save(json.dumps(inferences(4, 4, 4))[:-20]))
    assert report.models[0].runs.count == 2


@pytest.mark.parametrize(
    ("value", "cause"), [(None, "it has no computeMs"), (-1, "its computeMs is negative")]
)
def test_a_bad_time_is_refused_by_name(save, value, cause):
    rows = inferences(4, 4)
    rows[1]["computeMs"] = value
    assert f"element 2: {cause}" in refusal(save(rows))
