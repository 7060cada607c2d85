"""Without the GIL. gRPC has no such build, so `make test-free-threaded` runs this file alone."""

import json
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from otel_infer._verdict.baseline import Baseline
from support.processes import run_program

pytestmark = pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python"
)


@pytest.mark.parametrize("route", ["direct", "replay"])
@pytest.mark.parametrize("forced", [{}, {"PYTHON_GIL": "0"}], ids=["by default", "forced"])
def test_the_gil_stays_off_and_threads_lose_nothing(tmp_path, route, forced):
    env = {**forced, "no_proxy": "127.0.0.1"}
    result = run_program("core/threads_without_gil.py", tmp_path / "t.json", route, env=env)
    assert result.stdout == f"False {400 * 4 * 9} 0\n"
    assert result.stderr == ""
    slices = [
        event for event in json.loads((tmp_path / "t.json").read_text()) if event["ph"] == "X"
    ]
    names = {event["args"].get("span_id"): event["name"] for event in slices}
    parents = {names[e["args"]["parent_span_id"]] for e in slices if e["name"] == "inner-job"}
    assert len(slices) == 400 * (1 + 4 * 11)
    assert parents == {"outer-job"}


def test_a_baseline_is_read_while_other_threads_add_to_it():
    baseline = Baseline()

    def judge(_):
        answers = set()
        for _ in range(100_000):
            answers.add(baseline.is_larger_than_usual(1))
            baseline.learn(1, gap_ns=0, slow=False, is_rare=False, is_new=False)
        return answers

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(judge, range(4))) == [{False}] * 4
