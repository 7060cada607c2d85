"""What the tests of `generate` share."""


def tiny_gpt2(layers=1):
    """The real class with random weights, for tests that take thousands of steps."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 2048, "n_embd": 8, "n_head": 1, "n_layer": layers}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=63, eos_token_id=63)).eval()


def tiny_llama():
    """A model with random weights that supports continuous batching, and never stops by itself."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, vocab_size=64, num_hidden_layers=1, eos_token_id=None)
    return LlamaForCausalLM(config).eval()


def steps_of(spans):
    key = "infer.step.index"
    return {span.attributes[key]: span for span in spans if key in span.attributes}


def check_generation(captured, model, kinds, input_tokens, output_tokens):
    """Returns the generation's attributes."""
    whole, steps = captured.span(f"generate {model}"), steps_of(captured.spans)
    assert [(at, s.attributes["infer.step.kind"]) for at, s in steps.items()] == [*enumerate(kinds)]
    assert {step.parent.span_id for step in steps.values()} == {whole.context.span_id}
    prefill = kinds.index("prefill")
    first_token = whole.start_time + whole.attributes["infer.generation.first_token_ns"]
    latest = steps[prefill + 1].start_time if prefill + 1 in steps else whole.end_time
    assert steps[prefill].end_time <= first_token <= latest
    assert whole.attributes["gen_ai.request.model"] == model
    assert whole.attributes.get("gen_ai.usage.input_tokens") == input_tokens
    assert whole.attributes["gen_ai.usage.output_tokens"] == output_tokens
    return whole.attributes
