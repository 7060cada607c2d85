"""Other vendors' real providers, each exporting to a receiver of the test's."""

import pytest

from support.spans import named, tree

ON_THE_SDK = ["phoenix", "logfire", "traceloop"]
WHOLE = [
    "request",
    "  before",
    "  infer m",
    "    a",
    "      lookup",
    "    b",
    "  after",
    "next request",
]
WITHOUT_JOBS = ["request", "  before", "  infer m", "    lookup", "  after", "next request"]
OF_ONE_PROCESS = {"process.pid", "service.instance.id", "process_id", "runtime-id", "_dd.p.tid"}


def of_the_application(spans):
    def lasting(attributes):
        return {key: value for key, value in attributes.items() if key not in OF_ONE_PROCESS}

    return sorted(
        (span.name, lasting(span.attributes), lasting(span.resource), span.failed)
        for span in spans
        if "infer.model.name" not in span.attributes
    )


@pytest.mark.parametrize("vendor", ON_THE_SDK)
def test_jobs_arrive_and_the_applications_spans_are_as_without_us(serve, vendor):
    alone = serve(vendor)
    for order in ("theirs first", "ours first"):
        served = serve(vendor, configure={}, order=order)
        assert tree(served.spans) == WHOLE
        assert served.flushed
        assert served.log == alone.log
        assert of_the_application(served.spans) == of_the_application(alone.spans)


@pytest.mark.parametrize(
    ("vendor", "key"),
    [
        ("phoenix", "session.id"),
        ("logfire", "tenant"),
        ("traceloop", "traceloop.association.properties.tenant"),
    ],
)
def test_a_burst_of_jobs_arrives_whole_with_what_the_vendor_adds(serve, vendor, key):
    served = serve(vendor, configure={}, batch=True, jobs=3000)
    assert served.flushed
    assert len(served.spans) == 3007
    assert {span.attributes.get(key) for span in served.spans} == {"acme"}


def test_phoenix_masks_a_jobs_attributes(serve):
    spans = serve("phoenix", configure={}).spans
    assert named(spans, "a").attributes["input.value"] == "__REDACTED__"


def test_jobs_and_metrics_follow_logfire_when_it_is_configured_again(serve):
    served = serve("logfire", configure={}, order="theirs again")
    assert tree(served.spans) == WHOLE
    assert served.flushed
    assert {"infer.run.duration", "infer.operation.count", "infer.spans.exported"} <= {
        *served.metrics
    }


@pytest.mark.parametrize("vendor", ON_THE_SDK)
def test_jobs_sent_directly_join_the_vendors_trace(serve, http, vendor):
    served = serve(vendor, configure=http.settings)
    assert sorted(span.name for span in http.spans) == ["a", "b"]
    assert tree(served.spans + http.spans) == WHOLE


def test_jobs_sent_directly_leave_ddtraces_own_spans_alone(serve, http):
    alone, served = serve("ddtrace"), serve("ddtrace", configure=http.settings)
    assert tree(served.spans) == WITHOUT_JOBS
    assert of_the_application(served.spans) == of_the_application(alone.spans)
    assert tree(served.spans + http.spans)[2:6] == ["  infer m", "    a", "    lookup", "    b"]


@pytest.mark.parametrize("files", [{}, {"chrome_trace": "trace.json"}], ids=["plain", "file"])
def test_ddtrace_keeps_run_spans_and_is_told_once_why_it_gets_no_jobs(serve, files):
    alone, served = serve("ddtrace"), serve("ddtrace", configure=files)
    assert tree(served.spans) == WITHOUT_JOBS
    assert of_the_application(served.spans) == of_the_application(alone.spans)
    (line,) = [line for line in served.log if line not in alone.log]
    assert "gets a span for each run but none for jobs" in line
