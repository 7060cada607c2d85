"""The example service, with its default settings, into the real Collector and Jaeger."""

import time

from support.example_service import serving


def test_a_slow_request_has_its_verdict_and_its_own_nodes(minilm_onnx, make_collector, jaeger):
    collector = make_collector("collector-jaeger.yaml", JAEGER_ENDPOINT=jaeger.endpoint).start()
    with serving(collector.settings()["otlp_endpoint"]) as embed:
        for number in range(1, 61):
            embed(words=3, trace=number)
        time.sleep(2)  # On a busy machine, slow runs may have used up the budget.
        embed(words=120, trace=0xBEEF)
    spans = jaeger.trace(f"{0xBEEF:032x}", 180)["spans"]
    tags = {span["operationName"]: {t["key"]: t["value"] for t in span["tags"]} for span in spans}
    softmaxes = [own for own in tags.values() if own.get("infer.operation.type") == "Softmax"]
    assert "against a typical" in tags["infer minilm"]["infer.slow.explanation"]
    assert [own["infer.output.shapes"] for own in softmaxes] == ["float[1,12,122,122]"] * 6
