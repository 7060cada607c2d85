"""The `otel-infer` program. `main.py` lists its commands, and the module that has each."""
