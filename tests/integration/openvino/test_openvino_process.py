"""Getting the collector in place, going without it, and the commands. Each needs a new process."""

import json
import sys
import textwrap

import pytest

from support import openvino_models as models
from support.needs import need_download, need_module
from support.processes import cli, error_line, python

REPORT = """
from otel_infer import testing
with testing.capture() as captured:
    model = captured.telemetry.instrument(model)
    model()
    request = model.create_infer_request()
    request.start_async()
    request.wait()
print(captured.tree("infer.jobs.missing"))
"""
COMPILE = f"""
import sys, openvino
model = openvino.Core().compile_model(sys.argv[1], "CPU", {models.F32})
"""
CONFIGURE = "import otel_infer; otel_infer.configure()\n"
WITH_JOBS = "infer ranker\n  dense\n  softmax\n" * 2


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def collector(native):
    models.need_collector()


@pytest.fixture
def file(tmp_path):
    models.need_openvino().save_model(models.dense(), tmp_path / "ranker.xml", False)
    return tmp_path / "ranker.xml"


def assert_run_spans_only(result, why):
    lines = result.stdout.splitlines()
    assert len(lines) == 2
    assert all(line.startswith("infer ") and why in line for line in lines)
    assert result.stderr.count("will have no job spans") == 1


@pytest.mark.parametrize("first", ["", "import openvino; core = openvino.Core()\n"])
def test_configuring_before_the_first_compilation_is_enough(collector, file, first):
    result = python(first + CONFIGURE + COMPILE + REPORT, file)
    assert (result.stdout, result.stderr) == (WITH_JOBS, "")


@pytest.mark.once
def test_configuring_imports_no_openvino_and_no_child_sees_a_variable(collector):
    code = """
        import os, sys, otel_infer
        otel_infer.configure()
        assert "openvino" not in sys.modules
        import openvino
        from otel_infer._runtimes.openvino.origins import HOOK
        print(HOOK.describe(True), flush=True)
        os.system("env")
    """
    printed = python(code).stdout
    assert "collector works" in printed
    assert "PATH=" in printed
    assert "ITTNOTIFY" not in printed


def test_a_model_that_was_compiled_too_early_has_run_spans_that_say_so(collector, file):
    assert_run_spans_only(python(COMPILE + REPORT, file), "configure() before")


@pytest.mark.once
@pytest.mark.parametrize(
    ("variable", "value", "why"),
    [
        ("OTEL_INFER_NATIVE_HOOKS", "false", "OTEL_INFER_NATIVE_HOOKS is false"),
        ("OTEL_INFER_CORE", "python", "needs the C core"),
        ("INTEL_LIBITTNOTIFY64", "theirs.so", "INTEL_LIBITTNOTIFY64 is set"),
        ("OPENVINO_TRACE_DEPTH", "3", "OPENVINO_TRACE_DEPTH is set"),
    ],
)
def test_without_the_collector_runs_say_why(collector, file, variable, value, why):
    kept = f"import os; assert os.environ[{variable!r}] == {value!r}"
    result = python(CONFIGURE + COMPILE + REPORT + kept, file, env={variable: value})
    assert_run_spans_only(result, why)


@pytest.mark.once
def test_a_trial_that_crashes_leaves_the_plugin_alone(collector, file, tmp_path):
    (tmp_path / "trial.py").write_text("import os; os.kill(os.getpid(), 9)")
    swap = "import sys, otel_infer._runtimes.openvino.origins as a; a._TRIAL = sys.argv[2]\n"
    result = python(swap + CONFIGURE + COMPILE + REPORT, file, tmp_path / "trial.py")
    assert_run_spans_only(result, "crashed a trial process")


@pytest.mark.once
def test_a_forked_child_records_its_own_nodes(collector, file):
    fork = "import openvino, os, sys\nif os.fork(): sys.exit(os.wait()[1])\n"
    assert python(CONFIGURE + fork + COMPILE + REPORT, file).stdout == WITH_JOBS


@pytest.mark.once
def test_the_process_can_exit_with_requests_under_way(collector, file):
    code = """
        queue = openvino.AsyncInferQueue(otel_infer.configure().instrument(model), 4)
        for _ in range(50):
            queue.start_async()
    """
    assert python(CONFIGURE + COMPILE + textwrap.dedent(code), file).stderr == ""


@pytest.mark.once
def test_zero_code_mode_names_models_apart(collector, tmp_path):
    for folder in ("a", "b"):
        path = tmp_path / folder / "model.xml"
        models.need_openvino().save_model(models.dense(prefix=f"{folder} "), path)
    program = """
        import openvino
        config = {"INFERENCE_PRECISION_HINT": "f32"}
        for folder in "aba":
            model = openvino.compile_model(f"{folder}/model.xml", config=config)
            model.create_infer_request().get_compiled_model()()
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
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
def test_doctor_says_that_the_collector_works(collector):
    assert "the ITT collector works" in " ".join(cli("doctor", check=False).stdout.split())


@pytest.mark.once
def test_profile_takes_an_ir_file(collector, file):
    assert "FullyConnected" in cli("profile", file, "--runs", 3, "--threads", 1).stdout


@pytest.mark.once
def test_profile_takes_an_onnx_file(collector):
    minilm = need_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert "FullyConnected" in cli("profile", minilm, "--runtime", "openvino", "--runs", 3).stdout


@pytest.mark.once
def test_profile_sweeps_an_onnx_files_named_dimension_and_gives_sizes(collector, tmp_path):
    onnx = need_module("onnx", "onnx")
    make = onnx.helper
    x, y = (make.make_tensor_value_info(name, 1, ["rows", 2, "width"]) for name in "xy")
    graph = make.make_graph([make.make_node("Softmax", ["x"], ["y"])], "g" * 300, [x], [y])
    onnx.save(
        make.make_model(graph, opset_imports=[make.make_opsetid("", 17)]), tmp_path / "m.onnx"
    )
    options = ["--runtime=openvino", "--dim=width=4", "--sweep=rows=1,3", "--runs=2", "--out=."]
    said = cli("profile", "m.onnx", *options, cwd=tmp_path).stdout
    assert "compiled for the shapes of these inputs" in said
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
    from otel_infer._tools.profiling.loading import LoadOptions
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
    from otel_infer._tools.profiling.loading import LoadOptions
    from otel_infer._tools.profiling.openvino import load
    from otel_infer._util.errors import ModelError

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


def test_without_the_collector_a_run_that_is_found_late_gets_no_verdict(file):
    code = """
        import time
        from otel_infer import testing
        with testing.capture() as captured:
            request = captured.telemetry.instrument(model).create_infer_request()
            for _ in range(30):
                request.infer()
            request.start_async()
            time.sleep(1)
            request.wait()
        own = captured.spans[-1].attributes
        print(own["infer.time.estimated_end"], "infer.slow.cause" in own)
    """
    result = python(COMPILE + textwrap.dedent(code), file)
    assert result.stdout == "True False\n"
