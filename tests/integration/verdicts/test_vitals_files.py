"""The files that are kept open for vitals are bounded, and are never taken for a program's own."""

import json
from pathlib import Path

from support.needs import need
from support.processes import run_program


def test_they_follow_threads_and_forks_and_leave_a_reused_descriptor_alone(native, tmp_path):
    schedstat = Path("/proc/thread-self/schedstat")
    need(schedstat.exists() and schedstat.read_text().split()[2] != "0", "Linux's schedstat")
    assert json.loads(run_program("verdicts/closes_descriptors.py", tmp_path / "own").stdout) == {
        "at most": 48,
        "after their threads": [],
        "in a child": 0,
        "reads again": True,
        "the program's": [1, 1],
    }
