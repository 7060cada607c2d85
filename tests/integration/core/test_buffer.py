"""The native buffer and the step hook's claims, driven by native threads under each sanitizer."""

import platform
import re
import shutil
import sys

import pytest

import otel_infer as oi
from support.needs import need
from support.processes import ROOT, run

CORE = ROOT / "src" / "otel_infer" / "_core" / "native"
HOOK = ROOT / "src" / "otel_infer" / "_runtimes" / "onnxruntime" / "native"
DRIVERS = ROOT / "tests" / "native"
CASES = re.findall(r"^ +CASE\((\w+)\)", (DRIVERS / "buffer_cases.c").read_text(), re.M)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the buffer is for Linux")


@pytest.fixture(scope="module", params=["thread", "address,undefined"])
def build(request, tmp_path_factory):
    """Compile sources once with a sanitizer, and give the command that runs them.

    Python's headers are not on the path, so these files cannot come to depend on them.
    """
    built = {}

    def command_for(compiler, *sources):
        need(shutil.which(compiler) and shutil.which("setarch"), f"{compiler} and setarch")
        if sources not in built:
            built[sources] = tmp_path_factory.mktemp("native") / "cases"
            flags = ["-g", "-O1", "-Wall", "-Wextra", "-Werror", "-pthread"]
            flags += [f"-I{folder}" for folder in (CORE, HOOK, oi.get_include())]
            flags += [f"-fsanitize={request.param}", "-fno-sanitize-recover=all"]
            flags += ["-std=c++17"] if compiler == "c++" else []
            run(compiler, *flags, *sources, "-o", built[sources], env={"LD_PRELOAD": ""})
        # Older sanitizers cannot start where addresses are as random as newer kernels make them.
        return "env", "-u", "LD_PRELOAD", "setarch", platform.machine(), "-R", built[sources]

    return command_for


@pytest.mark.once
@pytest.mark.parametrize("case", CASES)
def test_the_buffer(build, case):
    sources = DRIVERS / "buffer_cases.c", CORE / "buffer.c", CORE / "buffer_jobs.c"
    assert run(*build("cc", *sources), case).stderr == ""


@pytest.mark.once
def test_steps_find_their_own_run_among_those_that_share_options(build):
    hook = (HOOK / name for name in ("claims.cc", "graphs.cc", "shapes.cc"))
    sources = DRIVERS / "claim_cases.cc", *hook
    assert run(*build("c++", *sources)).stderr == ""
