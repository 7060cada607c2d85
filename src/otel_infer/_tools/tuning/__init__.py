"""Tries other ways to run a model for `otel-infer profile --tune`, and measures each one."""
