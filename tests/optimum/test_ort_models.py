"""Optimum's ONNX models. They need an older `transformers`, as `make test-oldest-torch` has."""

import pytest
import torch
import transformers
from optimum import onnxruntime as optimum
from sentence_transformers import SentenceTransformer

from support.generations import check_generation
from support.pretrained import GPT2, MINILM, T5, downloaded

IDS = torch.tensor([[464, 3290, 318, 257]])
SETTINGS = {"attention_mask": torch.ones_like(IDS), "min_new_tokens": 3, "max_new_tokens": 3}
DECODING = ["prefill", "decode", "decode"]


@pytest.fixture(autouse=True)
def _a_type_that_onnx_runtimes_helper_names(monkeypatch):
    monkeypatch.setattr(torch, "int4", torch.uint4, raising=False)


def exported(kind, name):
    return downloaded(getattr(optimum, kind).from_pretrained, name, export=True)


def runs_of(captured):
    return [span.name for span in captured.spans if span.name.startswith("infer ")]


def has_nodes(captured):
    return any(span.attributes.get("infer.operation.type") == "Softmax" for span in captured.spans)


@pytest.mark.parametrize(
    ("kind", "name", "kinds", "parts"),
    [
        ("ORTModelForCausalLM", GPT2, DECODING, [""] * 3),
        (
            "ORTModelForSeq2SeqLM",
            T5,
            ["encode", *DECODING],
            ["/encoder", "/decoder", "/decoder_with_past", "/decoder_with_past"],
        ),
    ],
    ids=["distilgpt2", "t5"],
)
def test_generation(captured, kind, name, kinds, parts):
    model = exported(kind, name)
    expected = model.generate(IDS, **SETTINGS)
    assert torch.equal(captured.telemetry.instrument(model).generate(IDS, **SETTINGS), expected)
    check_generation(captured, name, kinds, 4, 3)
    assert runs_of(captured) == [f"infer {name}{part}" for part in parts]
    assert has_nodes(captured)
    captured.clear()
    captured.telemetry.uninstrument(model).generate(IDS, **SETTINGS)
    assert captured.spans == []


def test_a_pipeline_of_one(captured):
    tokenizer = downloaded(transformers.AutoTokenizer.from_pretrained, MINILM)
    model = exported("ORTModelForFeatureExtraction", MINILM)
    pipe = transformers.pipeline("feature-extraction", model, tokenizer=tokenizer)
    expected = pipe("a fox")
    assert captured.telemetry.instrument(pipe)("a fox") == expected
    assert captured.tree().startswith(f"pipeline {MINILM}\n  preprocess {MINILM}\n  infer {MINILM}")
    assert has_nodes(captured)


def test_a_sentence_transformer_on_onnx_runtime(captured, tmp_path):
    exported("ORTModelForFeatureExtraction", MINILM).save_pretrained(tmp_path / "mini")
    downloaded(transformers.AutoTokenizer.from_pretrained, MINILM).save_pretrained(
        tmp_path / "mini"
    )
    model = SentenceTransformer(str(tmp_path / "mini"), backend="onnx")
    expected = model.encode("a fox").tobytes()
    assert captured.telemetry.instrument(model).encode("a fox").tobytes() == expected
    assert runs_of(captured) == ["infer mini", "infer mini/onnx"]
    assert has_nodes(captured)
