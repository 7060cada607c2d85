"""Continuous batching: each request has one span, and each of the engine's steps is one run."""

import gc
import queue
import sys
import threading
import weakref
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import otel_infer as oi
from otel_infer import testing
from otel_infer._runtimes.huggingface import batching, compat
from support.generations import tiny_llama
from support.needs import need_module
from support.pretrained import pretrained
from support.processes import PROGRAMS, cli
from support.spans import named

try:
    import torch
    import transformers
except ImportError:
    torch = transformers = None

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [[1, 2, 3, 4], [5, 6, 7]]
INPUT, OUTPUT = "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"
REASONS, KIND = "gen_ai.response.finish_reasons", "infer.step.kind"
CACHED, PREEMPTIONS = "infer.generation.cached_tokens", "infer.generation.preemptions"
WAIT_SECONDS = 60


@pytest.fixture(autouse=True)
def _transformers(request, monkeypatch):
    need_module("transformers", "transformers")
    if transformers.__version__.startswith("4.") and "recognised" not in request.node.name:
        pytest.skip("transformers 4 has another kind of continuous batching")
    if not transformers.__version__.startswith("4."):  # A manager collects as it stops, slowly.
        monkeypatch.setattr(
            sys.modules[transformers.ContinuousBatchingManager.__module__], "gc", Mock()
        )


@pytest.fixture
def model(captured):
    return captured.telemetry.instrument(tiny_llama(), name="m", depth=1)


def configs(sequences=1, **settings):
    settings = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 32, "seed": 0} | settings
    writing = {"max_new_tokens": 3, "eos_token_id": -1, "do_sample": sequences > 1}
    return {
        "generation_config": transformers.GenerationConfig(
            **writing, num_return_sequences=sequences
        ),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(**settings),
    }


def generate(model, prompts=PROMPTS, new_tokens=3, **settings):
    """Queue all the prompts before the engine starts, so that its steps are always the same."""
    manager = model.init_continuous_batching(**configs(return_logprobs=True, **settings))
    manager.add_requests(prompts, max_new_tokens=new_tokens)
    return serve(manager)


def serve(manager):
    manager.start()
    manager.stop()
    results = iter(manager.get_result, None)
    return {one.request_id: (one.generated_tokens, one.logprobs, one.error) for one in results}


@contextmanager
def held_at_step(model, manager, number):
    """Start the manager, and hold it within a step's forward for the length of the block."""
    reached, released, calls = threading.Event(), threading.Event(), []

    def hold(*_):
        calls.append(None)
        if len(calls) == number:
            reached.set()
            released.wait(WAIT_SECONDS)

    manager.warmup()
    model.register_forward_hook(hold)
    manager.start()
    try:
        assert reached.wait(WAIT_SECONDS)
        yield
    finally:
        released.set()


def requests(captured, *keys):
    spans = [span for span in captured.spans if span.name == "generate m"]
    return sorted(tuple(span.attributes.get(key) for key in (INPUT, *keys)) for span in spans)


def kinds(captured):
    return [span.attributes[KIND] for span in captured.spans if span.name == "infer m"]


@pytest.mark.once
def test_smollm(captured):
    smollm = pretrained("AutoModelForCausalLM", SMOLLM).float()

    def write():
        results = smollm.generate_batch([[504, 2767, 314]], **configs(return_logprobs=True))
        return [(one.generated_tokens, one.logprobs) for one in results.values()]

    expected = write()
    captured.telemetry.instrument(smollm, depth=1)
    with captured.tracer.start_as_current_span("request"):
        assert write() == expected
    step = f"\n    infer {SMOLLM}\n      model\n      lm_head"
    assert captured.tree() == f"request\n  generate {SMOLLM}" + step * 3


