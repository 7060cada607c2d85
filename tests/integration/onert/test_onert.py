"""Sessions of the real onert."""

import gc
import json
import os
import re
import sys
import time
import weakref
from collections import Counter
from pathlib import Path

import pytest

import otel_infer as oi
from otel_infer import testing
from support import litert_models
from support.needs import need, need_module
from support.processes import ROOT, cli, error_line, python

if sys.version_info[:2] != (3, 11):
    pytest.skip("onert has wheels for Python 3.11 only", allow_module_level=True)

EXECUTORS = ["Linear", "Dataflow", "Parallel"]
DENSE = ["@0 FullyConnected", "@1 Tanh", "@2 FullyConnected", "@3 Tanh"]
SIZE, UNSIZED = "infer.operation.size", "infer.operation.size_unknown"
COUNTING_FROM_TWO = """\
infer branching
  @0 Comparison infer.backend=cpu
  @1 If infer.backend=builtin
    $1 subg infer.backend=onert
      $1 subg @0 While infer.backend=builtin
        $3 subg infer.backend=onert
          $3 subg @0 Comparison infer.backend=cpu
        $4 subg infer.backend=onert
          $4 subg @0 Add infer.backend=cpu
        $3 subg infer.backend=onert
          $3 subg @0 Comparison infer.backend=cpu"""


@pytest.fixture(autouse=True)
def onert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return need_module("onert", "onert")


@pytest.fixture
def hook(native):
    need(sys.platform == "linux", "Linux")
    return need_module("otel_infer._runtimes.onert._observer_hook", "a C++ compiler")


@pytest.fixture
def models():
    return need_module("support.onert_models", "NumPy")


@pytest.fixture
def make(onert, models, tmp_path):
    def session(name="dense", backends="cpu", **sizes):
        path = models.write(tmp_path / f"{name}.tflite", getattr(models, name)(**sizes))
        return onert.infer.session(path, backends)

    return session


@pytest.fixture
def adapter(onert, monkeypatch):
    """Its hook has yet to be tried."""
    from otel_infer._runtimes.onert import adapter

    monkeypatch.setattr(adapter.HOOK, "_statuses", {})
    monkeypatch.setattr(adapter.HOOK, "_warnings", set())
    return adapter


def array(values, type="float32"):
    return sys.modules["numpy"].array(values, type)


def rows(count=1, width=16):
    return [array([[0.5] * width] * count)]


def reshape_to(*shape):
    return [array([1, 2, 3, 4]), array(shape, "int32")]


def names(captured):
    return [span.name for span in captured.spans]


@pytest.mark.usefixtures("hook")
class TestConformance(testing.AdapterConformance):
    threads_share_a_model = False

    @pytest.fixture(autouse=True)
    def _models(self, make):
        self.make_model = lambda: make("reshaping")

    def call(self, model):
        return model.infer(reshape_to(2, 2))

    def call_wrongly(self, model):
        return model.infer(reshape_to(3, 3))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_bodies_nest_in_a_session_that_ran_before(hook, make, captured, monkeypatch, executor):
    monkeypatch.setenv("EXECUTOR", executor)
    session = make("branching")
    session.infer([array([5])])
    before = dict(os.environ)
    assert captured.telemetry.instrument(session).infer([array([2])])[0] == 3
    assert captured.tree("infer.backend") == COUNTING_FROM_TWO
    threads = {span.attributes["thread.id"] for span in captured.spans[1:]}
    assert (len(threads) > 1) == (executor == "Parallel")

    captured.clear()
    session.infer(inputs_array=[array([5])], measure=True)
    assert names(captured)[2:] == ["@1 If", "$2 subg", "$2 subg @0 ReLU"]
    assert captured.spans[0].attributes["infer.input.shapes"] == "[1]"
    del session
    assert (os.listdir(), os.environ) == (["branching.tflite"], before)  # noqa: PTH208


