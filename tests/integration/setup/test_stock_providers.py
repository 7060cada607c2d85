"""The provider that `opentelemetry-instrument` sets up is a stock one."""

import sys
from pathlib import Path

from support.models import reshape_model
from support.processes import PROGRAMS, run
from support.spans import tree


def test_under_opentelemetry_instrument(receiver, tmp_path, step_hook):
    model = reshape_model(tmp_path / "tiny.onnx")
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint,
        "OTEL_EXPORTER_OTLP_PROTOCOL": receiver.protocol,
        "OTEL_EXPORTER_OTLP_HEADERS": "key=secret",
        "OTEL_METRICS_EXPORTER": "none",
        "OTEL_LOGS_EXPORTER": "none",
    }
    launcher = Path(sys.executable).with_name("opentelemetry-instrument")
    run(launcher, sys.executable, PROGRAMS / "setup/onnx_requests.py", model, env=variables)
    assert tree(receiver.spans)[:4] == ["request", "  infer tiny", "    ok", "    boom"]
    assert {headers["key"] for headers in receiver.headers} == {"secret"}
    # Ours came in a request of their own, and not among the provider's.
    mixed = [b"infer tiny" in body and b"\7request" in body for body in receiver.bodies]
    assert len(mixed) > 1
    assert not any(mixed)
