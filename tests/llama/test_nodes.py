"""Each node of a real model's graph is a job, and the model computes what it did before."""

import ctypes

import llama_cpp
import numpy as np
import pytest
from llama_cpp import llama_cpp as api

from otel_infer import testing
from otel_infer._adapters import c_table
from otel_infer._runtimes.llama_cpp.hook import HOOK
from support.smollm import LAYERS, VOCABULARY, WIDTH

RUN = "infer smol"
VIEWS = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
PROMPT = list(range(1000, 1040))  # From 32 tokens, BLAS takes the matrix multiplications.


def logits_after(llama, *batches):
    llama.reset()
    for tokens in batches:
        llama.eval(tokens)
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits(llama.ctx), [VOCABULARY]).tobytes()


def nodes(captured):
    kinds = [(span, span.attributes.get("infer.operation.type")) for span in captured.spans]
    return [span for span, kind in kinds if kind not in (None, "Layer")]


def text_of(function, node):
    read = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)((function, api._lib))
    return read(node).decode()


@pytest.fixture(scope="module")
def listing(load):
    """A model whose application lists the nodes with its own `cb_eval`, and that list."""
    listed, default_params = [], api.llama_context_default_params

    @api.ggml_backend_sched_eval_callback
    def on_eval(node, ask, data):
        listed.append((text_of("ggml_get_name", node), text_of("ggml_op_desc", node)))
        return False

    def params():
        made = default_params()
        made.cb_eval = on_eval
        return made

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "llama_context_default_params", params)
        return load(), listed


class TestConformance(testing.AdapterConformance):
    threads_share_a_model = False

    @pytest.fixture(autouse=True)
    def _loader(self, load):
        self.make_model = load

    def call(self, model):
        return logits_after(model, [1000])

    def call_wrongly(self, model):
        model.eval([VOCABULARY])


@pytest.mark.parametrize("threads", [1, 2])
def test_logits_are_identical(load, captured, threads):
    llama = load(n_threads=threads)
    expected = logits_after(llama, PROMPT[:8], [500])
    assert logits_after(captured.telemetry.instrument(llama), PROMPT[:8], [500]) == expected
    assert sum(span.name == "result_output" for span in nodes(captured)) == 2


@pytest.mark.parametrize("tokens", [[500], PROMPT], ids=["decode", "prefill"])
def test_jobs_agree_with_the_list_of_cb_eval(bare, captured, listing, tokens):
    theirs, listed = listing
    listed.clear()
    expected = logits_after(theirs, tokens)
    logits_after(bare, tokens)  # The graph was built before the model was instrumented.
    assert logits_after(captured.telemetry.instrument(bare), tokens) == expected
    jobs = [(span.name, span.attributes["infer.operation.type"]) for span in nodes(captured)]
    assert jobs == [(name.strip(), kind) for name, kind in listed if kind not in VIEWS]
    backends = {span.attributes["infer.backend"] for span in nodes(captured)}
    assert backends == ({"CPU", "BLAS"} if tokens is PROMPT else {"CPU"})


def test_nodes_are_grouped_by_layer(llama, captured):
    llama.eval([500])
    names = {span.context.span_id: span.name for span in captured.spans}
    parents = {span.name: names[span.parent.span_id] for span in captured.spans if span.parent}
    layers = [name for name in names.values() if name.startswith("layer ")]
    assert layers == [f"layer {number}" for number in range(LAYERS)]
    assert parents["Qcur-0"] == parents["cache_k_l0 (view)"] == "layer 0"
    assert parents["ffn_out-29"] == "layer 29"
    assert parents["inp_embd"] == parents["layer 7"] == parents["result_output"] == RUN


def test_a_matrix_multiplication_has_its_shapes_and_its_arithmetic(llama, captured):
    llama.eval(PROMPT[:3])
    job = captured.span("ffn_up-0").attributes
    assert job["infer.input.shapes"] == f"q8_0[1536,{WIDTH}], f32[3,{WIDTH}]"
    assert job["infer.output.shapes"] == "f32[3,1536]"
    assert job["infer.operation.flops"] == 2 * 3 * 1536 * WIDTH
    assert job["infer.operation.size"] == 1536 * WIDTH // 32 * 34 + 4 * 3 * (WIDTH + 1536)
    assert job["infer.operation.quantized"]


def test_a_batch_that_is_computed_in_parts_has_the_nodes_of_each(load, captured):
    captured.telemetry.instrument(load(n_ubatch=4)).eval(PROMPT[:6])
    shapes = [s.attributes["infer.output.shapes"] for s in nodes(captured) if s.name == "ffn_up-0"]
    assert shapes == ["f32[4,1536]", "f32[2,1536]"]


def test_an_applications_cb_eval_keeps_its_place(listing, captured):
    theirs, listed = listing
    listed.clear()
    logits_after(captured.telemetry.instrument(theirs), [500])
    captured.telemetry.uninstrument(theirs)
    assert listed[-1] == ("result_output", "MUL_MAT")
    assert "its own cb_eval" in captured.span(RUN).attributes["infer.jobs.missing"]
    assert not nodes(captured)


def test_an_applications_abort_callback_is_still_called_and_obeyed(load, captured):
    llama, calls, answer = load(), [], False
    on_abort = api.ggml_abort_callback(lambda data: calls.append(data) or answer)
    llama_cpp.llama_set_abort_callback(llama.ctx, on_abort, 7)
    llama.eval([500])
    once = calls[:]
    captured.telemetry.instrument(llama).eval([500])
    assert calls == 2 * once
    assert nodes(captured)
    answer = True
    for _ in range(2):
        with pytest.raises(RuntimeError, match="returned 2"):
            llama.eval([500])
        captured.telemetry.uninstrument(llama)


@pytest.mark.parametrize("rule", [2, 3], ids=["views", "fusion"])
def test_a_run_whose_count_of_nodes_is_not_the_predicted_one_has_no_jobs(llama, captured, rule):
    hook, _, layout = HOOK.status(True)
    wrong = [not value if index == rule else value for index, value in enumerate(layout)]
    hook.install(c_table(), api._lib._handle, wrong)
    try:
        llama.eval([500])
    finally:
        hook.install(c_table(), api._lib._handle, layout)
    assert "as its graph predicts" in captured.span(RUN).attributes["infer.jobs.missing"]
    assert not nodes(captured)
    llama.eval([500])
    assert nodes(captured)


def test_a_model_can_be_closed_in_the_middle_of_a_call(load, captured):
    llama = captured.telemetry.instrument(load())

    class Closing(list):
        def __getitem__(self, index):
            llama.close()
            raise SystemExit

    with pytest.raises(SystemExit):
        llama.eval(Closing([500]))
    assert llama.ctx is None


def test_embeddings_are_unchanged_and_have_jobs(load, captured):
    llama, text = load(embedding=True), "A cat sat."
    expected = llama.create_embedding(text)
    assert captured.telemetry.instrument(llama).create_embedding(text) == expected
    assert captured.span(RUN).attributes["infer.input.shapes"] == "characters[10]"
    assert captured.span("ffn_up-0").attributes["infer.output.shapes"] == "f32[4,1536]"