@pytest.mark.parametrize("executor", EXECUTORS)
def test_jobs_are_those_of_the_programs_own_trace(hook, make, monkeypatch, executor):
    make("branching"), make("dense")
    monkeypatch.setenv("EXECUTOR", executor)
    monkeypatch.setenv("TRACING_MODE", "1")
    monkeypatch.setenv("OP_BACKEND_FullyConnected", "ruy")
    # In a process of its own, since onert keeps one trace for a whole process.
    program = """
        import json, numpy, onert
        branching, dense = (onert.infer.session(f"{name}.tflite", "cpu;ruy")
                            for name in ("branching", "dense"))
        branching.infer([numpy.array([9])])

        from otel_infer import testing
        with testing.capture() as captured:
            captured.telemetry.instrument(branching).infer([numpy.array([-4])])
            captured.telemetry.instrument(dense).infer([numpy.ones((1, 16))])
        print(json.dumps([(span.name, span.attributes["infer.backend"])
                          for span in captured.spans if "@" in span.name]))
    """
    ours = json.loads(python(program).stdout)
    events = json.loads(Path("trace.chrome.json").read_text())["traceEvents"]
    begun = [one for one in events if one.get("ph") == "B" and one["name"].startswith("@")]
    theirs = Counter()
    for one in sorted(begun, key=lambda one: int(one["ts"]))[3:]:
        _, subgraph, backend = one["tid"].split(", ")
        theirs[f"{subgraph} {one['name']}".removeprefix("$0 subg "), backend] += 1
    assert Counter(map(tuple, ours)) == theirs
    assert (theirs["$4 subg @0 Add", "cpu"], theirs["@0 FullyConnected", "ruy"]) == (7, 1)


def test_sizes_are_given_only_for_the_compiled_shapes(hook, make, captured):
    session = captured.telemetry.instrument(make())
    for count, sizes in [(1, [1216, 128, 1152, 128]), (3, [None] * 4), (1, [1216, 128, 1152, 128])]:
        captured.clear()
        session.infer(rows(count))
        run, *jobs = (span.attributes for span in captured.spans)
        assert run["infer.input.shapes"] == f"[{count},16]"
        assert [job.get(SIZE) for job in jobs] == sizes
        assert [UNSIZED in job for job in jobs] == [count == 3] * 4
    shapes = jobs[0]["infer.input.shapes"], jobs[0]["infer.output.shapes"]
    assert shapes == ("[1,16], [16,16], [16]", "[1,16]")


def test_a_failure_marks_the_job_and_those_around_it(hook, make, captured):
    with pytest.raises(Exception, match="Inference execution failed"):
        captured.telemetry.instrument(make("reshaping")).infer(reshape_to(3, 3))
    assert re.sub(r"!\S+OnertError", "!", captured.tree(SIZE)).splitlines() == [
        "infer reshaping !",
        f"  @0 ReLU {SIZE}=32",
        "  @1 If !",
        "    $1 subg !",
        "      $1 subg @0 Reshape !",
    ]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_asynchronous_runs_keep_to_their_own_traces(hook, make, captured, monkeypatch, executor):
    monkeypatch.setenv("EXECUTOR", executor)
    sessions = [make(layers=layers) for layers in (1, 2, 3)]
    for session in sessions:
        session.infer(rows())
    for session in sessions[:2]:
        captured.telemetry.instrument(session)
    for step in ["run_async", "wait"] * 20 + ["run"]:
        for session in sessions:
            getattr(session, step)()
    sizes = Counter(Counter(span.context.trace_id for span in captured.spans).values())
    assert sizes == {1 + 2: 21, 1 + 4: 21}
    assert captured.spans[0].attributes["infer.input.shapes"] == "[1,16]"


@pytest.mark.parametrize("ratio", [0, 1])
def test_an_asynchronous_run_ends_before_a_late_wait(hook, make, ratio):
    session = make()
    session.infer(rows())
    with testing.capture(oi.Detail(ratio=ratio)) as captured:
        captured.telemetry.instrument(session)
        captured.telemetry._destinations.worker.start()
        before = set(Path("/proc/self/task").iterdir())
        session.run_async()
        while set(Path("/proc/self/task").iterdir()) - before:
            time.sleep(0.001)
        time.sleep(0.01)
        waited_at = time.time_ns()
        session.wait()
    assert len(captured.spans) == 1 + 4 * ratio
    assert captured.spans[0].end_time < waited_at


