"""A LitServe service that batches requests. Each request's trace shows its wait and its batch.

pip install . litserve sentence-transformers opentelemetry-instrumentation-fastapi
OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318 python examples/batching.py 8000
curl localhost:8000/predict --json '{"text": "hello"}'
"""

import sys

import litserve
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic import BaseModel, PrivateAttr

import otel_infer as oi

# These lines run in the server's process, and again in the worker's.
provider = TracerProvider(resource=Resource.create({"service.name": "embeddings"}))
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
telemetry = oi.configure()


class Request(BaseModel):
    text: str
    # The server makes this object within the request, and then queues it for the worker.
    _ticket: oi.Ticket = PrivateAttr(default_factory=telemetry.ticket)


class Embeddings(litserve.LitAPI):
    def setup(self, device: str) -> None:
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device)
        self.model = telemetry.instrument(model, name="minilm")

    def decode_request(self, request: Request) -> Request:
        return request

    def predict(self, requests: list[Request]) -> list[list[float]]:
        with telemetry.batch(request._ticket for request in requests):
            return self.model.encode([request.text for request in requests]).tolist()


if __name__ == "__main__":
    server = litserve.LitServer(Embeddings(max_batch_size=8, batch_timeout=0.05), accelerator="cpu")
    FastAPIInstrumentor.instrument_app(server.app, exclude_spans=["receive", "send"])
    server.run(host="127.0.0.1", port=int(sys.argv[1]), generate_client_file=False)
