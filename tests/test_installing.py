"""Installs the package elsewhere, as a user would."""

import itertools
import shutil
import site
import sys
import tomllib
import venv
import zipfile

import pytest

from support.models import need_onnx
from support.needs import need
from support.processes import ROOT, run

pytestmark = [pytest.mark.timeout(900), pytest.mark.once]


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


def install(folder, requirement, *, borrow_dependencies, env=None):
    venv.create(folder)
    python = folder / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement]
    run(*pip, *["--no-deps"] * borrow_dependencies, env=env)
    if borrow_dependencies:
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin" / "otel-infer"


def assert_demo_runs(program, core_name, folder):
    assert f"({core_name})" in run(program, "--version", env={"OTEL_INFER_CORE": ""}).stdout
    assert "Slowest jobs" in run(program, "demo", cwd=folder).stdout
    assert '"infer demo"' in (folder / "otel-infer-out" / "trace.json").read_text()


def test_from_a_wheel_built_from_the_source_distribution(c_core, source, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    files = zipfile.ZipFile(wheel).namelist()
    assert {"otel_infer/py.typed", "otel_infer/include/otel_infer.h"} <= set(files)
    assert any(name.endswith("licenses/LICENSE") for name in files)
    program = install(tmp_path / "venv", f"{wheel}[onnx]", borrow_dependencies=False)
    assert_demo_runs(program, "C core", tmp_path)


@pytest.mark.parametrize("compiler", ["present", "missing"])
def test_from_a_git_url(request, source, tmp_path, compiler):
    if compiler == "present":
        request.getfixturevalue("c_core")
    program = install(
        tmp_path / "venv",
        f"otel-infer[onnx] @ git+{source.as_uri()}",
        borrow_dependencies=True,
        env={"CC": str(tmp_path / "no-compiler")} if compiler == "missing" else {},
    )
    assert_demo_runs(program, "C core" if compiler == "present" else "pure-Python core", tmp_path)


def test_the_oldest_versions_tested_are_those_allowed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("onnx", "openvino", "litert"))
    allowed = itertools.chain(project["dependencies"], *extras)
    wanted = [
        one.replace(">=", "==")
        for one in allowed
        if one.startswith(("opentelemetry", "onnxruntime", "openvino", "ai-edge"))
    ]
    assert (ROOT / "tests" / "oldest.txt").read_text().split() == wanted
