"""Loads and measures a model for `otel-infer profile`, with a loader for each runtime."""
