"""How `otel-infer run` hands over to its program."""

import signal

import pytest

from support.processes import cli, error_line


@pytest.mark.parametrize("name", ["PIPE", "XFSZ"])
def test_the_program_does_not_inherit_the_signals_that_python_ignores(name, tmp_path):
    script = f"ulimit -c 0; kill -s {name} $$"
    result = cli("run", "--", "sh", "-c", script, check=False, cwd=tmp_path)
    assert result.returncode == -signal.Signals[f"SIG{name}"]


def test_an_empty_command_is_refused():
    assert "the command is empty" in error_line("run", "--", "", "app.py")
