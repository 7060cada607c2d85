"""The arguments and variables of `configure`."""

import os
import time
from pathlib import Path

import pytest

import otel_infer as oi
from otel_infer._util.files import replacing


def infer(telemetry):
    with telemetry.run("m") as run, run.job(oi.Job("a")):
        pass
    assert telemetry.flush()
    return run


def test_with_no_endpoint_anywhere_nothing_is_sent_or_recorded(configure):
    telemetry = configure()
    assert not infer(telemetry).detailed
    assert list(telemetry.stats()) == ["recorder"]


@pytest.mark.parametrize(
    ("variable", "given", "posted_to"),
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "", "/v1/traces"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "/otlp/", "/otlp/v1/traces"),
        ("OTEL_INFER_OTLP_ENDPOINT", "/v1/traces", "/v1/traces"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "/exactly", "/exactly"),
    ],
)
def test_an_endpoint_is_a_base_url_unless_it_is_for_traces(
    configure, http, monkeypatch, variable, given, posted_to
):
    monkeypatch.setenv(variable, http.endpoint + given)
    infer(configure())
    assert http.paths == [posted_to]


def test_arguments_beat_our_variables_which_beat_the_standard_ones(configure, http, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "from variable")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{http.endpoint}/standard")
    monkeypatch.setenv("OTEL_INFER_OTLP_ENDPOINT", f"{http.endpoint}/ours")
    infer(configure())
    infer(configure(service_name="from argument", otlp_endpoint=f"{http.endpoint}/argument"))
    assert http.paths == ["/ours/v1/traces", "/argument/v1/traces"]
    services = [span.resource["service.name"] for span in http.spans[::2]]
    assert services == ["from variable", "from argument"]


def test_variables_alone_set_files_and_detail(configure, monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_INFER_CHROME_TRACE", str(tmp_path / "t.json"))
    monkeypatch.setenv("OTEL_INFER_EXEC_TIME", str(tmp_path / "new" / "e.json"))
    assert infer(configure()).detailed
    assert '"a"' in (tmp_path / "t.json").read_text()
    assert '"a"' in (tmp_path / "new" / "e.json").read_text()
    monkeypatch.setenv("OTEL_INFER_DETAIL_RATIO", "0")
    assert not infer(configure()).detailed


def test_otel_sdk_disabled_turns_everything_off(configure, http, app, monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    infer(configure(**http.settings, tracer_provider=app.provider, chrome_trace=tmp_path / "t"))
    assert http.attempts == 0
    assert app.spans == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "endpoint",
    ["", "localhost:4318", "ftp://a", "http://", "http://a:b", "http://a:99999", "http://[::1",
     "http://a b", "http://a..b", "http://a:0", "http:/a"],
)  # fmt: skip
def test_a_malformed_endpoint_is_refused_before_a_file_is_touched(endpoint, tmp_path):
    with pytest.raises(oi.ConfigurationError, match=r"otlp_endpoint: .* is not a URL such as"):
        oi.configure(otlp_endpoint=endpoint, chrome_trace=tmp_path / "t.json")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"otlp_protocol": "carrier pigeon"}, "otlp_protocol: expected http/protobuf or grpc"),
        ({"detail": 0.5}, "detail: expected a Detail"),
        ({"tracer_provider": "global"}, "tracer_provider: expected a TracerProvider"),
        ({"chrome_trace": ""}, "chrome_trace: the path is empty"),
        ({"chrome_trace_max_bytes": 0}, "chrome_trace_max_bytes: expected a whole number"),
        ({"chrome_trace": "x.json", "exec_time": "./x.json"}, "are the same file"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(oi.ConfigurationError, match=message):
        oi.configure(**arguments)


@pytest.mark.parametrize("value", ["2", "-1", "nan", "half"])
def test_a_bad_variable_is_named(monkeypatch, value):
    monkeypatch.setenv("OTEL_INFER_DETAIL_RATIO", value)
    with pytest.raises(oi.ConfigurationError, match=r"^OTEL_INFER_DETAIL_RATIO: "):
        oi.configure()


@pytest.mark.parametrize("setting", ["chrome_trace", "exec_time"])
def test_an_unwritable_path_is_refused_at_once(setting, tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file" / "x.json", tmp_path):
        with pytest.raises(oi.OtelInferError, match=f"cannot (read|write) {path}"):
            oi.configure(**{setting: path})


@pytest.mark.parametrize("value", ["10", "9.5", "10000"])
def test_a_timeout_may_be_in_the_sdks_seconds_or_milliseconds(configure, http, monkeypatch, value):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", value)
    http.script.append(lambda request: (time.sleep(0.1), request.reply(200)))
    infer(configure(**http.settings))
    assert http.attempts == 1


@pytest.mark.parametrize(
    "endpoint",
    [
        "https://user:s3cret/s3cret@host",
        "https://user:s3cret?s3cret@host",
        "user:s3cret//s3cret@host",
        "htp://host?mail=a@b&key=s3cret",
    ],
)
def test_a_malformed_endpoint_is_quoted_without_its_secrets(endpoint):
    with pytest.raises(oi.ConfigurationError, match="is not a URL such as") as caught:
        oi.configure(otlp_endpoint=endpoint)
    assert "s3cret" not in str(caught.value)


def test_a_summary_does_not_take_the_place_of_a_pipe(tmp_path, caplog):
    os.mkfifo(pipe := tmp_path / "pipe")
    with oi.configure(summary=pipe) as telemetry:
        with telemetry.run("m"):
            pass
        assert not telemetry.flush(60)
    assert "it is not a regular file" in caplog.text
    assert pipe.is_fifo()


def test_a_device_is_written_to_and_not_replaced():
    reader, terminal = os.openpty()
    with replacing(Path(os.ttyname(terminal))) as file:
        file.write(b"table")
    assert os.read(reader, 100) == b"table"
    os.close(reader)
    os.close(terminal)
