"""Traces a module after deleting the private names of PyTorch's that the adapter can do without."""

import torch

from otel_infer import testing

del torch._C.DisableTorchFunction, torch._C._is_torch_function_mode_enabled
del torch._C._current_graph_task_id, torch._C._get_accelerator, torch._C._dynamo
del torch.fx._symbolic_trace
with testing.capture() as captured:
    captured.telemetry.instrument(torch.nn.Sequential(torch.nn.ReLU()))(torch.ones(2))
print(captured.tree("infer.output.shapes"))
