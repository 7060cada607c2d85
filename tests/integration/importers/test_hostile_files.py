"""Files made to break the importers."""

import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otel_infer as oi
from otel_infer import analysis
from otel_infer._exporters.otlp.as_json import json_lines
from support.processes import DATA, run_program
from support.profiles import DEEP_PLACES, ORT_SESSION, SAMPLES, read_records, saved

odd_values = st.sampled_from(
    [None, True, -1, 2**70, 1e300, 0.5, "", "x", "NaN", "1e999999", [], [1], {}, {"a": []}]
)


@settings(max_examples=400)
@given(data=st.data())
def test_any_odd_value_is_read_or_refused_in_one_line(tmp_path, data):
    sample = data.draw(st.sampled_from([*SAMPLES, DATA / "formats" / "trace-1.json", None]))
    document = json.loads(
        sample.read_text() if sample else next(json_lines(read_records(ORT_SESSION)))
    )
    places, waiting = [], [document]
    while waiting:
        holder = waiting.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            waiting += [holder[key]] * isinstance(holder[key], dict | list)
    for _ in range(3):
        holder, key = places[data.draw(st.integers(0, len(places) - 1))]
        holder[key] = data.draw(odd_values)
    try:
        records = read_records(saved(tmp_path, document))
        report = analysis.analyze(tmp_path / "file")
    except oi.ProfileError as error:
        message = str(error)
    else:
        assert all(json_lines(records))
        assert all(analysis.render(report, kind) for kind in ("table", "json", "csv"))
        return
    assert message.startswith(str(tmp_path / "file"))
    assert "\n" not in message


def test_a_gzip_bomb_is_refused_long_before_its_end(tmp_path):
    bomb = gzip.compress(b"[") + gzip.compress(b" " * 2**24) * 600
    with pytest.raises(oi.ProfileError, match=r"byte 3\d{7}: expands over 400 times"):
        read_records(saved(tmp_path, bomb))


def test_nesting_cannot_overflow_the_stack_under_a_raised_recursion_limit(tmp_path):
    path = saved(tmp_path, DEEP_PLACES["arguments"] % (b"[" * 400_000 + b"]" * 400_000))
    result = run_program("importers/raised_recursion_limit.py", path, check=False)
    assert "nested deeper than the limit of 200" in result.stderr
