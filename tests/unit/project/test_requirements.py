"""The versions that are tested agree with those that the package allows."""

import itertools
import tomllib

from support.processes import ROOT


def test_the_oldest_versions_tested_are_those_allowed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("onnx", "openvino", "litert"))
    allowed = itertools.chain(project["dependencies"], *extras)
    wanted = [
        requirement.replace(">=", "==")
        for requirement in allowed
        if requirement.startswith(("opentelemetry", "onnxruntime", "openvino", "ai-edge"))
    ]
    assert (ROOT / "tests" / "oldest.txt").read_text().split() == wanted
