"""The queries that we ship, with Grafana's variables filled in."""

import json
import re

from services.harness import CONFIGS
from support.processes import ROOT

DASHBOARD = json.loads((CONFIGS / "dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"]}
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}


def in_docs(language):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    fence = re.compile(rf"^ *```{language}\n(.*?)^ *```", re.M | re.S)
    return [query.strip() for page in pages for query in fence.findall(page.read_text())]


def filled(query, window=None, **chosen):
    """A variable that is not chosen is at All. The three kinds of interval all become `window`."""

    def value(match):
        name = match["plain"] or match["regex"]
        if name in ("__range", "__interval", "__rate_interval"):
            return window
        if name not in chosen:
            return VARIABLES[name]["allValue"]
        escaped = re.escape(chosen[name])
        # Grafana's Prometheus source escapes once more, for PromQL's quotes.
        return escaped if match["regex"] else escaped.replace("\\", "\\\\")

    return re.sub(r"\$(?:(?P<plain>\w+)|\{(?P<regex>\w+):regex\})", value, query)
