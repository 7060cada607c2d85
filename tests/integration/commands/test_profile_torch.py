"""`otel-infer profile` on PyTorch models. Code planted in a model only writes the file `marker`."""

import io
import json
import pickle
import re
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import click
import numpy as np
import pytest

import otel_infer as oi
from otel_infer import analysis
from otel_infer._util.errors import ModelError
from support.needs import need, need_download, need_module
from support.pretrained import MINILM
from support.processes import PROGRAMS, run

pytestmark = pytest.mark.once

MARKER = Path("marker")
MARK = "open('marker', 'w').close()"
TRUST = "--trust-model-code"
PROGRAM = "models/model.json"
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


class Marks:
    def __reduce__(self):
        return exec, (MARK,)


@pytest.fixture(scope="module")
def torch():
    return need_module("torch", "PyTorch")


@pytest.fixture(scope="module")
def transformers(torch):
    return need_module("transformers", "transformers")


def inputs_in(printed):
    return re.findall(r"^Inputs of .*?: (.*)$", printed, re.M)


def executions_of(name):
    (model,) = analysis.analyze("otel-infer-out").models
    return sum(job.count for job in model.jobs if job.name == name)


def saved(transformers, class_name, folder="model", **settings):
    cls = getattr(transformers, class_name)
    model = cls(cls.config_class(**settings))
    model.save_pretrained(folder)
    return model


@pytest.fixture
def bert(transformers):
    return saved(transformers, "BertModel", vocab_size=50, max_position_embeddings=32, **SMALL)


def configure_model(**settings):
    file = Path("model/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def test_a_model_from_the_hub_has_modules_and_operators_as_jobs(
    transformers, native, http, profile
):
    need_download(MINILM, "model.safetensors")
    printed = profile(MINILM, "--dim", "sequence_length=16", "--otlp-endpoint", http.endpoint)
    assert inputs_in(printed) == ["input_ids int64[1, 16], attention_mask int64[1, 16]"]
    assert "A run is one forward pass of BertModel." in printed
    assert [span.name for span in http.spans].count(f"infer {MINILM}") == 2
    names = {span.span_id: span.name for span in http.spans}
    pairs = {(names.get(span.parent_id), span.name) for span in http.spans}
    assert ("encoder.layer.5.output.dense", "aten::linear") in pairs


@pytest.mark.parametrize(
    ("kind", "settings", "inputs"),
    [
        (
            "GPT2LMHeadModel",
            {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 10},
            "input_ids int64[1, 8], attention_mask int64[1, 8]",
        ),
        (
            "T5ForConditionalGeneration",
            {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2},
            "input_ids int64[1, 128], attention_mask int64[1, 128], decoder_input_ids int64[1, 1]",
        ),
        (
            "ViTForImageClassification",
            {**SMALL, "image_size": 32, "num_channels": 1},
            "pixel_values float32[1, 1, 32, 32]",
        ),
        (
            "WhisperForConditionalGeneration",
            {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 9},
            "input_features float32[1, 80, 18], decoder_input_ids int64[1, 1]",
        ),
        (
            "Wav2Vec2ForCTC",
            {**SMALL, "conv_dim": [4] * 7, "num_conv_pos_embedding_groups": 2},
            "input_values float32[1, 16000]",
        ),
        (
            "CLIPModel",
            {"text_config": SMALL, "vision_config": {**SMALL, "image_size": 32}},
            "input_ids int64[1, 75], pixel_values float32[1, 3, 32, 32], "
            "attention_mask int64[1, 75]",
        ),
    ],
)
def test_inputs_come_from_the_configuration(transformers, profile, kind, settings, inputs):
    model = saved(transformers, kind, "model-v1.5", **settings)
    printed = profile("model-v1.5")
    assert inputs_in(printed) == [inputs]
    assert "model-v1.5: 2 runs" in printed
    assert ("not a generation" in printed) == model.can_generate()


def test_a_sweep_keeps_within_the_models_positions(bert, profile):
    printed = profile("model", "--sweep", "sequence_length=4,32", "--dim", "batch_size=3")
    assert [line.split(", a")[0] for line in inputs_in(printed)] == [
        "input_ids int64[3, 4]",
        "input_ids int64[3, 32]",
    ]
    assert re.search(r"^ +32 .* #+$", printed, re.M)
    with pytest.raises(oi.ConfigurationError, match="length is 33; the model takes 1 to 32"):
        profile("model", "--sweep", "sequence_length=4,33")


