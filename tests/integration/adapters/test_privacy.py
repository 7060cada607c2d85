"""Nothing that a model's caller controls leaves the process, unless that is asked for."""

import contextlib

import pytest
from opentelemetry import baggage, context

import otel_infer as oi
from support import litert_models, onert_models, openvino_models
from support.models import need_onnx, save_model
from support.needs import need_module

NUMBER = 1911191119  # It fits any runtime's index.
MARKER = str(NUMBER)
failing = contextlib.suppress(Exception)


def own_runtime(telemetry, _):
    def look_up(key):
        try:
            return {}[key]
        except KeyError as error:
            error.add_note(key)
            raise ExceptionGroup(key, [SyntaxError(key, (key, 1, 1, key))]) from error

    with failing, telemetry.load("m"):
        look_up(MARKER)
    with failing, telemetry.batch([telemetry.ticket()]), telemetry.run("m") as run:
        run.record(oi.Job("recorded"), 1, 2, error=ValueError(MARKER))
        with run.job(oi.Job("a")) as span:
            span.record_exception(ValueError(MARKER))
            look_up("1911191119")  # A line of source can hold it too.
    with failing:
        oi.LinearExecutor(telemetry, "m", [oi.CallableJob("a", look_up)]).run(MARKER)


def onnxruntime(telemetry, folder):
    helper, np = need_onnx().helper, need_module("numpy", "NumPy")
    from support import sessions

    nodes = [helper.make_node("Gather", ["table", "id"], ["y"], "embed")]
    inputs = {"table": ("FLOAT", [2]), "id": ("INT64", [1])}
    path = save_model(folder / "m.onnx", nodes, inputs, {"y": ("FLOAT", [1])})
    session = telemetry.instrument(sessions.open_session(path))
    options = sessions.ort.RunOptions()
    options.logid = MARKER
    feeds = {"table": np.ones(2, "f"), "id": np.array([NUMBER])}
    for call in sessions.each_way.args[1]:
        for inputs in (feeds, {**feeds, MARKER: np.ones(1)}):
            with failing:
                call(session, inputs, options)
    with failing:
        session.run([MARKER], feeds)


def pytorch(telemetry, _):
    torch = need_module("torch", "PyTorch")

    class Ranker(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Identity()

        def forward(self, candidates, **more):
            self.table(candidates)
            return self.table(candidates["id"])[NUMBER] if "id" in candidates else more

    model, tensor = telemetry.instrument(Ranker()), torch.ones(1)
    model({MARKER: tensor}, **{MARKER: tensor})
    model(candidates={MARKER: tensor}, extra={MARKER: tensor})
    with failing:
        model({"id": tensor})


def openvino(telemetry, _):
    model = telemetry.instrument(openvino_models.compiled(openvino_models.scattering()))
    x, at = openvino_models.ones(), need_module("numpy", "NumPy").array([NUMBER], "int32")
    request = model.create_infer_request()
    for inputs in ({"x": x, "n": at}, {"x": x, MARKER: at}, [x, MARKER]):
        with failing:
            model(inputs)
        with failing:
            request.start_async(inputs, MARKER)
            request.wait()


def litert(telemetry, _):
    need_module("ai_edge_litert", "LiteRT")
    np, module = need_module("numpy", "NumPy"), need_module("otel_infer.litert", "LiteRT")
    interpreter = telemetry.instrument(module.Interpreter(model_content=litert_models.lookup()))
    with failing:
        litert_models.outputs(interpreter, x=[[1, 2, 3, 4]], rows=[NUMBER, 0])
    with failing:
        interpreter.get_signature_runner()(**{"x": np.ones((1, 4), "f"), MARKER: np.ones(2, "i")})


def onert(telemetry, folder):
    runtime, np = need_module("onert", "onert"), need_module("numpy", "NumPy")
    path = onert_models.write(folder / "m.tflite", onert_models.reshaping())
    session = telemetry.instrument(runtime.infer.session(path))
    for shape in (np.array([NUMBER, 1], "int32"), np.array([MARKER, "a"])):
        with failing:
            session.infer([np.ones(4, "f"), shape])


@pytest.fixture(params=["direct", "replay"])
def everything_exported(request, configure, http, app, tmp_path):
    """Makes the calls, and returns all that was sent or written."""

    def export(calls, **settings):
        out = tmp_path / "out"
        settings |= {name: out / name for name in ("chrome_trace", "exec_time", "summary")}
        settings |= http.settings if request.param == "direct" else {}
        provider = app.provider if request.param == "replay" else None
        telemetry = configure(tracer_provider=provider, detail=oi.Detail(), **settings)
        token = context.attach(baggage.set_baggage("user", MARKER))
        with app.tracer.start_as_current_span("request"):
            calls(telemetry, tmp_path)
        context.detach(token)
        assert telemetry.shutdown()
        replayed = [span.to_json().encode() for span in app.exporter.get_finished_spans()]
        return b"".join([*http.bodies, *replayed, *(file.read_bytes() for file in out.iterdir())])

    return export


@pytest.mark.parametrize("calls", [own_runtime, onnxruntime, pytorch, openvino, litert, onert])
@pytest.mark.filterwarnings("ignore:There is no callback function")
def test_a_marker_is_exported_nowhere(everything_exported, calls):
    exported = everything_exported(calls)
    assert b"error.type" in exported
    assert MARKER.encode() not in exported


@pytest.mark.parametrize("calls", [own_runtime, onnxruntime, pytorch])
def test_messages_can_be_asked_for(everything_exported, calls):
    assert MARKER.encode() in everything_exported(calls, error_messages=True)


def test_a_failure_keeps_its_type_its_frames_and_its_job(captured):
    own_runtime(captured.telemetry, None)
    stack = captured.span("load m").events[0].attributes["exception.stacktrace"]
    assert [line.rpartition(" ")[2] for line in stack.splitlines() if "Trace" not in line] == [
        *("look_up", "KeyError", "", "one:", ""),
        *("own_runtime", "look_up", "ExceptionGroup"),
    ]
    assert "  a !ExceptionGroup" in captured.tree()


def test_an_input_is_named_only_as_the_model_declares(captured):
    torch = need_module("torch", "PyTorch")

    class Inner(torch.nn.Module):
        def forward(self, input_ids):
            return input_ids

    class Outer(torch.nn.Sequential):
        def forward(self, features, **more):
            return self[0](features["input_ids"])

    model, tensor = captured.telemetry.instrument(Outer(Inner())), torch.ones(1)
    model(features={"input_ids": tensor, "alice": tensor}, bob=tensor)
    shapes = captured.span("infer Outer").attributes["infer.input.shapes"]
    assert shapes == "input_ids[1], features[1], [1]"