@pytest.mark.parametrize("scheduler", ["fifo", "prefill_first"])
def test_each_request_is_in_its_callers_trace_and_each_shared_step_is_one_run(captured, scheduler):
    expected = generate(model := tiny_llama(), scheduler_type=scheduler)
    captured.telemetry.instrument(model, name="m", version="7", depth=1)
    manager = model.init_continuous_batching(
        **configs(scheduler_type=scheduler, return_logprobs=True)
    )
    for number in (1, 0):  # as `add_requests` sorts them
        with captured.tracer.start_as_current_span("request"):
            manager.add_request(PROMPTS[number], f"req_{number}", streaming=bool(number))
    assert serve(manager) == expected
    request, step = "request\n  generate m\n", "infer m\n  model\n  lm_head\n"
    assert captured.tree() + "\n" == request * 2 + step * 3
    assert kinds(captured) == ["prefill", "decode", "decode"]
    found = requests(captured, OUTPUT, REASONS, CACHED, PREEMPTIONS, "infer.model.version")
    assert found == [(length, 3, ("length",), 0, 0, "7") for length in (3, 4)]
    span, prefill = (
        next(s for s in captured.spans if s.name == n) for n in ("generate m", "infer m")
    )
    waited = span.attributes["infer.queue.duration_ns"]
    first_token = span.attributes["infer.generation.first_token_ns"]
    assert 0 < waited <= first_token - (prefill.end_time - prefill.start_time)
    assert first_token < span.end_time - span.start_time


def test_generate_with_a_paged_cache_makes_only_its_requests_spans(captured, model):
    model.generate_batch(PROMPTS, **configs(), persistent_manager=True)  # to size its cache
    captured.clear()
    model._cached_continuous_batching_manager._request_counter = 0  # `generate` relies on this.
    model.generate(torch.tensor([[1, 2], [3, 4]]), max_new_tokens=2, cache_implementation="paged")
    assert requests(captured, OUTPUT) == [(2, 2), (2, 2)]


def test_a_long_prompt_is_prefilled_in_chunks_and_then_found_in_the_cache(captured, model):
    prompt = list(range(41))
    generate(model, [prompt, [*prompt, 1]], 2, max_requests_per_batch=1)
    assert kinds(captured) == ["prefill", "prefill", "decode", "prefill", "decode"]
    assert requests(captured, CACHED) == [(41, 40), (42, 0)]


@pytest.mark.parametrize("swap_gib", [0, 1e-3], ids=["recomputed", "swapped"])
def test_a_full_cache_preempts_a_request(captured, model, swap_gib, monkeypatch):
    empty = torch.empty  # Only a GPU's driver can pin memory.
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=0, **rest: empty(*size, **rest))
    settings = {
        "new_tokens": 12,
        "num_blocks": 5,
        "safety_margin": 0,
        "cpu_offload_space": swap_gib,
    }
    assert generate(model, **settings) == generate(tiny_llama(), **settings)
    assert requests(captured, OUTPUT, CACHED, PREEMPTIONS) == [(3, 12, 0, 1), (4, 12, 0, 0)]


def test_a_request_for_several_sequences_has_one_span(configure, app):
    reader = InMemoryMetricReader()
    telemetry = configure(tracer_provider=app.provider, meter_provider=MeterProvider([reader]))
    assert (
        len(generate(telemetry.instrument(tiny_llama(), name="m"), PROMPTS[:1], sequences=3)) == 3
    )
    span = named(app.spans, "generate m")
    assert (span.attributes[INPUT], span.attributes[OUTPUT]) == (4, 9)
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    (metric,) = [one for one in scope.metrics if one.name.endswith("time_per_output_token")]
    later_ns = span.end - span.start - span.attributes["infer.generation.first_token_ns"]
    assert metric.data.data_points[0].sum == pytest.approx(later_ns / 2 / 1e9)


def test_a_request_that_ends_by_itself_says_stop(captured, model):
    manager = model.init_continuous_batching(**configs())
    manager.add_request(PROMPTS[0], eos_token_id=list(range(64)))
    serve(manager)
    assert requests(captured, OUTPUT, REASONS) == [(4, 1, ("stop",))]


