"""Every TraceQL query that we ship parses with Grafana's grammar, and names real attributes."""

import json
import re

import pytest

from otel_infer._model import attributes
from services.harness import built
from services.queries import PANELS, filled, in_docs
from support.processes import run

IN_DASHBOARD = [
    filled(target["query"], **chosen)
    for panel in PANELS.values()
    if panel["datasource"]["type"] == "tempo"
    for target in panel["targets"]
    for chosen in ({}, {"model": 'org/"bert"-1.5 #2', "cause": "gc"})
]


def errors_in(*queries):
    return json.loads(run("node", built("traceql/parse.js"), *queries).stdout)


@pytest.mark.parametrize("queries", [IN_DASHBOARD, in_docs("traceql")], ids=["dashboard", "docs"])
def test_queries_parse_and_name_our_attributes(queries):
    assert queries
    assert dict(zip(queries, errors_in(*queries), strict=True)) == {query: [] for query in queries}
    named = re.findall(r"\b(?:span|resource)\.([\w.]+)", " ".join(queries))
    assert set(named) <= {value for value in vars(attributes).values() if isinstance(value, str)}


@pytest.mark.parametrize("query", [IN_DASHBOARD[0], *in_docs("traceql")])
def test_a_search_asks_for_the_newest_and_a_metric_for_no_quantile(query):
    assert "quantile_over_time" not in query  # Its buckets are powers of two.
    assert "_over_time(" in query or query.endswith("with (most_recent=true)")


def test_the_grammar_refuses_bad_queries():
    assert all(errors_in("{ } | quantile_over_time(duration, .99)", "{ span.a = }"))
