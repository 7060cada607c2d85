"""A traced service pays for none of the libraries that the commands and reports use."""

import sys

import pytest

from support.needs import need_module
from support.processes import PROGRAMS, cli, run_program
from support.served import JOBS, write_model

pytestmark = pytest.mark.once

UNWANTED = {"click", "jinja2", "markdown_it", "markupsafe", "pygments", "rich"}
UNWANTED |= {"otel_infer._tools"}
SERVE = PROGRAMS / "project" / "serve.py"


def unwanted_in(result):
    loaded = set(result.stdout.split())
    assert "atexit" in loaded
    return loaded & UNWANTED


@pytest.mark.parametrize("way", ["configure", "no code"])
@pytest.mark.parametrize("runtime", JOBS)
def test_tracing_imports_no_library_of_the_commands(runtime, way, http, tmp_path):
    need_module(runtime, runtime)
    write_model(runtime, tmp_path)
    env = {
        "OTEL_INFER_OTLP_ENDPOINT": http.endpoint,
        "OTEL_INFER_CHROME_TRACE": "trace.json",
        "OTEL_INFER_EXEC_TIME": "exec_time.json",
        "OTEL_INFER_SUMMARY": "summary.md",
    }
    if way == "configure":
        result = run_program(SERVE, "--configure", runtime, env=env, cwd=tmp_path)
    else:
        result = cli("run", "--", sys.executable, SERVE, runtime, env=env, cwd=tmp_path)
    assert sum(span.name.startswith("infer ") for span in http.spans) == 3
    assert {"trace.json", "summary.md"} <= {file.name for file in tmp_path.iterdir()}
    if found := unwanted_in(result):
        untraced = run_program(SERVE, runtime, cwd=tmp_path)
        assert found <= unwanted_in(untraced)
