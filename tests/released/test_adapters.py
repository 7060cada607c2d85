"""Another package's adapter. Entry points are read once, so each test has a process of its own."""

import os
import re
import sys
from pathlib import Path

import pytest

import otel_infer as oi
from otel_infer import analysis
from support.needs import need
from support.processes import cli, python, run

TOY = Path(__file__).with_name("toy")


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    (info := tmp_path / "toy-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[otel_infer.adapters]\ntoyrt = toyrt\n")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{TOY}", prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def check(name):
    options = ("--noconftest", "-p", "no:cacheprovider", f"{TOY / 'checks.py'}::{name}")
    run(sys.executable, "-m", "pytest", *options, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})


def test_an_adapter_in_python():
    check("TestOnAnyCore")


def test_an_adapter_for_native_code(native):
    need(sys.platform == "linux", "Linux")
    check("TestNativeJobs")


def test_the_python_core_has_no_table():
    program = "from otel_infer import adapters; print(adapters.c_table())"
    assert python(program, env={"OTEL_INFER_CORE": "python"}).stdout == "0\n"


def test_run_knows_an_adapter():
    cli("run", "--chrome-trace=t.json", sys.executable, "-c", "import toyrt; toyrt.Model()([2])")
    (model,) = analysis.analyze("t.json").models
    assert (model.name, [job.name for job in model.jobs]) == ("toy", ["invert"])


def test_the_header_keeps_its_names():
    found = set(re.findall(r"\w+", Path(oi.get_include(), "otel_infer.h").read_text()))
    names = "connect register current begin end fail buffer mark operation"
    assert found >= {"OTEL_INFER_OUTERMOST", *(f"otel_infer_{name}" for name in names.split())}
