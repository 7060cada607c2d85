"""A traced service pays for none of the libraries that the commands and reports use."""

import sys

import pytest

from support.needs import need_module
from support.processes import cli, python
from support.served import PROGRAMS, instrumented, write_model

pytestmark = pytest.mark.once

UNWANTED = {"click", "jinja2", "markdown_it", "markupsafe", "pygments", "rich"}
UNWANTED |= {"otel_infer._tools"}
# Registered first, so it runs last, when everything has been exported.
LIST_AT_EXIT = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
SERVE = "for _ in range(3): infer()\n"


def unwanted_in(result):
    loaded = set(result.stdout.split())
    assert "atexit" in loaded
    return loaded & UNWANTED


@pytest.mark.parametrize("way", ["configure", "no code"])
@pytest.mark.parametrize("runtime", PROGRAMS)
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
        program = (
            f"{LIST_AT_EXIT}import otel_infer\ntelemetry = otel_infer.configure()\n"
            f"{instrumented(runtime)}{SERVE}telemetry.shutdown()"
        )
        result = python(program, env=env, cwd=tmp_path)
    else:
        # Here otel-infer's exit handlers may be older than ours, so they are run beforehand.
        finish = "from otel_infer._util import process; process.run_exit_handlers()"
        program = LIST_AT_EXIT + PROGRAMS[runtime] + SERVE + finish
        result = cli("run", "--", sys.executable, "-c", program, env=env, cwd=tmp_path)
    assert sum(span.name.startswith("infer ") for span in http.spans) == 3
    assert {"trace.json", "summary.md"} <= {file.name for file in tmp_path.iterdir()}
    if found := unwanted_in(result):
        untraced = python(LIST_AT_EXIT + PROGRAMS[runtime] + SERVE, cwd=tmp_path)
        assert found <= unwanted_in(untraced)
