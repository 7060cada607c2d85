"""Short names in a viewer and in a report."""

import otel_infer as oi
from support.perfetto import load_slices
from support.processes import cli


def test_a_viewer_shows_the_short_name_and_a_report_the_full_one(tmp_path):
    job = oi.Job("encoder.layer.0.attention.self.query", "cpu", [oi.Operation("Linear", 8)])
    with oi.configure(chrome_trace=tmp_path / "t.json", short_names=True) as telemetry:
        with telemetry.run("m") as run, run.job(job):
            pass
    assert "Linear layer.0/query" in str(load_slices(tmp_path / "t.json"))
    assert job.name in cli("report", tmp_path / "t.json", "--format", "json").stdout
