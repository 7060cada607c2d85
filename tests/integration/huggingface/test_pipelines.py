"""Pipelines and sentence models: their models are found and named, and the rest is timed."""

import json
import pickle
import re
import sys
import threading

import pytest

import otel_infer as oi
from support.generations import check_generation, tiny_gpt2
from support.needs import need_module
from support.pretrained import GPT2, MINILM, downloaded
from support.processes import PROGRAMS, cli
from support.spans import tree

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["a fox", "a rather longer sentence about a dog", "b"]


@pytest.fixture
def pipeline():
    make = need_module("transformers", "transformers").pipeline
    return lambda task, name: downloaded(lambda name: make(task, name, device="cpu"), name)


@pytest.fixture
def sentences():
    return need_module("sentence_transformers", "sentence-transformers")


def outline(captured, name):
    return captured.tree().replace(f" {name}", "").splitlines()


def test_a_pipeline(captured, pipeline):
    pipe = pipeline("feature-extraction", MINILM)
    expected = pipe(TEXTS[:2])
    assert captured.telemetry.instrument(pipe, depth=0) is pipe
    assert pipe(TEXTS[:2]) == expected
    assert outline(captured, MINILM) == [
        "pipeline",
        *["  preprocess", "  infer", "  postprocess"] * 2,
    ]
    captured.clear()
    assert captured.telemetry.uninstrument(pipe)(TEXTS[:2]) == expected
    assert captured.spans == []


def test_a_pipeline_that_cuts_its_input_into_chunks(captured, pipeline):
    pipe, labels = pipeline("zero-shot-classification", RERANKER), ["animal", "tool"]
    expected = pipe("a fox", labels)
    assert captured.telemetry.instrument(pipe, depth=0)("a fox", labels) == expected
    steps = ["  preprocess", "  infer"] * 2
    assert outline(captured, RERANKER) == ["pipeline", *steps, "  postprocess"]


def test_a_pipeline_that_generates(captured, pipeline):
    pipe = pipeline("text-generation", GPT2)
    settings = {"max_new_tokens": 2, "do_sample": False}
    expected = pipe("The dog", **settings)
    assert captured.telemetry.instrument(pipe, depth=0)("The dog", **settings) == expected
    generation = ["  generate", "    infer", "    infer"]
    assert outline(captured, GPT2) == ["pipeline", "  preprocess", *generation, "  postprocess"]
    check_generation(captured, GPT2, ["prefill", "decode"], 2, 2)


def test_a_pipeline_in_a_streamers_thread_stays_in_the_requests_trace(captured, pipeline):
    pipe = captured.telemetry.instrument(pipeline("text-generation", GPT2), name="m", depth=0)
    with captured.tracer.start_as_current_span("request"):
        streamer = sys.modules["transformers"].TextIteratorStreamer(pipe.tokenizer)
        settings = {"streamer": streamer, "max_new_tokens": 1}
        (thread := threading.Thread(target=pipe, args=("The dog",), kwargs=settings)).start()
        thread.join()
    assert outline(captured, "m")[:4] == ["request", "  pipeline", "    preprocess", "    generate"]


@pytest.mark.parametrize("ratio", [0, 1])
def test_a_chrome_trace_has_all_of_a_detailed_call(configure, http, pipeline, tmp_path, ratio):
    detail = oi.Detail(ratio=ratio, per_second=1)
    telemetry = configure(chrome_trace=tmp_path / "trace.json", detail=detail, **http.settings)
    telemetry.instrument(pipeline("feature-extraction", MINILM), name="m", depth=0)("a fox")
    telemetry.shutdown()
    events = json.loads((tmp_path / "trace.json").read_text())
    whole = ["infer m", "pipeline m", "postprocess m", "preprocess m"]
    drawn = [event["name"] for event in events if event["name"].endswith(" m")]
    assert sorted(drawn) == (whole if ratio else [])
    assert sorted(span.name for span in http.spans) == whole