def test_a_subclass_has_a_run_for_each_inference_with_its_own_shapes(hook, onert, make, captured):
    plain, traced = make("branching"), captured.telemetry.instrument(make("reshaping"))

    class Cascade(onert.infer.session):
        def infer(self, count):
            plain.infer([array([0])])
            traced.infer(reshape_to(2, 2))
            super().infer(rows(count))

        def run(self, *counts):
            for count in counts:
                self.infer(count)

    make()
    captured.telemetry.instrument(Cascade("dense.tflite")).run(1, 3)
    runs = [span for span in captured.spans if not span.parent]
    assert [run.name for run in runs] == ["infer reshaping", "infer dense"] * 2
    assert [run.attributes["infer.input.shapes"] for run in runs[1::2]] == ["[1,16]", "[3,16]"]
    assert captured.tree().count("\n  ".join(["infer dense", *DENSE])) == 2


def test_a_mixins_method_is_not_hidden(onert, make, captured):
    class Serving:
        def run(self):
            return "served"

    make()
    session = type("Service", (onert.infer.session, Serving), {})("dense.tflite")
    assert (captured.telemetry.instrument(session).run(), captured.spans) == ("served", [])


@pytest.mark.parametrize("change", ["instrument", "uninstrument"])
def test_a_run_outlasts_a_change_of_instrumenting(hook, onert, make, captured, change):
    session = make()
    session.infer(rows())
    captured.telemetry.instrument(session).run_async()
    getattr(captured.telemetry, change)(session)
    session.wait()
    assert names(captured) == ["infer dense", *DENSE]
    assert (type(session) is onert.infer.session) == (change == "uninstrument")


def test_a_run_that_is_waited_for_behind_our_back_is_sent_at_the_next(hook, make, captured):
    session = make()
    session.infer(rows())
    captured.telemetry.instrument(session).run_async()
    session.session.wait()
    session.run_async()
    session.wait()
    assert names(captured) == ["infer dense", *DENSE] * 2


def started(make, captured):
    """A session whose asynchronous run has yet to be waited for."""
    session = make()
    session.infer(rows())
    captured.telemetry.instrument(session).run_async()
    return session


@pytest.mark.parametrize("method", ["run", "run_async"])
def test_a_refused_call_takes_nothing_from_the_run_under_way(
    hook, make, captured, monkeypatch, method
):
    session = started(make, captured)
    with monkeypatch.context() as under_way:
        under_way.setattr(hook, "ended_ns", lambda graphs: 0)
        with pytest.raises(Exception, match="INVALID_STATE"):
            getattr(session, method)()
    ended = list(captured.spans)
    captured.clear()
    session.wait()  # before any assertion, since onert aborts if nobody waits
    (refused,) = ended
    assert "under way" in refused.attributes["infer.jobs.missing"]
    assert names(captured) == ["infer dense", *DENSE]


@pytest.mark.parametrize("method", ["run", "run_async"])
def test_a_run_whose_end_was_not_seen_is_sent_once_the_next_is_accepted(
    hook, make, captured, monkeypatch, method
):
    session = started(make, captured)
    session.session.wait()
    monkeypatch.setattr(hook, "ended_ns", lambda graphs: 0)
    getattr(session, method)()
    if method == "run_async":
        session.wait()
    session.run()
    assert Counter(names(captured)) == {"infer dense": 3, **dict.fromkeys(DENSE, 2)}


def test_zero_code_mode_names_a_second_model_by_its_id_on_the_hub(
    hook, onert, models, captured, tmp_path
):
    from otel_infer._adapters import Options
    from otel_infer._runtimes.onert import adapter

    for folder in (tmp_path, tmp_path / "models--owner--name" / "snapshots" / "0a1b"):
        folder.mkdir(parents=True, exist_ok=True)
        session = onert.infer.session(models.write(folder / "model.tflite", models.dense()))
        adapter.instrument(captured.telemetry._host, session, Options(automatic=True))
        session.infer(rows())
    assert names(captured)[::5] == ["infer model", "infer owner/name/model"]


