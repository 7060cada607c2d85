"""The alert rules pass promtool, and each links to its part of the manual."""

import re
from pathlib import Path

import yaml

from otel_infer._verdict.findings import RULES
from services.harness import CONFIGS, built
from support.processes import ROOT, run

CASES = Path(__file__).with_name("alerts_test.yaml")
(GROUP,) = yaml.safe_load((CONFIGS / "alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for rule in GROUP["rules"] if "alert" in rule}


def test_promtool_accepts_the_rules():
    run(built("promtool"), "check", "rules", "--lint-fatal", CONFIGS / "alerts.yaml")


def test_each_alert_fires_when_it_should_and_only_then():
    run(built("promtool"), "test", "rules", CASES)
    checks = [
        c for test in yaml.safe_load(CASES.read_text())["tests"] for c in test["alert_rule_test"]
    ]
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == ALERTS.keys()


def test_each_alert_is_documented_and_its_runbook_exists():
    assert [name for name in ALERTS if name not in (ROOT / "docs/viewing.md").read_text()] == []
    section = (ROOT / "docs/verdicts.md").read_text().split("\n## Causes\n")[1].split("\n## ")[0]
    causes = re.findall(r"^\| `(\w+)`", section, re.M)
    assert {"gc", "unknown"} < set(causes)
    links = {
        rule["annotations"]["runbook_url"]
        .replace("{{ $labels.infer_slow_cause }}", cause)
        .replace("{{ $labels.infer_finding_kind }}", kind)
        for rule in ALERTS.values()
        for cause in causes
        for kind in RULES
    }
    page = "docs/troubleshooting.md"
    headings = re.findall(r"^## `?(.*?)`?$", (ROOT / page).read_text(), re.M)
    assert links - {f"{page}#{heading.lower().replace(' ', '-')}" for heading in headings} == set()
