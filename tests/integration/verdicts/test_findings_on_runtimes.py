"""Real causes of lasting slowness on real runtimes, and that each one's remedy ends its finding.

`tests/unit/verdicts/test_findings.py` checks the thresholds.
"""

import asyncio
import gc
import importlib.metadata
import sys
import time
from functools import partial

import pytest

import otel_infer as oi
from benchmarks.plants import Plants
from otel_infer import adapters, analysis, testing
from support import dense_models
from support.generations import tiny_gpt2
from support.needs import need, need_module
from support.pretrained import MINILM, downloaded
from support.processes import run_program

pytestmark = pytest.mark.usefixtures("native")

PACKAGES = {"pytorch": "torch", "litert": "ai-edge-litert"}
RUNTIMES = ["onnxruntime", "openvino", "pytorch", "litert", "onert"]
each_runtime = pytest.mark.parametrize("runtime", RUNTIMES)


class Served:
    """One of the dense models, with its input and a mask that has no padding."""

    def __init__(self, runtime, telemetry, folder, rows, width):
        np, self.telemetry = need_module("numpy", "NumPy"), telemetry
        self.x, self.mask = np.ones((rows, width), "f"), np.ones((4, 32), "i")
        self._load, self._arguments = getattr(dense_models, runtime), (folder, rows, width)
        self.load()

    def load(self, version=None, **settings):
        instrument = partial(self.telemetry.instrument, name="m", version=version)
        self._call = self._load(instrument, *self._arguments, **settings)

    def call(self):
        self._call(self.x, self.mask)

    def findings_after(self, count):
        return findings_after(self.telemetry, count, self.call)


def findings_after(telemetry, count, call):
    for _ in range(count):
        call()
    telemetry.flush()
    return {finding.kind: finding for finding in telemetry.findings()}


@pytest.fixture
def captured():
    with testing.capture(oi.Detail(1, 1, "auto")) as made:
        yield made


@pytest.fixture
def serve(runtime, captured, tmp_path):
    if runtime == "onert" and sys.version_info[:2] != (3, 11):
        pytest.skip("onert has wheels for Python 3.11 only")
    return partial(Served, runtime, captured.telemetry, tmp_path)


@each_runtime
def test_a_run_says_which_model_and_runtime_made_it(serve, runtime, captured):
    served = serve(2, 16)

    def described(**settings):
        served.load(**settings)
        captured.clear()
        served.call()
        return captured.span("infer m").attributes

    first, again, retrained = described(), described(threads=2), described(seed=1)
    assert first["infer.model.version"] == again["infer.model.version"]
    assert first["infer.model.version"] != retrained["infer.model.version"]
    assert described(version="2031-01")["infer.model.version"] == "2031-01"
    installed = importlib.metadata.version(PACKAGES.get(runtime, runtime))
    assert first["infer.runtime.version"].startswith(installed)
    assert first.get("infer.runtime.threads") == (None if runtime == "onert" else 1)
    if runtime not in ("onert", "openvino"):  # OpenVINO takes no more than the machine has.
        assert again["infer.runtime.threads"] == 2


@each_runtime
def test_reloading(serve):
    served = serve(2, 16)
    gc.freeze()
    found = findings_after(
        served.telemetry, 16, lambda: (served.load(), gc.collect(), served.call())
    )
    gc.unfreeze()
    assert "reloading" in found
    assert "reloading" not in served.findings_after(40)


@pytest.mark.parametrize("runtime", ["onnxruntime"])
def test_instrumenting_one_object_again_and_again_is_not_reloading(serve, captured, tmp_path):
    served = serve(2, 16)
    session = sys.modules["onnxruntime"].InferenceSession(dense_models.onnx_file(tmp_path, 16, 0))
    feed = {"x": served.x, "attention_mask": served.mask}
    assert not findings_after(
        served.telemetry, 20, lambda: served.telemetry.instrument(session).run(None, feed)
    )


@each_runtime
@pytest.mark.once
def test_blocks_event_loop(serve):
    served = serve(1024, 512)

    async def handler():
        return served.findings_after(17)

    assert "blocks_event_loop" in asyncio.run(handler())


@pytest.mark.parametrize("runtime", RUNTIMES[:4])
def test_padding(serve):
    served = serve(512, 256)
    served.mask[1:, 4:] = 0
    assert "66% of the tokens" in served.findings_after(40)["padding"].explanation
    served.mask[:] = 1
    assert "padding" not in served.findings_after(40)


@pytest.mark.alone
@pytest.mark.parametrize(
    ("runtime", "form"),
    [
        ("onnxruntime", "list"),
        ("openvino", "strides"),
        ("onnxruntime", "strides"),
        ("litert", "strides"),
    ],
)
def test_input_copies(serve, form):
    np = need_module("numpy", "NumPy")
    served = serve(*(2048, 16) if form == "list" else (2**16, 16))
    plain = served.x
    served.x = plain.tolist() if form == "list" else np.ones((2**16, 16, 8), "f")[:, :, 0]
    found = served.findings_after(40)["input_copies"]
    assert f"'x' is {'a list' if form == 'list' else 'an array with strides'}" in found.explanation
    served.x = plain
    assert "input_copies" not in served.findings_after(40)


@each_runtime
@pytest.mark.alone
@pytest.mark.once
def test_a_neighbour_that_stays(serve):
    need(sys.platform == "linux", "Linux")
    served = serve(640, 512)
    with Plants() as plants, plants.busy_processes(1, 1):
        found = served.findings_after(150)
    assert "other processes have the cores" in found["short_of_cores"].explanation