def test_a_replaced_native_session_has_its_own_jobs(hook, make, captured):
    session = captured.telemetry.instrument(make())
    for layers in (1, 2, 1):
        session.session = None
        session.session, session._prepared = make(layers=layers).session, False
        captured.clear()
        session.infer(rows())
        assert names(captured)[1:] == DENSE[: 2 * layers]
        assert captured.spans[1].attributes[SIZE] == (1152, 1216)[layers - 1]


def test_a_circle_file_and_a_package_name_their_runs(hook, onert, models, captured, tmp_path):
    file = models.write(tmp_path / "round.circle", models.dense())
    for path in (file, models.write_package(tmp_path / "packed.v2", models.dense())):
        captured.telemetry.instrument(onert.infer.session(path)).infer(rows())
    assert names(captured) == ["infer round", *DENSE, "infer packed.v2", *DENSE]


def test_onert_schedules_by_the_table_that_we_wrote(hook, make, models, configure, monkeypatch):
    telemetry = configure(exec_time="exec_time.json")
    for backend in ("cpu", "ruy"):
        monkeypatch.setenv("OP_BACKEND_FullyConnected", backend)
        telemetry.instrument(make("dense", "cpu;ruy", width=256)).infer(rows(width=256))
    monkeypatch.delenv("OP_BACKEND_FullyConnected")
    telemetry.instrument(make("of_the_trial")).infer([array([1]), array([1, 1], "int32")])
    assert telemetry.flush()
    ours = json.loads(Path("exec_time.json").read_text())
    assert ours["cpu"]["Dequantize"].keys() == {"1"}

    program = """
        import numpy, onert
        onert.infer.session("dense.tflite", "cpu;ruy").infer([numpy.ones((1, 256))])
    """
    log = python(program, env={"USE_SCHEDULER": "1", "ONERT_LOG_ENABLE": "1"}).stdout
    read = re.findall(r"exec_time of \(.+?\) (\w+) quant==0 on (\w+) is (\d+)", log)
    assert {(kind, backend, int(us)) for kind, backend, us in read if int(us) < 2**31 - 1} == {
        (kind, backend, us)
        for kind, backend in [("FullyConnected", "cpu"), ("FullyConnected", "ruy"), ("Tanh", "cpu")]
        for _, us in ours[backend][kind]["0"]
    }
    first = {backend: int(us) for _, backend, us in read[:2]}
    assert first[re.search(r"backend for FullyConnected is (\w+)", log)[1]] == min(first.values())

    # One pair answers for every size, so the sizes are compared with those that onert writes.
    Path("exec_time.json").unlink()
    profiling = {"PROFILING_MODE": "1", "USE_SCHEDULER": "1", "EXECUTOR": "Dataflow"}
    python(program.replace("cpu;ruy", "cpu"), env=profiling)
    theirs = json.loads(Path("exec_time.json").read_text())["cpu"]
    for kind in ("FullyConnected", "Tanh"):
        assert dict(theirs[kind]["0"]).keys() == dict(ours["cpu"][kind]["0"]).keys()


def test_a_larger_input_is_the_verdict(make, clock):
    session = make()

    class Timed(list):
        def __len__(self):
            clock.now += self[0].shape[0] * 1_000_000
            return 1

    with testing.capture(oi.Detail(keep_if_slow="auto")) as captured:
        captured.telemetry.instrument(session)
        for count in [1] * 60 + [32]:
            session.infer(Timed(rows(count)))
    runs = [span for span in captured.spans if span.name.startswith("infer ")]
    assert runs[-1].attributes["infer.slow.cause"] == "input_size"


def test_an_instrumented_session_is_freed_at_once(make, captured):
    gc.disable()
    try:
        session = captured.telemetry.instrument(make())
        session.infer(rows())
        alive = weakref.ref(session), weakref.ref(session.session)
        del session
        assert [one() for one in alive] == [None, None]
    finally:
        gc.enable()


