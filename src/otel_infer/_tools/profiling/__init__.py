"""Loads and measures a model for `otel-infer profile`, with a module for each runtime."""
