"""Calls one module, and knows nothing of otel-infer."""

import torch

torch.nn.ReLU().eval()(torch.ones(2))