def test_models_that_take_each_others_addresses_keep_their_names(hook, make, captured):
    cases = [("dense", rows(), DENSE[0]), ("branching", [array([5])], "@0 Comparison")]
    for name, inputs, first in cases * 40:
        captured.clear()
        captured.telemetry.instrument(make(name)).infer(inputs)
        assert (names(captured)[1], len(captured.spans)) == (first, 5)


def test_a_model_that_is_loaded_again_has_the_same_jobs(hook, make, captured):
    made = []
    for _ in range(2):
        captured.telemetry.instrument(make()).infer(rows())
        made.append(oi.Job._made)
    assert made[0] == made[1]


def test_a_forked_child_has_jobs(hook, make):
    make("branching")
    program = """
        import os, numpy, onert
        from otel_infer import testing
        session = onert.infer.session("branching.tflite")
        with testing.capture() as captured:
            captured.telemetry.instrument(session).infer([numpy.array([2])])
            captured.clear()
            if os.fork():
                raise SystemExit(os.wait()[1])
            session.infer([numpy.array([2])])
            print(captured.tree("infer.backend"))
    """
    assert python(program, env={"EXECUTOR": "Parallel"}).stdout.strip() == COUNTING_FROM_TWO


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("import os; os.abort()", "checking it crashed a trial process"),
        (('"cpu", 12,', '"cpu", 13,'), "the hook does not see the jobs that its model has"),
    ],
    ids=["crash", "jobs"],
)
def test_a_failed_trial_leaves_run_spans(hook, make, adapter, monkeypatch, caplog, fault, reason):
    script = fault if isinstance(fault, str) else adapter._TRIAL.read_text().replace(*fault)
    Path("trial.py").write_text(script)
    Path("trial.tflite").write_bytes(adapter._TRIAL.with_suffix(".tflite").read_bytes())
    monkeypatch.setattr(adapter, "_TRIAL", Path("trial.py").absolute())
    with testing.capture() as captured:
        for _ in range(2):
            captured.telemetry.instrument(make()).infer(rows())
    said = [span.attributes["infer.jobs.missing"] for span in captured.spans]
    assert said == [f"onert has no observer hook: {reason}"] * 2
    assert caplog.text.count(reason) == 1
    assert reason in adapter.HOOK.describe(True)


def test_the_trials_model_is_the_one_that_we_build(models, adapter, tmp_path):
    built = Path(models.write(tmp_path / "m.tflite", models.of_the_trial()))
    assert built.read_bytes() == adapter._TRIAL.with_suffix(".tflite").read_bytes()


@pytest.mark.once
def test_the_example_in_the_docs_runs(hook, models, tmp_path):
    models.write(tmp_path / "model.tflite", models.dense())
    (example,) = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/onert.md").read_text(), re.M | re.S
    )
    assert python(example).stderr == ""
    assert DENSE[0] in Path("trace.json").read_text()


