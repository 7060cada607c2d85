"""`explain` and `report` on the spans of a real generation, served in a batch."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

import otel_infer as oi
from otel_infer import analysis
from support.generations import tiny_gpt2
from support.needs import need_module


@pytest.mark.once
def test_a_request_has_the_same_parts_in_each_file(configure, tmp_path):
    torch = need_module("torch", "PyTorch")
    need_module("transformers", "transformers")
    chrome, console, provider = tmp_path / "t.json", tmp_path / "t.txt", TracerProvider()
    with console.open("w") as out:
        for exporter in (oi.ChromeTraceExporter(chrome), ConsoleSpanExporter(out=out)):
            provider.add_span_processor(SimpleSpanProcessor(exporter))
        telemetry = configure(tracer_provider=provider, detail=oi.Detail())
        model = telemetry.instrument(tiny_gpt2(), name="gpt")
        request = provider.get_tracer("app").start_as_current_span("POST /chat")
        with request, telemetry.batch([telemetry.ticket()]):
            model.generate(torch.ones(1, 5, dtype=torch.long), min_new_tokens=4, max_new_tokens=4)
        assert telemetry.flush()
        provider.shutdown()

    for path in (chrome, console):
        found = analysis.explain(path)
        parts = {part.name: part for part in found.request.parts}
        assert found.request.span.model == "POST /chat"
        assert parts.keys() >= {"in the queue", "prefill", "decode"}
        assert sum(part.duration_ns for part in parts.values()) == found.request.span.duration_ns
        assert parts["prefill"].detail == "5 tokens"
        assert parts["decode"].detail.startswith("3 tokens")
        assert "lm_head" in [job.name for job in found.request.jobs]
        report = analysis.analyze(path)
        assert report.warnings == []
        steps = report.models[0].generations.steps
        assert [(row.name, row.count) for row in steps] == [("prefill", 1), ("decode", 3)]
