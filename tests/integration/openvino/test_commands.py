"""`otel-infer run`, `doctor` and `profile` with OpenVINO."""

import json
import sys

import pytest

from otel_infer import analysis
from otel_infer._runtimes import versions
from otel_infer._tools.profiling.loading import LoadOptions
from otel_infer._util.errors import ModelError
from support import openvino_models as models
from support.needs import need_download, need_module
from support.processes import PROGRAMS, cli, error_line


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.once
def test_zero_code_mode_names_models_apart(ov, tmp_path):
    for folder in ("a", "b"):
        path = tmp_path / folder / "model.xml"
        models.need_openvino().save_model(models.dense(prefix=f"{folder} "), path)
    files = [f"{folder}/model.xml" for folder in "aba"]
    command = [sys.executable, PROGRAMS / "openvino" / "infer.py", *files]
    cli("run", *command, cwd=tmp_path, env={"OTEL_INFER_CHROME_TRACE": "trace.json"})
    events = json.loads((tmp_path / "trace.json").read_text())
    events = events["traceEvents"] if isinstance(events, dict) else events
    names = [event["name"] for event in events if event["ph"] in "BX"]
    assert sorted(name for name in names if name.startswith("infer")) == [
        "infer b/model",
        "infer model",
        "infer model",
    ]
    assert {"a softmax", "b softmax"} <= set(names)


@pytest.mark.once
def test_doctor_says_that_the_collector_works(ov):
    assert "the ITT collector works" in " ".join(cli("doctor", check=False).stdout.split())


@pytest.mark.once
def test_profile_takes_an_ir_file(ov, file):
    cli("profile", file, "--runs", 3, "--threads", 1)
    (model,) = analysis.compare("otel-infer-out", "otel-infer-out").models
    assert "FullyConnected" in [change.name for change in model.operation_types]
    version = versions.of_files(file, file.with_suffix(".bin"))
    assert analysis.SetupRow("model version", version, version) in model.setup


@pytest.mark.once
def test_profile_takes_an_onnx_file(ov):
    minilm = need_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert "FullyConnected" in cli("profile", minilm, "--runtime", "openvino", "--runs", 3).stdout


@pytest.mark.once
def test_profile_sweeps_an_onnx_files_named_dimension_and_gives_sizes(ov, tmp_path):
    onnx = need_module("onnx", "onnx")
    make = onnx.helper
    x, y = (make.make_tensor_value_info(name, 1, ["rows", 2, "width"]) for name in "xy")
    graph = make.make_graph([make.make_node("Softmax", ["x"], ["y"])], "g" * 300, [x], [y])
    onnx.save(
        make.make_model(graph, opset_imports=[make.make_opsetid("", 17)]), tmp_path / "m.onnx"
    )
    options = ["--runtime=openvino", "--dim=width=4", "--sweep=rows=1,3", "--runs=2", "--out=."]
    printed = cli("profile", "m.onnx", *options, cwd=tmp_path).stdout
    assert "compiled for the shapes of these inputs" in printed
    table = json.loads((tmp_path / "exec_time.json").read_text())
    # The command leaves the precision to the processor, so each end has 2 or 4 bytes a number.
    sizes = [size for size, _ in table["cpu"]["Softmax"]["0"]]
    assert sizes in ([64, 192], [48, 144], [32, 96])
    assert "infer m (rows=3)" in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize(("declared", "warned"), [([(1, 4), 8], False), ([-1, -1], True)])
def test_shapes_that_a_dynamic_model_cannot_take_fail_as_it_runs(
    tmp_path, caplog, declared, warned
):
    models.need_openvino()
    from otel_infer._tools.profiling.openvino import load

    model = models.dense((-1, 8))
    model.reshape({"x": declared})
    models.need_openvino().save_model(model, tmp_path / "m.xml")
    loaded = load(LoadOptions(tmp_path / "m.xml", None, (), True))
    run = loaded.bind({"x": models.ones(5, 3 if warned else 8)})
    assert ("measured as a dynamic one" in caplog.text) == warned
    with pytest.raises(RuntimeError):
        run()


@pytest.mark.once
def test_profile_refuses_a_device_that_is_not_there(file):
    assert "has only CPU" in error_line("profile", file, "--provider", "abacus")


@pytest.mark.parametrize("damage", ["empty", "cut", "text", "no weights", "cut weights", "onnx"])
def test_a_broken_file_is_refused_with_its_cause(file, damage):
    from otel_infer._tools.profiling.openvino import load

    weights, whole = file.with_suffix(".bin"), file.read_bytes()
    if damage == "no weights":
        weights.unlink()
    elif damage == "cut weights":
        weights.write_bytes(weights.read_bytes()[:10])
    else:
        file = file.with_suffix(".onnx") if damage == "onnx" else file
        file.write_bytes({"empty": b"", "cut": whole[:400]}.get(damage, b"no model"))
    with pytest.raises(ModelError, match=r"cannot load .*ranker\.\w+: .{10}"):
        load(LoadOptions(file, None, (), True))
