"""OpenVINO, LiteRT, onert and Hugging Face, through `instrument` and `profile`."""

import os
import sys
from pathlib import Path

import pytest

from otel_infer import analysis
from support import litert_models
from support.generations import check_generation, tiny_gpt2
from support.models import reshape_model
from support.needs import need, need_module
from support.processes import cli, python
from support.spans import named, tree

# In a process of its own, since `configure` must come before the first use of a `Core`.
OPENVINO = """
import numpy, openvino as ov, otel_infer as oi
telemetry = oi.configure()
x, ones = ov.opset13.parameter([1, 8], numpy.float32, name="x"), numpy.ones((1, 8), "f")
product = ov.opset13.matmul(x, numpy.ones((8, 4), "f"), False, False, name="dense")
model = ov.Model([ov.opset13.softmax(ov.opset13.relu(product, name="relu"), 1, name="soft")], [x])
model = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
assert telemetry.instrument(model, name="m") is model
model(ones)
model.create_infer_request().infer(ones)
(queue := ov.AsyncInferQueue(model, 1)).start_async(ones)
queue.wait_all()
telemetry.uninstrument(model)(ones)
assert telemetry.flush()
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def has_jobs(run):
    """The pure-Python core has no native hooks, and its runs say so."""
    why = run.attributes.get("infer.jobs.missing")
    if os.environ.get("OTEL_INFER_CORE") == "python":
        assert why
    else:
        need(not why, f"a native hook ({why})")
    return not why


def test_openvino(http):
    need_module("openvino", "OpenVINO")
    python(OPENVINO, env={"OTEL_INFER_OTLP_ENDPOINT": http.endpoint})
    runs = [span for span in http.spans if not span.parent_id]
    assert [run.attributes["infer.runtime.name"] for run in runs] == ["openvino"] * 3
    assert runs[0].attributes["infer.input.shapes"] == "x[1,8]"
    if has_jobs(runs[0]):
        assert tree(http.spans) == ["infer m", "  dense", "  soft"] * 3
        job = next(span.attributes for span in http.spans if span.name == "dense")
        assert (job["infer.operation.type"], job["infer.operation.size"]) == ("FullyConnected", 176)
        assert job["infer.openvino.layers"] == "dense,relu"
        assert job["infer.openvino.primitive"]


def test_litert(captured):
    theirs = need_module("ai_edge_litert.interpreter", "LiteRT")
    from otel_infer.litert import Interpreter

    Path("m.tflite").write_bytes(litert_models.lookup("encode", "decode"))
    plain = theirs.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    model = Interpreter("m.tflite", experimental_op_resolver_type=plain)
    assert isinstance(model, theirs.Interpreter)
    assert captured.telemetry.instrument(model) is model
    numpy = need_module("numpy", "NumPy")
    inputs = {"x": numpy.ones((1, 4), "f"), "rows": numpy.zeros(2, "int32")}
    assert model.get_signature_runner("decode")(**inputs)["y"].tolist() == [[8] * 4] * 2
    run = captured.span("infer m/decode")
    assert run.attributes["infer.runtime.name"] == "litert"
    if has_jobs(run):
        assert [span.name for span in captured.spans[1:]] == ["twice", "squared", "picked", "y"]
        job = captured.span("picked").attributes
        assert (job["infer.backend"], job["infer.operation.type"]) == ("cpu", "GATHER")
        assert (job["infer.litert.subgraph"], job["infer.litert.nodes"]) == (1, (2,))


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="onert has wheels for 3.11 only")
def test_onert(configure, http):
    onert, models = need_module("onert", "onert"), need_module("support.onert_models", "NumPy")
    session = onert.infer.session(models.write(Path("m.tflite"), models.dense(layers=1)))
    telemetry = configure(**http.settings)
    assert telemetry.instrument(session, name="named") is session
    session.infer([need_module("numpy", "NumPy").ones((1, 16), "f")])
    assert telemetry.flush()
    run = named(http.spans, "infer named")
    assert run.attributes["infer.runtime.name"] == "onert"
    if has_jobs(run):
        assert tree(http.spans) == ["infer named", "  @0 FullyConnected", "  @1 Tanh"]
        job = named(http.spans, "@1 Tanh").attributes
        assert (job["infer.backend"], job["infer.operation.size"]) == ("cpu", 128)


def test_a_pipeline_that_generates(captured):
    need_module("torch", "PyTorch")
    transformers = need_module("transformers", "transformers")
    tokenizers = need_module("tokenizers", "tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    writer = transformers.pipeline("text-generation", tiny_gpt2(), tokenizer=tokenizer, device=-1)
    assert captured.telemetry.instrument(writer, name="m", depth=0) is writer
    writer("7", do_sample=False, min_new_tokens=2, max_new_tokens=2)
    assert captured.tree().replace(" m", "").split("\n") == [
        *["pipeline", "  preprocess", "  generate"],
        *["    infer", "    infer", "  postprocess"],
    ]
    expected = {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.provider.name": "huggingface.transformers",
        "infer.generation.steps": 2,
    }
    assert check_generation(captured, "m", ["prefill", "decode"], 1, 2).items() >= expected.items()


def test_profile_sweeps_on_the_runtime_that_is_named():
    need_module("openvino", "OpenVINO")
    reshape_model("tiny.onnx")
    need_module("numpy", "NumPy").save("shape.npy", [-1])
    cli("profile", "tiny.onnx", "--runtime=openvino", "--sweep=n=2,3", "--input=shape=shape.npy")
    models = analysis.analyze("otel-infer-out").models
    assert {model.name for model in models if model.runs} == {"tiny (n=2)", "tiny (n=3)"}
    assert "\nopenvino|" in Path("otel-infer-out/summary.md").read_text()


def test_profile_takes_a_signature_and_a_shape(http):
    need_module("ai_edge_litert", "LiteRT")
    Path("m.tflite").write_bytes(litert_models.lookup("encode", "decode"))
    flags = ("--signature", "decode", "--shape", "x=3,4", "--otlp-endpoint", http.endpoint)
    cli("profile", "m.tflite", "--runs", 1, *flags)
    (run,) = [span for span in http.spans if span.name.startswith("infer ")]
    assert "x[3,4]" in run.attributes["infer.input.shapes"]
    if has_jobs(run):
        assert named(http.spans, "picked").attributes["infer.litert.subgraph"] == 1


@pytest.mark.parametrize(
    ("command", "flags"), [("profile", "--custom-ops --trust-model-code"), ("demo", "--verdicts")]
)
def test_flags_that_are_too_slow_to_try_are_still_offered(command, flags):
    assert set(cli(command, "--help").stdout.split()) >= set(flags.split())
