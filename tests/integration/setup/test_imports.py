"""What importing loads, and the variables that are read only once in a process."""

import pytest

from support.processes import run_program


def test_importing_loads_neither_the_sdk_nor_a_runtime():
    loaded = run_program("setup/imported_modules.py").stdout.split()
    heavy = {"opentelemetry.sdk.trace", "grpc", "requests", "numpy", "onnxruntime", "torch", "rich"}
    assert heavy.isdisjoint(loaded)


def test_an_unknown_core_is_reported():
    result = run_program("setup/one_run.py", env={"OTEL_INFER_CORE": "pyton"})
    assert "expected c or python, not 'pyton'" in result.stderr


def test_the_limit_that_the_sdk_reads_at_import_is_ignored_too_and_the_others_hold(http):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint,
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many",
        "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "2",
    }
    result = run_program("setup/one_run.py", env=variables)
    assert result.stderr.startswith("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT: expected a whole number")
    assert http.spans[0].attributes["infer.model.name"] == "lo"
    assert result.stdout == "", "the environment was changed"


def test_ignoring_that_limit_leaves_the_sdk_as_it_was():
    variables = {"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many"}
    result = run_program("setup/sdk_after_a_bad_limit.py", env=variables)
    assert result.stdout == "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT 7\n"


@pytest.mark.parametrize("variable", ["OTEL_PYTHON_TRACER_PROVIDER", "OTEL_PYTHON_METER_PROVIDER"])
def test_a_provider_that_is_named_but_not_installed_is_ignored(http, variable):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint, variable: "absent"}
    result = run_program("setup/one_run.py", env=variables)
    assert result.stderr.count(f"{variable} is ignored: 'absent' cannot be loaded") == 1
    assert [span.name for span in http.spans] == ["infer long"]
