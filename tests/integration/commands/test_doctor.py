"""`otel-infer doctor`, against receivers that are set up wrongly in each way."""

import re

import grpc
import pytest

from support.models import need_onnx
from support.network import Tls
from support.processes import DATA, cli, error_line, run_program
from support.receivers import GrpcReceiver, HttpReceiver, free_port
from support.spans import tree

each_transport = pytest.mark.parametrize("receiver_class", [HttpReceiver, GrpcReceiver])


@pytest.fixture(autouse=True)
def _grpc_logs_as_for_a_user(monkeypatch):
    monkeypatch.delenv("GRPC_VERBOSITY")


def doctor_without_runtimes(*options, **keywords):
    return run_program("commands/without_runtimes.py", "doctor", *options, **keywords)


def likely_cause(endpoint, protocol, **variables):
    options = ("--otlp-endpoint", endpoint, "--otlp-protocol", protocol)
    result = doctor_without_runtimes(*options, env=variables, check=False)
    assert result.returncode == 1, result.stdout + result.stderr
    assert result.stderr == ""
    return re.search(r"likely cause +(.*)", result.stdout)[1]


def test_it_shows_each_setting_with_its_source_and_sends_a_trace(receiver, tmp_path):
    need_onnx()
    (tmp_path / "t.json").write_text("a running service's")
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint.replace("//", "//user:s3cret@"),
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=s3cret",
        "OTEL_INFER_CHROME_TRACE": str(tmp_path / "t.json"),
    }
    output = cli("doctor", "--otlp-protocol", receiver.protocol, env=variables).stdout
    assert re.search(
        rf"otlp_endpoint +{receiver.endpoint}\S*  \(OTEL_EXPORTER_OTLP_ENDPOINT\)", output
    )
    assert re.search(rf"otlp_protocol +{receiver.protocol}  \(argument\)", output)
    assert re.search(r"max_spans_per_trace +8000  \(default\)", output)
    assert re.search(r"otel-infer +\S+, .*core(.*\n)+ +onnxruntime +\S+ .*step hook", output)
    assert f"accepted; look for trace {receiver.spans[0].trace_id}" in output
    assert tree(receiver.spans) == ["infer doctor", "  check"]
    assert "s3cret" not in output
    assert (tmp_path / "t.json").read_text() == "a running service's"


def test_the_wrong_port_for_the_protocol(receiver):
    other = "http/protobuf" if receiver.protocol == "grpc" else "grpc"
    cause = likely_cause(receiver.endpoint, other)
    assert cause == f"wrong port for the protocol: this one speaks {receiver.protocol}"


@each_transport
def test_nothing_listening(receiver_class):
    assert "nothing listens" in likely_cause(
        f"http://127.0.0.1:{free_port()}", receiver_class.protocol
    )


def test_authentication(receiver):
    is_grpc = receiver.protocol == "grpc"
    receiver.script.append(
        lambda r: r.abort(grpc.StatusCode.UNAUTHENTICATED, "") if is_grpc else r.reply(401)
    )
    assert likely_cause(receiver.endpoint, receiver.protocol).startswith("authentication")


def test_tls_to_a_plain_port(receiver):
    cause = likely_cause(receiver.endpoint.replace("http", "https"), receiver.protocol)
    assert cause == "TLS: the port does not use it; write http://"


@each_transport
def test_tls_that_is_missing_untrusted_or_one_sided(receiver_class, tmp_path):
    tls = Tls(tmp_path, mutual=True)
    trusted = dict([next(iter(tls.variables.items()))])
    with receiver_class(tls=tls) as receiver:
        plain = receiver.endpoint.replace("https", "http")
        assert likely_cause(plain, receiver_class.protocol) == "TLS: the port needs https://"
        assert "not trusted" in likely_cause(receiver.endpoint, receiver_class.protocol)
        assert "client certificate" in likely_cause(
            receiver.endpoint, receiver_class.protocol, **trusted
        )


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, "no endpoint is set"),
        ({"OTEL_SDK_DISABLED": "true"}, "OTEL_SDK_DISABLED turns everything off"),
        ({"OTEL_TRACES_EXPORTER": "none"}, "OTEL_TRACES_EXPORTER is none"),
        ({"OTEL_TRACES_EXPORTER": "console"}, "console, which leaves OTLP out"),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x"}, "OTEL_EXPORTER_OTLP_ENDPOINT cannot be used"),
        ({"OTEL_TRACES_SAMPLER": "always_off"}, "OTEL_TRACES_SAMPLER would have dropped"),
    ],
)
def test_settings_that_send_nothing(http, variables, cause):
    result = doctor_without_runtimes(
        env={"OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint, **variables}, check=False
    )
    assert result.returncode == 1
    assert cause in result.stdout


def test_it_lists_what_is_ignored_and_sends_as_a_service_would(http):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=s3cret",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "zstd",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "120",
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many",
    }
    options = ["--otlp-endpoint", http.endpoint, "--otlp-protocol", "http/json"]
    output = doctor_without_runtimes(*options, env=variables).stdout
    settings, ignored, *_ = output.split("\n\n")
    assert re.search(r"otlp_timeout +0.12 s, or 120 s once a request has timed out", settings)
    assert re.search(r"otlp_compression +none  \(default\)", settings)
    assert "COUNT_LIMIT" not in settings
    assert re.search(r"onnxruntime +not installed", output)
    assert re.findall(r"OTEL_\w+_(\w+) +(\w+ \w+ \w+ \w+)", ignored) == [
        ("COMPRESSION", "expected gzip or deflate"),
        ("LIMIT", "expected a whole number"),
        ("HEADERS", "it is for another"),
    ]
    assert tree(http.spans) == ["infer doctor", "  check"]
    assert not any("x-key" in headers for headers in http.headers)


def test_send_says_why_a_standard_endpoint_is_not_used(http):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint, "OTEL_TRACES_EXPORTER": "console"}
    trace = DATA / "formats" / "trace-1.json"
    assert "leaves OTLP out" in error_line("send", trace, env=variables)


def test_a_bad_variable_is_named():
    assert "OTEL_INFER_OTLP_ENDPOINT: 'x' is not a URL" in error_line(
        "doctor", env={"OTEL_INFER_OTLP_ENDPOINT": "x"}
    )
