"""Runs programs as a user would."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
PROGRAMS = ROOT / "tests" / "programs"
# What any program may truthfully log, on a machine that other tests keep busy.
BUSY_MACHINE = re.compile(
    r"^.*( the finding (slower|short_of_cores)\b| in the unsampled trace \w+ was slow).*\n?", re.M
)


def run(*command, env=None, check=True, **options):
    result = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=500,
        **options,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    result.stderr = BUSY_MACHINE.sub("", result.stderr)
    return result


def python(code, *arguments, **options):
    """Run a string. It is for the pinned tests of `tests/released`; others use `run_program`."""
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)


def run_program(name, *arguments, **options):
    """Run a file of `tests/programs`, such as "exporters/two_writers.py", to its end."""
    return run(sys.executable, PROGRAMS / name, *arguments, **options)


def start_program(name, *arguments, **options):
    command = [sys.executable, PROGRAMS / name, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **{**pipes, **options})


def cli(*arguments, **options):
    return run(sys.executable, "-m", "otel_infer", *arguments, **options)


def error_line(*arguments, **options):
    """The one line with which a command refuses."""
    result = cli(*arguments, check=False, **options)
    assert result.returncode == 2, result.stdout + result.stderr
    (line,) = result.stderr.splitlines()
    return line
