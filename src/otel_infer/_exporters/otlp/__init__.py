"""Exports OTLP: `encoder` makes the requests, and `exporter` sends them by `http` or `grpc`."""