def test_a_failure_in_tokenising_is_marked_and_reaches_the_caller(captured, pipeline):
    pipe = captured.telemetry.instrument(pipeline("feature-extraction", MINILM), name="m")
    with pytest.raises((ValueError, TypeError)) as raised:
        pipe(3)
    assert outline(captured, "m") == [
        f"{line} !{raised.typename}" for line in ("pipeline", "  preprocess")
    ]


def test_a_sentence_transformer(captured, sentences):
    model = downloaded(sentences.SentenceTransformer, MINILM, device="cpu")
    expected = model.encode(TEXTS, batch_size=2).tobytes()
    captured.telemetry.instrument(model, depth=1)
    assert model.encode(TEXTS, batch_size=2).tobytes() == expected
    batch = ["  preprocess", "  infer", "    0", "    1", "    2"]
    assert outline(captured, MINILM) == ["encode", *batch * 2, "  postprocess"]
    shapes = [s.attributes["infer.input.shapes"] for s in captured.spans if s.name[:5] == "infer"]
    assert [re.search(r"input_ids\[(\d),", text)[1] for text in shapes] == ["2", "1"]
    captured.clear()
    assert pickle.loads(pickle.dumps(model)).encode(TEXTS, batch_size=2).tobytes() == expected
    captured.telemetry.uninstrument(model).encode(TEXTS)
    assert captured.spans == []


def test_a_cross_encoder(captured, sentences):
    model = downloaded(sentences.CrossEncoder, RERANKER, device="cpu")
    expected = model.rank("fox", TEXTS)
    assert captured.telemetry.instrument(model, depth=0).rank("fox", TEXTS) == expected
    assert outline(captured, RERANKER) == ["predict", "  preprocess", "  infer", "  postprocess"]


def test_a_model_from_a_folder_is_named_after_the_folder(captured, tmp_path):
    transformers = need_module("transformers", "transformers")
    tiny_gpt2().save_pretrained(tmp_path / "my-model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "my-model")
    captured.telemetry.instrument(model, depth=0).generate(max_new_tokens=1)
    assert captured.tree() == "generate my-model\n  infer GPT2LMHeadModel"
    assert captured.span("generate my-model").attributes["gen_ai.usage.output_tokens"] == 1


def test_a_folders_name_may_hold_a_lone_surrogate(configure, http):
    need_module("transformers", "transformers")
    model, telemetry = tiny_gpt2(), configure(**http.settings)
    model.config._name_or_path = "/models/m\udc80"
    telemetry.instrument(model, depth=0).generate(max_new_tokens=1)
    assert telemetry.flush()
    assert tree(http.spans)[0] == "generate m\\udc80"


def test_without_code(http, sentences, tmp_path):
    folders = [tmp_path / parent / "model" for parent in "ab"]
    for folder in folders:
        tiny_gpt2().save_pretrained(folder)
    program = PROGRAMS / "huggingface/use_each_kind.py", MINILM, RERANKER, GPT2, *folders
    cli("run", "--otlp-endpoint", http.endpoint, "--", sys.executable, *program)
    ours = [span for span in http.spans if "infer.operation.type" not in span.attributes]
    ours = [span for span in ours if span.name != "infer Identity"]  # 5.1 calls it by itself.

    def around(verb, name, *inner):
        return [f"{verb} {name}", f"  preprocess {name}", *inner, f"  postprocess {name}"]

    assert tree(ours) == [
        *around("encode", MINILM, f"  infer {MINILM}"),
        *around("predict", RERANKER, f"  infer {RERANKER}"),
        *around("pipeline", GPT2, f"  generate {GPT2}", f"    infer {GPT2}"),
        *[f"generate {GPT2}", "  infer GPT2LMHeadModel"],
        *["generate model", "  infer GPT2LMHeadModel #2"],
        *["generate b/model", "  infer GPT2LMHeadModel #3"],
        *["infer Linear", "infer Linear #2", "infer Linear"],
    ]
