"""Serves two requests as `transformers serve` does, and knows nothing of otel-infer."""

import sys

import transformers

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
config = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
manager = model.init_continuous_batching(continuous_batching_config=config)
manager.warmup()
manager.start()
for prompt in ([1, 2, 3], [4, 5]):
    manager.add_request(prompt, max_new_tokens=3, streaming=True)
manager.stop()
