"""The standard variables for OTLP, on both transports."""

import logging
import os
import threading

import grpc
import pytest
from google.rpc.status_pb2 import Status

import otel_infer as oi
from support.inference import infer
from support.network import Tls, raw_server, relay
from support.receivers import GrpcReceiver, HttpReceiver
from support.spans import tree

each_transport = pytest.mark.parametrize("kind", [HttpReceiver, GrpcReceiver])


@pytest.fixture
def export(configure, monkeypatch):
    def with_variables(variables, jobs=1, timeout=10, **arguments):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        telemetry = configure(**arguments)
        infer(telemetry, jobs)
        return telemetry.shutdown(timeout)

    return with_variables


def test_those_for_traces_beat_the_general_ones(export, receiver):
    path = "/v1/traces" * (receiver.protocol != "grpc")
    chosen = {"ENDPOINT": receiver.endpoint + path, "PROTOCOL": receiver.protocol}
    chosen |= {
        "HEADERS": "Authorization=Basic%20a=b, x-team = ml",
        "TIMEOUT": "5000",
        "COMPRESSION": "none",
    }
    variables = {f"OTEL_EXPORTER_OTLP_{name}": "nonsense" for name in chosen}
    assert export(variables | {f"OTEL_EXPORTER_OTLP_TRACES_{k}": v for k, v in chosen.items()})
    assert receiver.headers[0]["authorization"] == "Basic a=b"
    assert receiver.headers[0]["x-team"] == "ml"


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_compression_shrinks_what_is_on_the_wire(export, receiver, compression):
    class Counting:
        def __init__(self, connection):
            self.connection = connection
            self.fileno, self.sendall = connection.fileno, connection.sendall

        def recv(self, size):
            on_the_wire.append(self.connection.recv(size))
            return on_the_wire[-1]

    on_the_wire = []
    with raw_server(lambda client: relay(Counting(client), receiver.endpoint)) as endpoint:
        settings = {**receiver.settings, "otlp_endpoint": endpoint}
        assert export({"OTEL_EXPORTER_OTLP_COMPRESSION": compression}, 1000, **settings)
    assert len(receiver.spans) == 1001
    if receiver.protocol != "grpc":
        assert receiver.headers[0]["content-encoding"] == compression
    assert sum(map(len, on_the_wire)) < len(receiver.bodies[0]) / 4


@each_transport
@pytest.mark.parametrize("mutual", [False, True])
def test_tls_works_and_without_the_right_files_nothing_is_sent(export, tmp_path, kind, mutual):
    tls = Tls(tmp_path, mutual)
    with kind(tls=tls) as receiver:
        assert not export(
            dict(list(tls.variables.items())[:mutual]), timeout=0.5, **receiver.settings
        )
        assert receiver.attempts == 0
        assert export(tls.variables, **receiver.settings)
        assert len(receiver.spans) == 2


def test_a_grpc_address_without_a_scheme_is_secure_unless_told(export, grpc_receiver):
    settings = {
        **grpc_receiver.settings,
        "otlp_endpoint": grpc_receiver.endpoint.removeprefix("http://"),
    }
    assert not export({}, timeout=0.5, **settings)
    assert export({"OTEL_EXPORTER_OTLP_INSECURE": "true"}, **settings)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("CERTIFICATE", None, "is not a readable file"),
        ("CERTIFICATE", "text", "is not a PEM certificate"),
        ("CLIENT_CERTIFICATE", "text", "is not a PEM certificate"),
        ("CLIENT_KEY", "text", "no client certificate"),
    ],
)
def test_a_bad_tls_file_is_reported_at_once(
    configure, monkeypatch, tmp_path, caplog, name, content, message
):
    if content:
        (tmp_path / "file").write_text(content)
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(tmp_path / "file"))
    configure(otlp_endpoint="https://127.0.0.1:1")
    assert message in caplog.text
    monkeypatch.setenv(f"OTEL_INFER_OTLP_{name}", str(tmp_path / "file"))
    with pytest.raises(oi.ConfigurationError, match=message):
        oi.configure(otlp_endpoint="https://127.0.0.1:1")


@each_transport
def test_a_proxy_is_used_unless_no_proxy_says_otherwise(export, tmp_path, kind):
    def tunnel(client):
        asked.append(client.recv(4096).split()[:2])
        client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        relay(client, receiver.endpoint)

    tls, asked = Tls(tmp_path), []
    with kind(tls=tls) as receiver, raw_server(tunnel) as proxy:
        assert export({**tls.variables, "https_proxy": proxy}, **receiver.settings)
        assert asked == []
        assert export({"no_proxy": "", "NO_PROXY": ""}, **receiver.settings)
        assert asked == [[b"CONNECT", receiver.endpoint.removeprefix("https://").encode()]]
        assert len(receiver.spans) == 4


def test_netrc_does_not_replace_the_authorization_header(export, http, tmp_path):
    (tmp_path / "netrc").write_text("default login someone password other")
    assert export(
        {"NETRC": str(tmp_path / "netrc")}, **http.settings, otlp_headers={"Authorization": "ours"}
    )
    assert http.headers[0]["authorization"] == "ours"


