"""vLLM loads the plugin wherever both are installed. tests/vllm_engine has what it then does."""

from support.processes import run_program


def test_unasked_it_imports_next_to_nothing():
    imported = run_program("auto/unasked_vllm_plugin.py").stdout.split()
    assert imported == [
        "otel_infer",
        "otel_infer._auto",
        "otel_infer._auto.vllm_plugin",
        "otel_infer._version",
    ]