def test_runs_are_in_inference_mode_with_the_threads_and_values_given(
    torch, bert, profile, monkeypatch
):
    forward, seen, threads = type(bert.embeddings).forward, [], torch.get_num_threads()

    def watched(self, **given):
        state = torch.is_inference_mode_enabled(), self.training, torch.get_num_threads()
        seen.append((*state, given["input_ids"].tolist(), given["token_type_ids"].tolist()))
        return forward(self, **given)

    monkeypatch.setattr(type(bert.embeddings), "forward", watched)
    np.save("ids.npy", [[5, 6]])
    given = ("--input", "input_ids=ids.npy", "--shape", "token_type_ids=1,2")
    try:
        profile("model", "--threads", 3, *given)
    finally:
        torch.set_num_threads(threads)
    assert seen == [(True, False, 3, [[5, 6]], [[0, 0]])] * 3


def test_an_images_size_is_asked_for_unless_its_processor_gives_it(torch, transformers, profile):
    model = saved(transformers, "ResNetModel", hidden_sizes=[8], depths=[1], embedding_size=8)
    model.to(torch.bfloat16).save_pretrained("model")
    with pytest.raises(oi.ConfigurationError, match="pass --dim height=N --dim width=N"):
        profile("model")
    Path("model/preprocessor_config.json").write_text('{"size": {"shortest_edge": 20}}')
    assert inputs_in(profile("model", "--dim", "width=9")) == ["pixel_values bfloat16[1, 3, 20, 9]"]


def test_an_input_that_cannot_be_told_is_asked_for(transformers, profile):
    saved(transformers, "PatchTSTModel", d_model=8, num_hidden_layers=1)
    with pytest.raises(oi.ConfigurationError, match=r"past_values=FILE\.npy or --shape past_val"):
        profile("model")
    printed = profile("model", "--shape", "past_values=2,32,1")
    assert inputs_in(printed) == ["past_values float32[2, 32, 1]"]


@pytest.mark.parametrize(
    "arguments",
    ["modle", "a/b/c", "./a", "/a/b", "a/m.onnx", "a/m.PT2", "here/m", "a/b --runtime litert"],
)
def test_a_mistyped_path_is_not_looked_up(profile, arguments):
    Path("here").mkdir()
    with pytest.raises(click.BadParameter, match=f"'{arguments.split()[0]}' does not exist"):
        profile(*arguments.split())


def test_an_id_that_the_hub_lacks_is_also_said_not_to_exist(transformers, profile, monkeypatch):
    def unreachable(*_):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    for model in (["owner/m"], ["m", "--runtime", "pytorch"]):
        with pytest.raises(oi.ConfigurationError, match=r"m does not exist here, .*: no route"):
            profile(*model)


def test_a_device_that_is_not_there_is_refused(bert, profile):
    with pytest.raises(oi.ConfigurationError, match="tpu: PyTorch takes cpu, cuda or cuda:N"):
        profile("model", "--provider", "tpu")
    with pytest.raises(oi.ConfigurationError, match="cuda:99: PyTorch finds only cpu"):
        profile("model", "--provider", "cuda:99")
    assert "2 runs" in profile("model", "--provider", "cuda:99", "--provider", "CPU")


def plant_classes(transformers, monkeypatch, model_type):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(Path.cwd()))
    monkeypatch.syspath_prepend(Path.cwd())
    shutil.copy(PROGRAMS / "commands" / "modeling_own.py", "model/own.py")
    classes = {"AutoConfig": "own.Settings", "AutoModel": "own.Own"}
    configure_model(model_type=model_type, auto_map=classes, architectures=["Own"])


def test_a_models_own_classes_need_trust(transformers, bert, profile, monkeypatch):
    plant_classes(transformers, monkeypatch, "bert")
    Path("model/custom_generate").mkdir()
    Path("model/custom_generate/generate.py").write_text(MARK)
    assert "own classes are unused" in profile("model")
    configure_model(architectures=["BertLMHeadModel"], is_decoder=True)
    assert "forward pass of BertLMHeadModel" in profile("model")
    plant_classes(transformers, monkeypatch, "own")
    with pytest.raises(oi.ConfigurationError, match=f"its own Python files.*{TRUST}"):
        profile("model")
    assert not MARKER.exists()
    assert "forward pass of Own" in profile("model", TRUST)
    assert MARKER.exists()