def test_header_values_reach_no_log_even_when_echoed(export, receiver, caplog):
    caplog.set_level(logging.DEBUG)
    echo = "token s3cret is unknown"
    if receiver.protocol == "grpc":
        receiver.script.append(lambda call: call.abort(grpc.StatusCode.UNAUTHENTICATED, echo))
    else:
        receiver.script.append(
            lambda request: request.reply(401, Status(message=echo).SerializeToString())
        )
    assert not export(
        {"OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20s3cret"}, **receiver.settings
    )
    assert "token *** is unknown" in caplog.text
    assert "s3cret" not in caplog.text


def test_a_header_value_within_another_does_not_uncover_the_rest_of_it(export, http, caplog):
    echo = Status(message="key left7right is unknown").SerializeToString()
    http.script.append(lambda request: request.reply(401, echo))
    assert not export({}, **http.settings, otlp_headers={"tenant": "7", "key": "left7right"})
    assert "key *** is unknown" in caplog.text


def test_a_short_header_value_is_not_hidden_within_other_words(export, http, caplog):
    echo = Status(message="tenant 1 is unknown").SerializeToString()
    http.script.append(lambda request: request.reply(401, echo))
    assert not export({}, **http.settings, otlp_headers={"tenant": "1"})
    assert "HTTP 401" in caplog.text
    assert "tenant *** is unknown" in caplog.text


@pytest.mark.parametrize(
    "headers", ["Bearer s3cret", "key=s3cret%0A1", "s3cret key=1", {"key": b"s3cret"}]
)
def test_header_values_reach_no_error(headers):
    with pytest.raises(oi.ConfigurationError, match="otlp_headers") as caught:
        oi.configure(otlp_endpoint="http://127.0.0.1:1", otlp_headers=headers)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "0"),
        ("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "10s"),
        ("OTEL_EXPORTER_OTLP_INSECURE", "yes"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "thrift"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Bearer s3cret"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "~nobody-at-all/ca.pem"),
        pytest.param("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", "x" * 5000, id="long path"),
        ("OTEL_EXPORTER_OTLP_CLIENT_KEY", "-----BEGIN PRIVATE KEY-----s3cret"),
    ],
)
def test_an_unusable_standard_variable_gets_one_warning_and_the_default(
    export, http, caplog, name, value
):
    assert export({"OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint, name: value})
    assert tree(http.spans) == ["infer m", "  a"]
    (warning,) = [record.getMessage() for record in caplog.records if record.name == "otel_infer"]
    assert warning.partition(":")[0] == name
    assert os.environ[name] == value
    assert "s3cret" not in caplog.text


def test_an_unusable_variable_for_traces_gives_way_to_the_general_one(export, http):
    words = {"TRACES_COMPRESSION": "zstd", "COMPRESSION": "gzip"}
    assert export({f"OTEL_EXPORTER_OTLP_{k}": v for k, v in words.items()}, **http.settings)
    assert http.headers[0]["content-encoding"] == "gzip"


def test_an_unusable_endpoint_sends_nowhere_else_and_files_are_still_written(
    export, http, tmp_path, caplog
):
    words = {"TRACES_ENDPOINT": "127.0.0.1:1", "ENDPOINT": http.endpoint}
    variables = {f"OTEL_EXPORTER_OTLP_{k}": v for k, v in words.items()}
    assert export(variables, chrome_trace=tmp_path / "t.json")
    assert http.attempts == 0
    assert "infer m" in (tmp_path / "t.json").read_text()
    assert "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: '127.0.0.1:1' is not a URL" in caplog.text


def test_one_bad_header_does_not_cost_the_others(export, http, caplog):
    assert export({"OTEL_EXPORTER_OTLP_HEADERS": "a=1,s3cret,b=x%0Ay,c=3"}, **http.settings)
    assert {name: http.headers[0].get(name) for name in "abc"} == {"a": "1", "b": None, "c": "3"}
    assert "header number 2" in caplog.text
    assert "s3cret" not in caplog.text


def test_json_is_sent_when_asked_for(export, http):
    words = {"ENDPOINT": http.endpoint, "PROTOCOL": "http/json"}
    assert export({f"OTEL_EXPORTER_OTLP_{k}": v for k, v in words.items()})
    assert http.paths == ["/v1/traces"]
    assert http.headers[0]["content-type"] == "application/json"
    assert tree(http.spans) == ["infer m", "  a"]


@pytest.mark.parametrize(
    ("exporters", "spans"),
    [("console", 0), ("zipkin,console", 0), ("console, OTLP", 2), ("otlp_proto_http", 2), ("", 2)],
)
def test_the_standard_endpoint_is_used_only_if_otlp_is_among_the_exporters(
    export, http, exporters, spans
):
    assert export({"OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint, "OTEL_TRACES_EXPORTER": exporters})
    assert len(http.spans) == spans
    assert export({}, **http.settings)
    assert len(http.spans) == spans + 2


def test_an_exporters_name_may_imply_the_protocol(export, grpc_receiver):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": grpc_receiver.endpoint}
    assert export({**variables, "OTEL_TRACES_EXPORTER": "otlp_proto_grpc"})
    assert len(grpc_receiver.spans) == 2


def test_a_timeout_that_is_too_short_as_milliseconds_is_taken_for_seconds(export, receiver, caplog):
    def slowly(call):
        threading.Event().wait(0.25)
        return b"" if receiver.protocol == "grpc" else call.reply(200)

    receiver.script.extend([slowly] * 100)
    assert export({"OTEL_EXPORTER_OTLP_TIMEOUT": "120"}, **receiver.settings)
    assert "now taken to mean 120 s" in caplog.text
