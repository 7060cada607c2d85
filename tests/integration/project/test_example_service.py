"""examples/service.py, under concurrent requests."""

from concurrent.futures import ThreadPoolExecutor

from support.example_service import serving


def test_each_request_has_exactly_its_own_operators(step_hook, minilm_onnx, http):
    with (
        serving(http.endpoint, OTEL_INFER_DETAIL_RATIO="1") as embed,
        ThreadPoolExecutor(8) as pool,
    ):
        assert list(map(len, pool.map(embed, range(1, 25), range(1, 25)))) == [384] * 24

    spans, job_names = http.spans, set()
    for words in range(1, 25):
        trace = [span for span in spans if span.trace_id == f"{words:032x}"]
        (request,) = [span for span in trace if span.parent_id == f"{words:016x}"]
        (run,) = [span for span in trace if span.name == "infer minilm"]
        by_id, ancestor = {span.span_id: span for span in trace}, run
        while ancestor.parent_id in by_id:
            ancestor = by_id[ancestor.parent_id]
        assert request.name == "GET /embed"
        assert ancestor == request
        jobs = [span for span in trace if "infer.operation.type" in span.attributes]
        assert {job.parent_id for job in jobs} == {run.span_id}
        softmaxes = [job for job in jobs if job.attributes["infer.operation.type"] == "Softmax"]
        tokens = words + 2
        assert [job.attributes["infer.output.shapes"] for job in softmaxes] == [
            f"float[1,12,{tokens},{tokens}]"
        ] * 6
        job_names.add(tuple(sorted(job.name for job in jobs)))
    assert len(job_names) == 1
