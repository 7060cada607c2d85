"""`otel_infer.testing` captures spans, and shows them as a tree."""

import pytest

import otel_infer as oi
from otel_infer import testing


def test_a_capture_ignores_the_environment_and_drops_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_INFER_CHROME_TRACE", str(tmp_path / "t.json"))
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    job = oi.Job("a")
    with testing.capture() as captured:
        for _ in range(1500):
            with captured.telemetry.run("m") as run, run.job(job):
                pass
    assert captured.tree().splitlines() == ["infer m", "  a"] * 1500
    assert list(tmp_path.iterdir()) == []


def test_the_tree_shows_chosen_attributes_errors_and_orphans(captured):
    with (
        pytest.raises(KeyError),
        captured.telemetry.run("m") as run,
        run.job(oi.Job("a\nb", "npu")),
    ):
        raise KeyError
    assert (
        captured.tree("infer.backend") == "infer m !KeyError\n  a\\nb infer.backend=npu !KeyError"
    )
    assert testing.span_tree(captured.spans[1:]) == "a\\nb !KeyError (orphan)"
    captured.clear()
    with pytest.raises(LookupError, match="0 spans are named 'infer m'"):
        captured.span("infer m")
