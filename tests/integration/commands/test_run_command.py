"""How `otel-infer run` hands over to its program."""

import signal
from pathlib import Path

import pytest

from support.processes import cli, error_line
from support.receivers import free_port


@pytest.mark.parametrize("name", ["PIPE", "XFSZ"])
def test_the_program_does_not_inherit_the_signals_that_python_ignores(name):
    script = f"ulimit -c 0; kill -s {name} $$"
    result = cli("run", "--", "sh", "-c", script, check=False)
    assert result.returncode == -signal.Signals[f"SIG{name}"]


def test_a_withheld_credential_is_not_in_the_programs_environment(http):
    endpoint = f"http://127.0.0.1:{free_port()}"
    env = {"OTEL_INFER_OTLP_ENDPOINT": endpoint, "OTEL_INFER_OTLP_HEADERS": "bad"}
    variables = cli("run", "--otlp-endpoint", http.endpoint, "--", "env", env=env).stdout
    assert f"OTEL_INFER_OTLP_ENDPOINT={http.endpoint}" in variables
    assert "OTEL_INFER_OTLP_HEADERS" not in variables


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "", "app.py"], "the command is empty"),
        (["--", "no-such-program"], "cannot run no-such-program: No such file"),
        (["--ratio", "2", "--", "true"], "ratio must be a number from 0 to 1"),
        (["--keep-if-slow", "p95", "--", "true"], "seconds, p99 or auto, not 'p95'"),
        (["--exec-time", "notes.txt", "--", "true"], "is not an exec-time table"),
        (["--chrome-trace", "notes.txt/t.json", "--", "true"], "cannot write"),
        ([], "Missing argument"),
    ],
)
def test_bad_input_is_refused_before_the_program_starts(arguments, cause):
    Path("notes.txt").write_text("no table")
    assert cause in error_line("run", *arguments)