def test_a_checkpoint_of_more_than_tensors_is_refused(torch, bert, profile, monkeypatch):
    Path("model/model.safetensors").unlink()
    torch.save(weights := bert.state_dict(), "model/pytorch_model.bin")
    assert "2 runs" in profile("model")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.5.1"))
        with pytest.raises(oi.ConfigurationError, match=r"PyTorch is before 2\.6"):
            profile("model")
    weights._metadata = Marks()
    torch.save(weights, "model/pytorch_model.bin")
    with pytest.raises(ModelError, match="a pickle of more than tensors"):
        profile("model")
    assert not MARKER.exists()
    torch.load("model/pytorch_model.bin", weights_only=False)
    assert MARKER.exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"_attn_implementation_internal": "owner/kernel"},
        {"text_config": {"attn_implementation": {"": "owner/kernel"}}},
        {"detector": {"trust_remote_code": True}},
        {"configuration_files": ["config.4.0.0.json"]},
    ],
)
def test_a_configuration_cannot_ask_for_code(bert, profile, monkeypatch, settings):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # should the check fail
    configure_model(**settings)
    with pytest.raises(oi.ConfigurationError, match=rf"its config\.json .*{TRUST}"):
        profile("model")


@pytest.fixture(scope="module")
def exported(torch, tmp_path_factory):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.offset = torch.nn.Linear(4, 4), torch.ones(4)

        def forward(self, x, more, *, scale):
            z = torch.einsum("ab,cb->ac", self.linear(x) + self.offset, more["y"].float())
            return {"z": z.masked_fill(z > scale, float("-inf")), "places": x.nonzero()}

    batch = torch.export.Dim("batch", min=3, max=64)
    examples = torch.ones(5, 4), {"y": torch.ones(10, 4, dtype=torch.bfloat16)}
    shapes = {"x": {0: batch}, "more": {"y": {0: 2 * batch}}, "scale": None}
    program = torch.export.export(Model(), examples, {"scale": 3}, dynamic_shapes=shapes)
    torch.export.save(program, path := tmp_path_factory.mktemp("exported") / "m.pt2")
    return path


@pytest.mark.parametrize("trust", [[], [TRUST]])
def test_an_exported_program_names_its_dimensions(exported, profile, native, trust):
    printed = profile(exported, *trust)
    assert inputs_in(printed) == ["x float32[5, 4], more_y bfloat16[10, 4]"]
    assert executions_of("aten::einsum") == 2
    (name,) = re.findall(r"takes x\[(\w+), 4\], more_y\[2\*\1, 4\], where \1 is 3 to 64", printed)
    swept = inputs_in(profile(exported, *trust, "--sweep", f"{name}=3,64"))
    assert swept[1] == "x float32[64, 4], more_y bfloat16[128, 4]"
    with pytest.raises(oi.ConfigurationError, match=f"{name} is 2; the model takes 3 to 64"):
        profile(exported, *trust, "--shape", "x=2,4")


def rewritten(path, change):
    """`change` gets the archive's files by name, with those of JSON parsed."""
    with zipfile.ZipFile(path) as source:
        files = {name.partition("/")[2]: source.read(name) for name in source.namelist()}
    files |= {name: json.loads(data) for name, data in files.items() if name.endswith(".json")}
    change(files)
    with zipfile.ZipFile("changed.pt2", "w") as copy:
        for name, data in files.items():
            copy.writestr(f"m/{name}", data if isinstance(data, bytes) else json.dumps(data))
    return "changed.pt2"


def marking_pickle():
    need_module("torch", "PyTorch").save(Marks(), buffer := io.BytesIO())
    return buffer.getvalue()


def graph_of(files):
    return files[PROGRAM]["graph_module"]["graph"]


def pickled_weight(files):
    weight = files["data/weights/model_weights_config.json"]["config"]["linear.bias"]
    weight["use_pickle"] = True
    files[f"data/weights/{weight['path_name']}"] = marking_pickle()


def pickled_object(files):
    files["data/constants/model_constants_config.json"]["config"]["offset"].update(
        path_name="opaque_obj_0"
    )
    files["data/constants/opaque_obj_0"] = pickle.dumps(Marks()).ljust(400)


def older_weights(files):
    del files["data/weights/model_weights_config.json"]
    files["data/weights/model.pt"] = marking_pickle()


