"""The arithmetic that we report, and that which PyTorch counts."""

import json

from otel_infer import testing
from otel_infer._tools.cli.convert import convert

FLOPS = "infer.operation.flops"


def flops_by_name(spans):
    return [(span.name, span.attributes[FLOPS]) for span in spans if FLOPS in span.attributes]


def total_flops(spans):
    return sum(flops for _, flops in flops_by_name(spans))


def converted(path, format):
    output = path.with_suffix(f".{format}.json")
    convert.main([str(path), "--to", format, "-o", str(output)], standalone_mode=False)
    return output


def flops_in_file(path):
    """Return the name and the flops of each job that has them, as `convert` writes it."""
    events = json.loads(converted(path, "chrome").read_text())
    events = events["traceEvents"] if isinstance(events, dict) else events
    return [(e["name"], e["args"][FLOPS]) for e in events if FLOPS in e.get("args", {})]


def traced_spans(target, call, **options):
    """Instrument the target, and return the spans of one call."""
    with testing.capture() as captured:
        captured.telemetry.instrument(target, **options)
        call()
        captured.telemetry.uninstrument(target)
    return captured.spans


def counted_by_torch(call):
    """Count a call's arithmetic, with attention as the products that PyTorch's counter knows."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    # Gradients keep PyTorch from its fused layers.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as mode:
        call()
    return mode.get_total_flops()
