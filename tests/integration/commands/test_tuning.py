"""`profile --tune` and `--sweep threads`, and what `profile` says of a busy machine."""

import json
import os
import re
from pathlib import Path

import click
import psutil
import pytest

import otel_infer as oi
from otel_infer._setup.telemetry import Telemetry
from otel_infer._tools.profiling import contention
from otel_infer._tools.profiling.loading import LoadOptions
from otel_infer._tools.tuning import search, variants
from otel_infer._tools.tuning.results import Timing
from otel_infer._tools.tuning.variants import Variant
from support import dense_models, litert_models
from support.needs import need_module
from support.processes import python

# What a user has around the lines that are advised.
SCRIPT = """
import sys, numpy, onnxruntime
feeds = {"x": numpy.ones((1, 64), "f"), "attention_mask": numpy.ones((4, 32), "i")}
path, expected = sys.argv[1], onnxruntime.InferenceSession(sys.argv[1]).run(None, feeds)[0]
for code in sys.argv[2:]:
    names = {"path": path, "onnxruntime": onnxruntime, "options": onnxruntime.SessionOptions()}
    exec(code, names)
    if "compiled" in names:
        actual = names["compiled"](feeds)[0]
    else:
        session = names.get("session") or onnxruntime.InferenceSession(path, names["options"])
        actual = session.run(None, feeds)[0]
    print(abs(actual - expected).max() / abs(expected).max())
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "models").mkdir()
    return dense_models.onnx_file(tmp_path / "models", 64, 0)


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(search, "_TURN_SECONDS", 0)
    monkeypatch.setattr(search, "_ROUNDS", 1)
    monkeypatch.setattr(search, "_CONFIRMATIONS", 0)
    monkeypatch.setattr(variants, "_thread_counts", lambda: [1])


def only(monkeypatch, *tried):
    monkeypatch.setattr(variants, "candidates", lambda *_: list(tried))


def planted(monkeypatch, lines):
    """Put a line at the start of the program of each variant that has that many threads."""
    program = variants.program

    def with_fault(variant, *rest):
        return [lines.get(variant.threads, ""), *program(variant, *rest)]

    monkeypatch.setattr(variants, "program", with_fault)


def tried():
    result = json.loads(Path("otel-infer-out/tuning.json").read_text())
    return {variant["title"]: variant for variant in result["variants"]}


@pytest.mark.once
def test_every_variant_is_measured_and_its_lines_run(model, profile):
    need_module("openvino", "OpenVINO")
    (beside := model.with_name(f"{model.stem}-inferred.onnx")).write_text("a user's")
    before = {file: file.read_bytes() for file in (model, beside)}
    printed = profile(model, "--tune", "--time-limit=3600")
    assert {file: file.read_bytes() for file in model.parent.iterdir()} == before
    assert sorted(path.name for path in Path().iterdir()) == ["models", "otel-infer-out"]

    found = tried()
    titles = {"int8 quantisation", "OpenVINO, float32", "1 thread", "no spinning"}
    assert "OpenVINO" not in found, "its precision is always said"
    assert [one for one in found.values() if one["verdict"] == "failed"] == []
    assert found["no spinning"]["difference"] < 1e-4 < found["int8 quantisation"]["difference"]
    page = Path("otel-infer-out/report.html").read_text()
    for title in titles:
        assert re.search(rf"^{title} .* \d+\.\d\d× ", printed, re.M)
        assert title in page
    assert re.search(r"^Tuning 1 of \d: int8 quantisation, \d+ s left$", printed, re.M)

    programs = ["\n".join(one["code"]) for one in found.values()]
    errors = map(float, python(SCRIPT, model, *programs).stdout.split())
    for one, error in zip(found.values(), errors, strict=True):
        assert error < (1e-3 if one["difference"] < 1e-4 else 0.5), one


@pytest.mark.once
def test_a_variant_that_fails_or_crashes_does_not_end_the_rest(model, profile, monkeypatch):
    only(monkeypatch, *(Variant("onnxruntime", threads=count) for count in (2, 3, 1)))
    planted(monkeypatch, {2: "import os; os.kill(os.getpid(), 9)", 3: "1 / 0"})
    printed = profile(model, "--tune", "--time-limit=3600")
    assert "2 threads failed: it crashed (Killed" in printed
    assert "3 threads failed: division by zero" in printed
    assert tried()["1 thread"]["speedup"] > 0


@pytest.mark.once
def test_a_faster_variant_is_measured_again_and_advised(model, profile, monkeypatch):
    only(monkeypatch, Variant("onnxruntime", threads=1))
    take_turn, turns = search._Worker.take_turn, []

    def planted_times(worker, deadline):
        take_turn(worker, deadline)
        turns.append(worker)
        # The model as given is in the first two processes, and the variant is in the later ones.
        return Timing([4e6, 4e6, 2e6, 1e6][len(set(turns[: turns.index(worker)]))], 1)

    monkeypatch.setattr(search._Worker, "take_turn", planted_times)
    monkeypatch.setattr(search, "_CONFIRMATIONS", 1)
    conclusion = profile(model, "--tune", "--time-limit=3600").partition("Conclusion")[2]
    assert "1 thread: 3.00× as fast\n  1.50 ms against 4.00 ms." in conclusion
    assert "\n  options.intra_op_num_threads = 1\n" in conclusion


@pytest.mark.once
def test_the_time_limit_ends_a_load_that_hangs(model, profile, monkeypatch):
    planted(monkeypatch, {None: "import signal, time; signal.alarm(0); time.sleep(3600)"})
    before = psutil.Process().children()
    printed = profile(model, "--tune", "--time-limit=1")
    assert "it ran out of time (see --time-limit)" in printed
    assert "No variant could be measured." in printed
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.once
def test_litert_is_tuned_and_compared_with_onert(profile, monkeypatch):
    need_module("ai_edge_litert", "LiteRT")
    need_module("onert", "onert")
    Path("m.tflite").write_bytes(litert_models.mobilenet(32, 0.25))
    profile("m.tflite", "--tune", "--provider=cpu", "--threads=1", "--time-limit=3600")
    found = tried()
    assert found["XNNPACK"]["code"] == ["interpreter = Interpreter(path, num_threads=1)"]
    assert max(found["XNNPACK"]["difference"], found["onert"]["difference"]) < 1e-3


@pytest.mark.once
def test_the_lines_for_pytorch_run(monkeypatch):
    torch = need_module("torch", "PyTorch")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    options, x = LoadOptions(Path("owner/model"), None, (), True), torch.ones(1, 8)
    threads, _ = torch.get_num_threads(), torch.manual_seed(0)
    for variant in variants.candidates(Variant("pytorch"), options):
        if variant.compiled:  # It takes half a minute.
            continue
        model = torch.nn.Sequential(torch.nn.Linear(8, 8))
        expected = model(x).detach()
        exec("\n".join(variants.program(variant, options, {})), {"load": lambda m=model: m})
        torch.set_num_threads(threads)
        actual = model(x).detach().float()
        assert torch.allclose(actual, expected, atol=0.1)
        assert torch.allclose(actual, expected, atol=1e-6) == (variant.precision is None)


def test_a_sweep_loads_the_model_with_each_number_of_threads(model, http, profile):
    printed = profile(model, "--name=m", "--sweep=threads=1,3", "--otlp-endpoint", http.endpoint)
    runs = [span for span in http.spans if span.name.startswith("infer ")]
    assert [(span.name, span.attributes["infer.runtime.threads"]) for span in runs] == [
        (f"infer m (threads={count})", count) for count in (1, 1, 3, 3)
    ]
    assert re.findall(r"^ *(\d) .* #+$", printed, re.M) == ["1", "3"]
    assert Path("otel-infer-out/trace.json").read_text().count('"load m (threads=') == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--sweep=threads=0,1", "threads go from 1 to 4096"),
        ("--sweep=threads=1,2 --threads=1", "--threads fixes it too"),
        ("--sweep=rows=1,2 --tune", "--tune works at one size"),
        ("--time-limit=5", "--time-limit is for --tune"),
        ("--tune --time-limit=0", "0 is not in the range"),
        ("--tune --provider=cuda", "--tune tries settings for the CPU"),
    ],
)
def test_options_that_conflict_are_refused(model, profile, arguments, cause):
    with pytest.raises((click.UsageError, oi.OtelInferError), match=cause):
        profile(model, *arguments.split())


def test_the_conclusion_comes_last_and_has_the_findings(model, profile, monkeypatch):
    finding = oi.Finding("m", "denormals", "They are slow.", "Flush them.")
    monkeypatch.setattr(Telemetry, "findings", lambda self: [finding])
    monkeypatch.setattr(contention.ContentionMeter, "busy", lambda self: None)
    before, _, conclusion = profile(model).partition("Conclusion: A run takes ")
    assert "1. Mend the finding denormals\n  They are slow. Flush them.\n" in conclusion
    assert "report.html" in before
    assert "busy" not in before + conclusion


def test_a_busy_machine_is_in_the_conclusion_and_on_the_page(model, profile, monkeypatch):
    if not Path("/proc/self/schedstat").exists():
        pytest.skip("this kernel does not say how long a thread waits for a core")
    read, readings = contention._read_counters, []

    def with_other_work(pids, cores):
        real, seconds = read(pids, cores), 1000 * len(readings)
        readings.append(real)
        return real._replace(
            at=seconds, others=seconds * len(cores), waiting={**real.waiting, "0": seconds}
        )

    monkeypatch.setattr(contention, "_read_counters", with_other_work)
    assert "Conclusion: The machine is busy" in profile(model)
    assert "The machine is busy" in Path("otel-infer-out/report.html").read_text()
    assert str(os.getpid()) in readings[0].running
