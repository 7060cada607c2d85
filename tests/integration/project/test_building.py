"""The flags with which the native parts are compiled."""

import runpy
import sys

import pytest

from support.processes import ROOT

pytestmark = pytest.mark.once


@pytest.mark.skipif(sys.platform != "linux", reason="the flags are GCC's")
@pytest.mark.parametrize(("given", "added"), [("-I/opt/include", ["-O3"]), ("-g -O1", [])])
def test_flags_in_the_environment_leave_them_optimised(monkeypatch, given, added):
    declared = {}
    fake = type(sys)("setuptools")  # An environment need not have it.
    fake.setup, fake.Extension = declared.update, lambda name, **settings: settings
    monkeypatch.setitem(sys.modules, "setuptools", fake)
    monkeypatch.setenv("CFLAGS", given)
    monkeypatch.setenv("CXXFLAGS", given)
    monkeypatch.chdir(ROOT)
    runpy.run_path("setup.py")
    flags = [extension["extra_compile_args"] for extension in declared["ext_modules"]]
    assert [[flag for flag in own if flag.startswith("-O")] for own in flags] == [added] * 8