@pytest.mark.alone
def test_slower_names_a_module(captured):
    torch = need_module("torch", "PyTorch")
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.ReLU()).eval()
    seconds = [0.002, 0.0001]
    for at, layer in enumerate(model):
        layer.register_forward_hook(lambda *_, at=at: time.sleep(seconds[at]))
    call = partial(captured.telemetry.instrument(model), torch.ones(1))
    findings_after(captured.telemetry, 120, call)
    seconds[1] = 0.003
    assert (
        "the job '1' takes" in findings_after(captured.telemetry, 200, call)["slower"].explanation
    )


def test_training_mode(captured):
    torch = need_module("torch", "PyTorch")
    model = captured.telemetry.instrument(
        torch.nn.TransformerEncoderLayer(128, 4, batch_first=True)
    )
    serve = partial(findings_after, captured.telemetry, 36, lambda: model(torch.ones(1, 128, 128)))
    with torch.no_grad():
        assert serve()["training_mode"].remedy == "Call model.eval() once."
    model.eval()
    assert "inference_mode" in serve()["training_mode"].remedy
    with torch.inference_mode():
        assert "training_mode" not in serve()


def test_a_forward_that_turns_gradients_off_itself_builds_no_graph(captured):
    torch = need_module("torch", "PyTorch")
    model = torch.nn.Linear(512, 512)
    model.forward = torch.no_grad()(model.forward)
    call = partial(captured.telemetry.instrument(model.eval()), torch.ones(512, 512))
    assert "training_mode" not in findings_after(captured.telemetry, 20, call)


def test_a_model_whose_weights_cannot_be_seen_has_no_version(captured):
    torch = need_module("torch", "PyTorch")
    captured.telemetry.instrument(torch.nn.ReLU(), name="m")(torch.ones(1))
    assert "infer.model.version" not in captured.span("infer m").attributes


@pytest.mark.parametrize("is_contiguous", [True, False])
@pytest.mark.parametrize(
    ("kind", "length", "noted"), [("int64", 32, [(8, 128)]), ("float32", 32, []), ("int64", 1, [])]
)
def test_only_a_mask_of_the_runs_own_tokens_is_counted(
    captured, kind, length, noted, is_contiguous
):
    np = need_module("numpy", "NumPy")
    feed = {"attention_mask": np.zeros((4, 32), kind), "input_ids": np.ones((4, length))}
    feed["attention_mask"][:, :2] = 1
    feed["other"] = np.ones(4)[:: 1 if is_contiguous else 2]  # Such a feed is left to Python.
    model = adapters.TracedModel(captured.telemetry._host, "m", "toy")
    model.wrap(lambda feed: None, model.symptoms.note_inputs, feed="feed", input_names=feed)(feed)
    assert [value for _, kind, value in model.symptoms if kind == "padding"] == noted


def test_a_generation_of_short_steps_blocks_a_loop_for_all_of_them(captured):
    torch = need_module("torch", "PyTorch")
    need_module("transformers", "transformers")
    model = captured.telemetry.instrument(tiny_gpt2())
    tokens = {"min_new_tokens": 40, "max_new_tokens": 40, "pad_token_id": 0}
    write = partial(model.generate, torch.ones(1, 4, dtype=torch.long), **tokens)

    async def handler():
        return findings_after(captured.telemetry, 5, write)

    assert "blocks_event_loop" in asyncio.run(handler())


def test_no_kv_cache(captured):
    torch = need_module("torch", "PyTorch")
    need_module("transformers", "transformers")
    model = captured.telemetry.instrument(tiny_gpt2())
    tokens = {"min_new_tokens": 6, "max_new_tokens": 6, "pad_token_id": 0}
    write = partial(model.generate, torch.ones(1, 100, dtype=torch.long), **tokens)
    assert "no_kv_cache" in findings_after(captured.telemetry, 5, partial(write, use_cache=False))
    assert "no_kv_cache" not in findings_after(captured.telemetry, 9, write)


@pytest.mark.once
def test_an_encode_is_judged_whole_and_its_padding_is_found(captured):
    library = need_module("sentence_transformers", "sentence-transformers")
    model = captured.telemetry.instrument(downloaded(library.SentenceTransformer, MINILM), name="m")
    model.max_seq_length, texts = 32, ["Hello."] * 3 + ["The harbour was quiet. " * 10]
    assert "padding" in findings_after(captured.telemetry, 20, lambda: model.encode(texts))
    captured.clear()
    model.encode([*texts[:3], texts[3] * 20_000])
    whole = captured.span("encode m").attributes
    # On a busy machine, it may truly have lost more by waiting for a core.
    assert whole["infer.slow.cause"] in ("processing", "cpu_wait")
    assert "preparing its input" in whole["infer.slow.explanation"]


@pytest.mark.parametrize(("when", "found"), [("before", True), ("after", False)])
def test_forked_session(tmp_path, when, found):
    path = dense_models.onnx_file(tmp_path, 512, 0)
    result = run_program("verdicts/preload_and_fork.py", path, when)
    assert ("forked_session" in result.stdout) == found
    assert ("has the finding forked_session" in result.stderr) == found


@pytest.mark.parametrize("format", ["table", "markdown", "csv", "html", "json"])
def test_a_finding_reaches_the_top_of_a_report_through_a_chrome_trace(configure, tmp_path, format):
    telemetry = configure(chrome_trace=tmp_path / "t.json")
    for _ in range(20):
        with telemetry.load("m"):
            pass
        with telemetry.run("m") as run, run.job(oi.Job("a")):
            pass
    telemetry.shutdown()
    text = analysis.render(analysis.analyze(tmp_path / "t.json"), format).rpartition("</style>")[2]
    assert text.index("Load the model once") < text.index("first_run")
