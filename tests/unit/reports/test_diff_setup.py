"""What `diff` says of the two sides' setups, and of too few runs."""

from otel_infer import analysis
from support.request_traces import Spans
from support.verdicts import ordinary, write_verdicts


def write_side(path, run_attributes, job_attributes=None):
    spans = Spans()
    facts = {f"infer.{key}": value for key, value in run_attributes.items()}
    for _ in range(3):
        run = spans.run(None, 0, 9, facts, job=None)
        spans.add(run, "dense", 0, 9, {"infer.operation.type": "MatMul", **(job_attributes or {})})
    return spans.write(path)


def test_it_names_what_differs_before_any_time(tmp_path):
    before = write_side(
        tmp_path / "a.json",
        {"runtime.name": "onnxruntime", "runtime.threads": 2, "model.version": "abc"},
        {"infer.input.shapes": "float[1,8], int64[2]"},
    )
    after = write_side(
        tmp_path / "b.json",
        {"runtime.name": "openvino", "runtime.threads": 2.0, "runtime.precision": "bfloat16"},
    )
    found = analysis.compare(before, after)
    assert [(row.name, row.before, row.after) for row in found.models[0].setup] == [
        ("model version", "abc", ""),
        ("runtime", "onnxruntime", "openvino"),
        ("threads", "2", "2"),
        ("precision", "float32", "bfloat16"),
    ]
    text = analysis.render(found)
    assert text.splitlines()[0].endswith("the sides differ in runtime, precision")
    assert text.index("bfloat16") < text.index("both sides: threads 2.") < text.index("(the run)")


def test_quantised_jobs_are_another_precision(tmp_path):
    shapes = {"infer.input.shapes": "float32[1,8]"}
    before = write_side(tmp_path / "a.json", {}, shapes)
    after = write_side(tmp_path / "b.json", {}, shapes | {"infer.operation.quantized": True})
    (row,) = analysis.compare(before, after).models[0].setup
    assert (row.before, row.after, row.differs) == ("float32", "quantised, with float32", True)


def test_too_few_runs_or_none_that_succeed_are_inconclusive(tmp_path):
    def inconclusive(*runs):
        enough = [ordinary()] * 20 + [ordinary(model="other")] * 20
        before = write_verdicts(tmp_path / "a.jsonl", enough)
        after = write_verdicts(tmp_path / "b.jsonl", [ordinary()] * 20 + list(runs))
        return analysis.compare(before, after, fail_over=0.1).inconclusive

    assert not inconclusive(*[ordinary(model="other")] * 20)
    assert inconclusive(ordinary(model="other", scale=16))
    assert inconclusive(*[ordinary(model="other", failed=True)] * 20)


def test_a_model_whose_generations_gave_no_token_does_not_pass_unnoticed(tmp_path):
    spans = Spans()
    for _ in range(30):
        spans.run(None, 0, 10)
    path = spans.write(tmp_path / "t.json")
    assert not analysis.compare(path, path).inconclusive
    spans.add(None, "generate llm", 0, 900, {"infer.generation.steps": 0})
    found = analysis.compare(spans.write(path), path)
    assert found.inconclusive
    assert found.warnings == ["llm: it has no runs, and no generation gave a token"]
