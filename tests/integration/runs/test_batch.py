"""Batches, as another process serves them and as a command reports them."""

import json
import pickle

import otel_infer as oi
from support.batches import assert_linked, serve_batch, ticket_of
from support.processes import cli, run_program


def test_tickets_cross_to_another_process(http, configure):
    telemetry = configure()
    pickled = pickle.dumps([ticket_of(telemetry, number) for number in (1, 2)])
    assert len(pickled) < 300
    run_program("runs/serve_tickets.py", http.endpoint, pickled.hex())
    assert_linked(http.spans, [1, 2])


def test_the_files_count_only_the_run_as_a_run(tmp_path):
    files = {name: tmp_path / name for name in ("chrome_trace", "summary", "exec_time")}
    with oi.configure(**files) as telemetry:
        serve_batch(telemetry, [ticket_of(telemetry, 1)])
    assert "batched m" in files["chrome_trace"].read_text()
    assert "batch" not in files["summary"].read_text()
    report = cli("report", files["chrome_trace"], "--format", "json").stdout
    assert "batch " not in report
    assert "batched" not in json.dumps(json.loads(report))
