"""The otel-infer program: one module a command."""
