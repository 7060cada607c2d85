"""Instruments two models with `operators=True`, and prints their outputs and their spans."""

import torch

from otel_infer import testing

with testing.capture() as captured:
    for _ in range(2):
        model = torch.nn.Sequential(torch.nn.ReLU())
        print(captured.telemetry.instrument(model, operators=True)(torch.ones(1)).item())
print(captured.tree())
