"""onert's Chrome trace."""

import pytest

from support.profiles import ONERT_WHILE, outline, read_records


def test_onerts_while_bodies_nest():
    condition = ["    $1 subg", "      $1 subg @0 Comparison"]
    body = ["    $2 subg", "      $2 subg @0 Add"]
    assert (
        outline(read_records(ONERT_WHILE))
        == ["infer m", "  @0 While", *(condition + body) * 2, *condition] * 2
    )


@pytest.mark.parametrize(
    ("graph", "job", "kind"),
    [
        (
            ("#0 model $0 subg", "$0 sess, #0 model $0 subg"),
            ("@3 Conv2D", "$0 sess, #0 model $0 subg, acl_cl"),
            "Conv2D",
        ),
        (("Graph", "runtime"), ("$3 Conv2D (+2)", "acl_cl"), "Conv2D+2 more"),
    ],
)
def test_onerts_other_dialects(save, graph, job, kind):
    halves = [(*graph, "B", "5"), (*job, "B", "5"), (*job, "E", "9"), (*graph, "E", "9")]
    events = [dict(zip(("name", "tid", "ph", "ts"), half, strict=True), pid="0") for half in halves]
    events += [{"name": "maxrss", "ph": "C", "ts": "5", "args": {"value": "1"}}, {}]
    (run,) = read_records(save({"traceEvents": events}))
    assert [(item.operation_type, item.backend) for item in run.jobs] == [(kind, "acl_cl")]
