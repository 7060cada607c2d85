"""Uses each kind of Hugging Face object once, and knows nothing of otel-infer."""

import sys

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

embedder, reranker, generator, *folders = sys.argv[1:]
SentenceTransformer(embedder).encode("fox")
CrossEncoder(reranker).predict([("fox", "dog")])
transformers.pipeline("text-generation", generator)("The", max_new_tokens=1)
for source in (generator, *folders):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.generate(torch.tensor([[1, 2]]), max_new_tokens=1)
for width in (2, 3, 2):
    torch.nn.Linear(width, 2).eval()(torch.ones(width))
