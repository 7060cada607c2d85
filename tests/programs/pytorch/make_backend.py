"""Has otel-infer import PyTorch before the program does."""

import otel_infer

otel_infer.configure().compile_backend("eager")