def test_cancelled_requests_end_whether_they_run_or_wait(captured, model):
    manager = model.init_continuous_batching(**configs(max_requests_per_batch=1))
    ids = [manager.add_request(prompt, max_new_tokens=9) for prompt in PROMPTS]
    with held_at_step(model, manager, 2):
        for id in ids:
            manager.cancel_request(id)
    manager.stop()
    assert requests(captured, OUTPUT, REASONS) == [(3, 0, ("abort",)), (4, 2, ("abort",))]


def test_a_request_that_is_cancelled_before_it_forks_ends_at_once(captured, model):
    manager = model.init_continuous_batching(**configs(sequences=2))
    manager.cancel_request(manager.add_request(PROMPTS[0]))
    manager.add_request(PROMPTS[1])
    with held_at_step(model, manager, 1):
        found = requests(captured, OUTPUT, REASONS)
    manager.stop()
    assert found == [(4, 0, ("abort",))]


def test_a_hard_stop_ends_the_requests_that_are_left(captured, model):
    manager = model.init_continuous_batching(**configs())
    manager.add_request(PROMPTS[0])
    with held_at_step(model, manager, 1):
        manager.add_request(PROMPTS[1])
        manager.stop(block=False, hard_stop=True)
    manager.join(0)
    assert requests(captured, OUTPUT, REASONS) == [(3, 0, ("abort",)), (4, 1, ("error",))]


def test_requests_that_are_refused_or_never_served_end(captured, model, monkeypatch):
    generate(model, [list(range(30))], num_blocks=2)
    manager = model.init_continuous_batching(**configs())
    manager.add_request(PROMPTS[0])
    monkeypatch.setattr(manager.input_queue, "_put", Mock(side_effect=queue.Full))
    with pytest.raises(queue.Full):
        manager.add_request(PROMPTS[1])
    manager.stop()
    assert requests(captured, REASONS, "error.type") == [
        (3, ("error",), "queue.Full"),
        (4, ("abort",), None),
        (30, ("error",), "ValueError"),
    ]


def test_a_failed_step_marks_its_module_itself_and_its_request(captured, model):
    wrong = [[1, 999]]
    assert generate(model, wrong) == generate(tiny_llama(), wrong)
    assert captured.tree() == "generate m !IndexError\n  infer m !IndexError\n    model !IndexError"


@pytest.mark.once
def test_operators_are_jobs_of_a_step(captured, native):
    generate(captured.telemetry.instrument(tiny_llama(), name="m", operators=True), new_tokens=1)
    assert "\n  lm_head\n    aten::linear" in captured.tree()
    assert kinds(captured) == ["prefill"]


def test_an_ordinary_step_has_no_span():
    with testing.capture(oi.Detail(ratio=0, keep_if_slow=None)) as captured:
        generate(captured.telemetry.instrument(tiny_llama(), name="m"))
    assert requests(captured, OUTPUT) == [(3, 3), (4, 3)]
    assert all(
        "infer.slow.cause" in span.attributes for span in captured.spans if span.name == "infer m"
    )


def test_a_running_manager_follows_instrument_and_uninstrument(captured):
    model = tiny_llama()
    with model.continuous_batching_context_manager(**configs()) as manager:
        for change in (
            lambda: None,
            lambda: captured.telemetry.instrument(model, name="other", depth=0),
            lambda: captured.telemetry.instrument(model, name="m", depth=0),
            lambda: captured.telemetry.uninstrument(model),
        ):
            change()
            manager.add_request(PROMPTS[0], max_new_tokens=1)
            assert manager.get_result(timeout=WAIT_SECONDS).error is None
    assert captured.tree() == "generate other\n  infer other\ngenerate m\n  infer m"


def test_a_fault_in_tracing_harms_no_request(model, monkeypatch, caplog):
    monkeypatch.setattr(compat, "batch_of", Mock(side_effect=AttributeError))
    assert generate(model) == generate(tiny_llama())
    assert "continuous batching could not be traced" in caplog.text


@pytest.mark.once
def test_tracing_keeps_no_cache_alive(model):
    with model.continuous_batching_context_manager(**configs()) as manager:
        manager.add_request(PROMPTS[0])
        held = [weakref.ref(manager), weakref.ref(manager.batch_processor.cache)]
    del manager
    gc.collect()
    assert [reference() for reference in held] == [None, None]


