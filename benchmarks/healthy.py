"""Ten minutes of healthy traffic at a third of capacity, which must raise no finding or alert."""

import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from benchmarks.findings import Incident
from benchmarks.measuring import Result
from benchmarks.receiver import Receiver
from benchmarks.server import METRICS_SECONDS, running

_ROOT = Path(__file__).parents[1]
_RULES, _PROMTOOL = _ROOT / "collector-config/alerts.yaml", _ROOT / ".cache/services/promtool"
(_GROUP,) = yaml.safe_load(_RULES.read_text())["groups"]
_ALERTS = [rule["alert"] for rule in _GROUP["rules"] if "alert" in rule]
SECONDS = 600


def _series(bodies: list[bytes]) -> dict[str, list[str]]:
    """Turn the exported metrics into Prometheus's series, with one value for each export."""
    found: dict[str, list[str]] = defaultdict(lambda: ["_"] * len(bodies))
    for at, body in enumerate(bodies):
        (resource,) = ExportMetricsServiceRequest.FromString(body).resource_metrics
        for metric in (one for scope in resource.scope_metrics for one in scope.metrics):
            kind, name = metric.WhichOneof("data"), metric.name.replace(".", "_")
            name += "_seconds" * (metric.unit == "s") + "_total" * (kind == "sum")
            for point in getattr(metric, kind).data_points:
                pairs = [
                    (one.key.replace(".", "_"), one.value.string_value) for one in point.attributes
                ]
                labels = ",".join(f'{key}="{value}"' for key, value in [("job", "s"), *pairs])
                if kind == "histogram":
                    values = {"_count": point.count, "_sum": point.sum}
                else:
                    values = {"": point.as_int or point.as_double}
                for suffix, value in values.items():
                    found[f"{name}{suffix}{{{labels}}}"][at] = str(value)
    return found


def _alerts_that_fire(bodies: list[bytes]) -> list[str]:
    """Have Prometheus's own tool evaluate the shipped rules over the service's metrics."""
    series = [
        {"series": name, "values": " ".join(values)} for name, values in _series(bodies).items()
    ]
    interval, firing = f"{METRICS_SECONDS}s", []
    for alert in _ALERTS:
        checks = [
            {"eval_time": f"{at * METRICS_SECONDS}s", "alertname": alert}
            for at in range(len(bodies))
        ]
        test: dict[str, Any] = {
            "interval": interval,
            "input_series": series,
            "alert_rule_test": checks,
        }
        with TemporaryDirectory() as folder:
            cases = {"rule_files": [str(_RULES)], "evaluation_interval": interval, "tests": [test]}
            (path := Path(folder, "cases.yaml")).write_text(yaml.safe_dump(cases))
            if subprocess.run([_PROMTOOL, "test", "rules", path], capture_output=True).returncode:
                firing.append(alert)
    return firing


def results(receiver: Receiver) -> Iterator[Result]:
    with running(Incident) as measured:
        measured.closed_loop(1, 50)
        capacity = max(
            n / (sum(times := measured.closed_loop(n, 400)) / len(times)) for n in (1, 2, 4)
        )
    with running(Incident) as service:
        with service.poisson(capacity / 3):
            time.sleep(SECONDS)
        runs = [span.attributes for spans in service.traces().values() for span in spans]
        firing = _alerts_that_fire(service.bodies["/v1/metrics"])
    with_findings = sum("infer.findings" in run for run in runs)
    yield Result(
        "Healthy runs with a finding", [with_findings], "all", [len(runs)], 1e-9, unit="runs"
    )
    yield Result("Alerts that fired", [len(firing)], "all", [len(_ALERTS)], 1e-9, unit="alerts")
    causes = Counter(run["infer.slow.cause"] for run in runs if "infer.slow.cause" in run)
    shares = ", ".join(f"{count / len(runs):.2%} {cause}" for cause, count in causes.most_common())
    print(f"\nAt {capacity / 3:.0f} requests a second, the verdicts were {shares}.")
    print(f"The alerts were {', '.join(firing) or 'silent'}.\n")