def size(text):
    def plant(files):
        graph_of(files)["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = text

    return plant


def call(target):
    def plant(files):
        node = {"target": target, "inputs": [], "outputs": [], "metadata": {}}
        graph_of(files)["nodes"].insert(0, node)

    return plant


def parameter_name(files):
    name = f'linear.bias") if {MARK.replace(".close()", "")} else ("'
    files.update(
        json.loads(json.dumps(parsed(files)).replace("linear.bias", json.dumps(name)[1:-1]))
    )


def parsed(files):
    return {name: data for name, data in files.items() if name.endswith(".json")}


def examples(files):
    files["data/sample_inputs/model.pt"] = marking_pickle()


def both_kinds_of_weights(files):
    files["data/weights/model.pt"] = marking_pickle()


def guard(files):
    files[PROGRAM]["guards_code"] = [f"{MARK} is None"]


def layout(files):
    Path("marking.py").write_text(MARK)
    context = json.dumps([{"__enum__": True, "fqn": "marking:A", "name": "B"}])
    spec = {"type": "builtins.dict", "context": context, "children_spec": []}
    entry = files[PROGRAM]["graph_module"]["module_call_graph"][0]
    entry["signature"]["out_spec"] = json.dumps([1, spec])


def assert_that_trust_runs_it(profile, file):
    """Otherwise the test would pass without any check. The file need not work afterwards."""
    assert not MARKER.exists()
    with suppress(ModelError):
        profile(file, TRUST)
    assert MARKER.exists()


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (pickled_weight, "'linear.bias' among its weights is a pickle"),
        (pickled_object, "'offset' among its constants is a pickle"),
        (older_weights, "its weights are a pickle"),
        (size(MARK), "not plain arithmetic"),
        (size(f'Max("{MARK}", 1)'), "not plain arithmetic"),
        (parameter_name, "would become Python source"),
    ],
)
def test_code_in_a_program_is_refused(exported, profile, plant, cause):
    file = rewritten(exported, plant)
    with pytest.raises(oi.ConfigurationError, match=f"{cause}.*{TRUST}"):
        profile(file)
    assert_that_trust_runs_it(profile, file)


@pytest.mark.parametrize("plant", [examples, both_kinds_of_weights, guard, layout])
def test_code_that_a_run_does_not_need_is_left_out(exported, profile, monkeypatch, plant):
    monkeypatch.syspath_prepend(Path.cwd())
    printed = profile(file := rewritten(exported, plant))
    assert "2 runs" in printed
    assert plant is not guard or "sizes are checked only against their ranges" in printed
    assert_that_trust_runs_it(profile, file)


@pytest.mark.parametrize(
    "name", ["ops.aten.from_file.default", "ops.aten.save.default", "ops.load_library", "os.mkdir"]
)
def test_operators_that_touch_files_are_refused(exported, profile, name):
    with pytest.raises(oi.ConfigurationError, match=f"{name}', which is not known to be harmless"):
        profile(rewritten(exported, call(f"torch.{name}")))


def test_text_cannot_hide_in_a_field_of_the_wrong_type(exported, profile):
    with pytest.raises(oi.ConfigurationError, match="expr_str that is not text"):
        profile(rewritten(exported, size({"nodes": {"as_string": MARK}})))


def test_a_file_that_is_newer_than_pytorch_says_so(torch, exported, profile, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.5.1"))
    with pytest.raises(ModelError, match=r"it needs PyTorch 2\.9 or later"):
        profile(exported)


def test_a_compiled_package_is_not_loaded(exported, profile):
    file = rewritten(exported, lambda files: files.update({"data/aotinductor/model/m.so": b""}))
    with pytest.raises(oi.ConfigurationError, match="is an AOTInductor package"):
        profile(file)


def test_a_damaged_file_is_named(torch, exported, profile):
    Path("cut.pt2").write_bytes(exported.read_bytes()[:999])
    torch.save({}, "weights.pt2")
    for file in ("cut.pt2", "weights.pt2"):
        with pytest.raises(ModelError, match=rf"{file}: it is not a file that torch\.export\.save"):
            profile(file)
    with pytest.raises(ModelError, match="it lacks data/weights/weight_0"):
        profile(rewritten(exported, lambda files: files.pop("data/weights/weight_0")))


def test_a_library_gives_a_program_its_operators(torch, exported, profile, native):
    need(shutil.which("c++"), "a C++ compiler")
    home = Path(torch.__file__).parent
    shutil.copy(PROGRAMS / "commands" / "torch_operators.cc", "same.cpp")
    flags = ("-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib")
    run("c++", *flags, "same.cpp", "-ltorch_cpu", "-o", "same.so")

    def use_it(files):
        node = next(n for n in graph_of(files)["nodes"] if "masked_fill" in n["target"])
        node.update(target="torch.ops.profiled.same.default", inputs=node["inputs"][:1])

    file = rewritten(exported, use_it)
    with pytest.raises(oi.ConfigurationError, match=r"calls profiled::same, .* --custom-ops"):
        profile(file)
    with pytest.raises(oi.ConfigurationError, match=r"--custom-ops: cannot load same\.cpp: .*ELF"):
        profile(file, "--custom-ops", "same.cpp")
    profile(file, "--custom-ops", "same.so")
    assert executions_of("profiled::same") == 2
