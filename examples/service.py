"""An embedding service whose operators appear beneath each HTTP request.

    pip install ".[onnx]" fastapi uvicorn "tokenizers<1" huggingface_hub \
        opentelemetry-instrumentation-fastapi
    OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318 uvicorn examples.service:app
    curl "localhost:8000/embed?text=hello"
"""

import numpy as np
import onnxruntime
from fastapi import FastAPI
from huggingface_hub import hf_hub_download
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from tokenizers import Tokenizer

import otel_infer as oi

MODEL = "Xenova/all-MiniLM-L6-v2"

# The service's tracing, as it was before otel-infer.
provider = TracerProvider(resource=Resource.create({"service.name": "embeddings"}))
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.no_padding()
session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

telemetry = oi.configure()
telemetry.instrument(session, name="minilm")

app = FastAPI()
FastAPIInstrumentor.instrument_app(app, exclude_spans=["receive", "send"])


@app.get("/embed")
def embed(text: str) -> list[float]:
    ids = np.array([tokenizer.encode(text).ids])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    (states,) = session.run(["last_hidden_state"], feeds)
    return states[0].mean(axis=0).tolist()
