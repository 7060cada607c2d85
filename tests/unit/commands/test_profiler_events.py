"""The events of ONNX Runtime's profiler, which `profile` reads where there is no step hook."""

from otel_infer._tools.importers import onnxruntime_events
from support.processes import DATA


def test_bodies_of_loop_and_if_nest():
    events = onnxruntime_events.decode((DATA / "onnxruntime" / "ort_loop_if_run.json").read_bytes())
    (run,) = onnxruntime_events.ProfileReader().runs(events[::-1])
    assert [(job.name, parent) for _, _, _, job, parent in run.nodes] == [
        ("loop", -1),
        *[(name, 0) for name in ("body_mm", "body_tanh", "keep") * 2],
        ("branch", -1),
        ("Relu_0", 7),
    ]


def test_a_name_that_old_versions_leave_unescaped_is_read():
    content = (DATA / "onnxruntime" / "ort_mlp_run.json").read_bytes().replace(b"sm_", b'"s\\m"_')
    (run,) = onnxruntime_events.ProfileReader().runs(onnxruntime_events.decode(content))
    assert run.nodes[-1][3].name == '"s\\m"'
