"""The example of a C++ runtime: built against the header, found by its entry point, and traced."""

import importlib
import math
import shutil
import sys
import threading

import pytest

from otel_infer import testing
from otel_infer._adapters.registry import registry
from support.needs import need
from support.processes import PROGRAMS, ROOT, cli, run, run_program
from support.spans import tree

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the header's table is for Linux")
VALUES = [n / 256 for n in range(256)]
LAYERS = [line for n in range(3) for line in (f"  dense{n}", *[f"    dense{n}/shard"] * 4)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    need(shutil.which("c++"), "a C++ compiler")
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "examples" / "native_runtime", source, dirs_exist_ok=True)
    options = "--no-build-isolation", "--no-index", "--target", target
    flags = {"CXXFLAGS": "-O0 -Wall -Wextra -Werror"}
    run(sys.executable, "-m", "pip", "install", *options, source, env=flags)
    return target


@pytest.fixture
def tinyrt(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    registry.cache_clear()
    yield importlib.import_module("tinyrt")
    registry.cache_clear()


class TestConformance(testing.AdapterConformance):
    @pytest.fixture(autouse=True)
    def _runtime(self, native, tinyrt):
        self.make_model = tinyrt.Model

    def call(self, model):
        return model(VALUES)

    def call_wrongly(self, model):
        return model([math.nan] * 256)


def test_its_pools_jobs_lie_beneath_the_callers_and_the_request(native, tinyrt, captured):
    model = captured.telemetry.instrument(tinyrt.Model())
    with captured.tracer.start_as_current_span("POST /predict"):
        model(VALUES)
    assert captured.tree().splitlines() == [
        "POST /predict",
        *(f"  {line}" for line in ("infer perceptron", *LAYERS)),
    ]
    assert captured.span("infer perceptron").attributes["infer.input.shapes"] == "[256]"
    layer = captured.span("dense1").attributes
    assert layer["infer.operation.type"] == "MatMul+ReLU"
    assert layer["infer.operation.sizes"] == (258 * 1024, 2048)
    assert layer["thread.id"] == threading.get_native_id()
    shards = [span.attributes for span in captured.spans if span.name.endswith("shard")]
    assert all(shard["infer.operation.size_unknown"] for shard in shards)
    assert threading.get_native_id() not in {shard["thread.id"] for shard in shards}


def test_a_failure_marks_the_jobs_that_it_came_through(native, tinyrt, captured):
    with pytest.raises(ValueError, match="not a number"):
        captured.telemetry.instrument(tinyrt.Model())([math.nan] * 256)
    assert captured.tree().splitlines() == [
        f"{line} !ValueError" for line in ("infer perceptron", *LAYERS[:5])
    ]


def test_it_is_traced_with_no_code_and_doctor_lists_it(native, site, http):
    program = PROGRAMS / "core" / "call_tinyrt.py"
    env = {"PYTHONPATH": str(site)}
    cli("run", "--otlp-endpoint", http.endpoint, "--", sys.executable, program, env=env)
    assert tree(http.spans) == ["infer perceptron", *LAYERS]
    assert "has an adapter from tinyrt 1.0\n" in cli("doctor", env=env, check=False).stdout


def test_it_links_to_nothing_of_ours_and_runs_without_us(site):
    (library,) = site.glob("tinyrt/*.so")
    assert "otel_infer" not in run("nm", "--dynamic", library).stdout
    result = run_program("core/call_tinyrt.py", env={"PYTHONPATH": str(site)})
    assert result.stdout == "256 outputs, otel_infer loaded: False\n"


def test_without_the_c_core_its_runs_say_why_they_have_no_jobs(site):
    env = {"PYTHONPATH": str(site), "OTEL_INFER_CORE": "python"}
    output = run_program("core/trace_tinyrt.py", env=env).stdout
    assert output.startswith("infer perceptron infer.jobs.missing=tinyrt could not connect")
    assert output.count("\n") == 1