@pytest.mark.once
class TestCommands:
    @pytest.mark.parametrize(
        ("variables", "reason"),
        [
            ({}, None),
            ({"OTEL_INFER_NATIVE_HOOKS": "false"}, "OTEL_INFER_NATIVE_HOOKS is false"),
            ({"OTEL_INFER_CORE": "python"}, "the hook needs the C core"),
        ],
    )
    def test_run_names_each_model(self, hook, models, http, tmp_path, variables, reason):
        for folder in "ab":
            (tmp_path / folder).mkdir()
            models.write(tmp_path / folder / "model.tflite", models.dense())
        Path("app.py").write_text(
            "import numpy, onert\n"
            "for folder in 'aba':\n"
            "    onert.infer.session(f'{folder}/model.tflite').infer([numpy.ones((1, 16))])\n"
        )
        variables = {**variables, "OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint}
        cli("run", sys.executable, "app.py", env=variables)
        runs = [span for span in http.spans if span.name.startswith("infer ")]
        assert Counter(run.name for run in runs) == {"infer model": 2, "infer b/model": 1}
        assert {run.attributes.get("infer.jobs.missing") for run in runs} == {
            reason and f"onert has no observer hook: {reason}"
        }
        assert {span.name for span in http.spans if "@" in span.name} == set(DENSE * (not reason))

    def test_doctor_says_that_the_hook_works(self, hook, http):
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint}
        assert "0.1.0, the observer hook works" in cli("doctor", env=variables, check=False).stdout

    @pytest.mark.parametrize("case", ["package", "quantized", "free dimension"])
    def test_profile_fills_the_exec_time_table(self, hook, models, tmp_path, case):
        given, (backend, kind, quantized, size) = {
            "package": (
                [models.write_package(tmp_path / "p", models.dense(1))],
                ("cpu", "FullyConnected", "0", 1152),
            ),
            "quantized": (
                [models.write(tmp_path / "q.circle", models.quantized()), "--provider=CPU"],
                ("cpu", "Add", "1", 24),
            ),
            "free dimension": (
                [
                    models.write(tmp_path / "f.tflite", models.dense(1, rows=-1)),
                    *("--runtime=onert", "--shape=input0=4,16"),
                ],
                ("cpu", "Tanh", "0", 512),
            ),
        }[case]
        assert kind in cli("profile", *given, "--runs=3", "--out=out").stdout
        table = json.loads(Path("out/exec_time.json").read_text())
        assert dict(table[backend][kind][quantized]).keys() == {size}

    def test_profile_says_which_signatures_it_leaves_out(self, models, tmp_path):
        from otel_infer._tools.profiling.loading import LoadOptions
        from otel_infer._tools.profiling.onert import load

        need_module("ai_edge_litert.schema_py_generated", "LiteRT")
        builder = litert_models.Builder()
        for key in ("encode", "decode"):
            graph = builder.graph(key)
            graph.returns(graph.node("NEG", [graph.input("x", [2])], graph.tensor("y", [2])))
            builder.signature(key, graph)
        Path("two.tflite").write_bytes(builder.finish())
        (note,) = load(LoadOptions(Path("two.tflite"), None, [], True)).notes
        assert note.endswith("the signature encode. The model also has decode.")
        package = Path(models.write_package(tmp_path / "p", models.branching()))
        assert load(LoadOptions(package, None, [], True)).notes == []

    def test_profile_refuses_in_one_line(self, models, tmp_path):
        whole = Path(models.write(tmp_path / "whole.circle", models.dense()))
        Path("cut.circle").write_bytes(whole.read_bytes()[:200])
        assert re.search(r"cannot load cut.circle: \w", error_line("profile", "cut.circle"))
        assert "has only cpu, ruy" in error_line("profile", whole, "--provider=npu")
        assert "--threads: onert" in error_line("profile", whole, "--threads=1")
        assert "'ElementwiseActivation'" in error_line("profile", whole, "--provider=ruy")

    def test_a_file_that_crashes_onert_is_an_error(self, models, tmp_path):
        package = Path(models.write_package(tmp_path / "two", models.dense()))
        manifest = {"models": ["model.circle"] * 2, "model-types": ["circle"] * 2}
        manifest |= {"pkg-inputs": ["0:0:0"], "pkg-outputs": ["1:0:0"]}
        manifest["model-connect"] = [{"from": "0:0:0", "to": ["1:0:0"]}]
        (package / "metadata" / "MANIFEST").write_text(json.dumps(manifest))
        for path in (package, models.write(tmp_path / "runs.circle", models.crashing())):
            assert "crashed a trial process" in error_line("profile", path)

    def test_a_model_that_loops_on_made_up_inputs_is_loaded(self, models, tmp_path):
        from otel_infer._tools.profiling.loading import LoadOptions
        from otel_infer._tools.profiling.onert import load

        path = Path(models.write(tmp_path / "endless.circle", models.endless()))
        (declared,) = load(LoadOptions(path, None, [], True)).inputs
        assert declared[:3] == ("input0", "float32", [1])