@pytest.fixture
def pipelining(monkeypatch):
    """Stand in for a device's streams and events, without which batching cannot be asynchronous."""
    buffers = sys.modules[f"{compat.PACKAGE}.input_outputs"]
    monkeypatch.setattr(buffers.ContinuousBatchingAsyncIOs, "_supported_device_types", ("cpu",))
    monkeypatch.setattr(buffers, "create_device_stream", lambda device: Mock())
    monkeypatch.setattr(torch, "Event", lambda *_, **__: Mock())
    for module in ("input_outputs", "model_runner", "continuous_api"):
        monkeypatch.setattr(f"{compat.PACKAGE}.{module}.stream_context", nullcontext)


def test_asynchronous_steps_follow_one_another_and_the_last_has_no_known_end(
    captured, model, pipelining
):
    assert generate(model, use_async_batching=True) == generate(
        tiny_llama(), use_async_batching=True
    )
    assert requests(captured, OUTPUT, REASONS) == [(3, 3, ("length",)), (4, 3, ("length",))]
    steps = [span for span in captured.spans if span.name != "generate m"]
    assert kinds(captured) == ["prefill", "decode", "decode", "decode"]
    assert ["infer.time.estimated_end" in step.attributes for step in steps] == [
        False,
        False,
        False,
        True,
    ]
    assert all(
        "asynchronous" in step.attributes["infer.jobs.missing"]
        or "C core" in step.attributes["infer.jobs.missing"]
        for step in steps
    )


def test_a_version_that_is_not_recognised_warns_once_and_is_left_alone(
    captured, monkeypatch, caplog
):
    model = captured.telemetry.instrument(tiny_llama(), name="m", depth=0)
    if not transformers.__version__.startswith("4."):
        monkeypatch.setitem(compat._METHODS["router"], "deliver", ("renamed",))
        monkeypatch.setattr(compat, "is_recognised", compat.is_recognised.__wrapped__)
    batching._warn_of_version.cache_clear()
    model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=1)
    assert "recognise" not in caplog.text
    captured.clear()
    manager = model.init_continuous_batching()
    assert [manager.add_request(prompt) for prompt in PROMPTS] == ["req_0", "req_1"]
    manager.stop()
    assert caplog.text.count("does not recognise the continuous batching") == 1
    assert captured.spans == []


@pytest.mark.once
def test_without_code(http, tmp_path):
    tiny_llama().save_pretrained(tmp_path / "m")
    program = PROGRAMS / "huggingface/batch_continuously.py", tmp_path / "m"
    cli("run", "--otlp-endpoint", http.endpoint, "--", sys.executable, *program)
    found = [span.attributes for span in http.spans if span.name == "generate m"]
    assert sorted((one[INPUT], one[OUTPUT]) for one in found) == [(2, 3), (3, 3)]
    assert {span.name for span in http.spans if span.name.startswith("infer ")} == {"infer m"}
    assert "lm_head" in {span.name for span in http.spans}


class TestConformance(testing.AdapterConformance):
    """A call is one step. The suite knows of no span between it and the caller's."""

    threads_share_a_model = False

    @pytest.fixture(autouse=True)
    def _without_the_requests_span(self, monkeypatch):
        spans = testing.Capture.spans.fget

        def without(captured):
            found = spans(captured)
            parents = {s.context.span_id: s.parent for s in found if s.name == "generate subject"}
            for span in found:
                span._parent = span.parent and parents.get(span.parent.span_id, span.parent)
            return [span for span in found if span.name != "generate subject"]

        monkeypatch.setattr(testing.Capture, "spans", property(without))

    def make_model(self):
        return tiny_llama()

    def call(self, model, prompt=(1, 2, 3)):
        ((*output, error),) = generate(model, [list(prompt)], 1).values()
        if error is not None:
            raise IndexError(error)
        return output

    def call_wrongly(self, model):
        return self.call(model, [999])
