"""Installs the package elsewhere, as a user would."""

import importlib.util
import platform
import re
import shutil
import site
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from support.models import need_onnx
from support.needs import need
from support.processes import PROGRAMS, ROOT, run
from support.served import JOBS, write_model

pytestmark = [pytest.mark.timeout(900), pytest.mark.once]

TOOLCHAIN = ROOT / ".cache" / "manylinux"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of its own, without what was built in it."""
    need_onnx()
    need(shutil.which("git") and (ROOT / ".git").exists(), "git, and a clone")
    download = tmp_path_factory.mktemp("download")
    reachable = run(
        sys.executable, "-m", "pip", "download", "-d", download, "setuptools", check=False
    )
    need(reachable.returncode == 0, "a package index, for the build's requirements")
    copy = tmp_path_factory.mktemp("source")
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in listed.splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "copy"]):
        run("git", *command, cwd=copy)
    return copy


def with_only(folder, *programs):
    """The variables of a machine that has these programs, and no others."""
    (folder / "programs").mkdir()
    for name in programs:
        need(shutil.which(name), name)
        (folder / "programs" / name).symlink_to(shutil.which(name))
    return {"PATH": str(folder / "programs"), "CC": "cc", "CXX": "c++", "OTEL_INFER_CORE": ""}


def install(folder, *arguments, env):
    """Returns the `bin` of a new environment."""
    venv.create(folder / "venv")
    programs = folder / "venv" / "bin"
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    run(*pip, "install", "--no-compile", *arguments, env=env)
    return programs


def borrow_packages(programs):
    """They come after the environment's own, and the checkout is not among them."""
    (packages,) = programs.parent.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))


def assert_demo_runs(programs, core_name, folder, env):
    assert f"({core_name})" in run(programs / "otel-infer", "--version", env=env).stdout
    assert "Slowest jobs" in run(programs / "otel-infer", "demo", cwd=folder, env=env).stdout
    assert '"infer demo"' in (folder / "otel-infer-out" / "trace.json").read_text()


def make_wheel(source, **options):
    """With the tools that are here already."""
    need(sys.platform == "linux", "Linux")
    need((TOOLCHAIN / ".installed").exists(), "the wheel's compiler, which `make wheel` installs")
    tools = [f"BIN={Path(sys.executable).parent}", f"TOOLCHAIN={TOOLCHAIN}", "VENV=.venv"]
    env = {"MAKEFLAGS": ""}
    return run("make", "wheel", *tools, "--old-file=.venv/.wheel", cwd=source, env=env, **options)


@pytest.fixture(scope="module")
def wheel(source):
    make_wheel(source)
    (built,) = (source / "dist").iterdir()
    return built


def test_the_wheel_is_manylinux_and_whole(wheel, tmp_path):
    assert wheel.name.endswith(f"-manylinux_2_24_{platform.machine()}.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = archive.namelist()
        libraries = [archive.extract(name, tmp_path) for name in files if ".so" in name]
    assert {"otel_infer/py.typed", "otel_infer/include/otel_infer.h"} <= set(files)
    assert any(name.endswith("licenses/LICENSE") for name in files)
    # One from each folder of sources, and no copy of a library that a runtime loads too.
    assert sorted(Path(library).parent.relative_to(tmp_path) for library in libraries) == sorted(
        folder.parent.relative_to(ROOT / "src") for folder in (ROOT / "src").rglob("native")
    )
    assert not re.search("RPATH|RUNPATH", run("readelf", "--dynamic", *libraries).stdout)


def test_every_hook_works_from_the_wheel_with_no_compiler(wheel, http, tmp_path):
    env = with_only(tmp_path)
    programs = install(tmp_path, f"{wheel}[onnx]", env=env)
    assert_demo_runs(programs, "C core", tmp_path, env)  # with only what it asks for

    borrow_packages(programs)
    present = set(filter(importlib.util.find_spec, JOBS))
    for runtime in present:
        write_model(runtime, tmp_path)
    # `doctor` runs in the same process, so that each hook is proven only once.
    serve = [PROGRAMS / "project" / "serve.py", "--configure", "--doctor", *sorted(present)]
    env |= {"OTEL_INFER_OTLP_ENDPOINT": http.endpoint, "OTEL_INFER_OPERATORS": "true"}
    output = run(programs / "python", *serve, cwd=tmp_path, env=env).stdout
    assert output.startswith(str(tmp_path)), "another otel_infer was imported"
    assert set(re.findall(r"^  (\w+) .* works?$", output, re.MULTILINE)) == present
    assert {JOBS[runtime] for runtime in present} <= {span.name for span in http.spans}
    need(present == set(JOBS), f"{sorted(JOBS.keys() - present)}, for their hooks")


def test_no_wheel_is_made_if_a_hook_does_not_compile(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy", ignore=shutil.ignore_patterns("dist"))
    # The other parts are left with nothing to compile, to save time.
    for file in (copy / "src").rglob("native/*.c*"):
        file.write_text("#error a broken hook" if file.name == "hook.cc" else "")
    result = make_wheel(copy, check=False)
    assert result.returncode != 0
    assert "a broken hook" in result.stdout + result.stderr
    assert not list(copy.rglob("*.whl"))


@pytest.mark.parametrize(
    ("compiler", "core_name", "why_no_hook"),
    [((), "pure-Python core", "the C core"), (("cc", "as", "ld"), "C core", "a C++ compiler")],
    ids=["no compiler", "C but not C++"],
)
def test_from_a_git_url(source, tmp_path, compiler, core_name, why_no_hook):
    env = with_only(tmp_path, "git", "uname", *compiler) | {"CFLAGS": "-O0"}
    programs = install(tmp_path, "--no-deps", f"otel-infer @ git+{source.as_uri()}", env=env)
    borrow_packages(programs)
    assert_demo_runs(programs, core_name, tmp_path, env)
    describe = PROGRAMS / "project" / "describe_hook.py"
    output = run(programs / "python", describe, cwd=tmp_path, env=env).stdout
    assert f"the hook needs {why_no_hook}" in output
