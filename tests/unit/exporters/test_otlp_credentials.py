"""Keys and client certificates go only to the endpoint that they were set for."""

import pytest

from support.inference import infer
from support.network import Tls
from support.receivers import GrpcReceiver, HttpReceiver, free_port

STANDARD = "OTEL_EXPORTER_OTLP_"


@pytest.mark.parametrize(
    ("words", "sent"),
    [
        ({}, "general"),
        ({"ENDPOINT": "http://127.0.0.1:{port}/another/path"}, "general"),
        ({"ENDPOINT": "127.0.0.1:{port}", "INSECURE": "true"}, "general"),
        ({"ENDPOINT": "{vendor}"}, None),
        ({"ENDPOINT": "https://127.0.0.1:{port}"}, None),
        ({"ENDPOINT": "http://localhost:{port}"}, None),
        ({"ENDPOINT": "no URL"}, None),
        ({"TRACES_ENDPOINT": "{vendor}"}, None),
        ({"METRICS_ENDPOINT": "{vendor}"}, None),
        ({"LOGS_ENDPOINT": "{vendor}"}, None),
        ({"ENDPOINT": "{vendor}", "TRACES_ENDPOINT": "{ours}"}, "general"),
        ({"ENDPOINT": "{vendor}", "TRACES_ENDPOINT": "{ours}", "TRACES_HEADERS": "key=t"}, "t"),
        (
            {"ENDPOINT": "{ours}", "TRACES_ENDPOINT": "{vendor}", "TRACES_HEADERS": "key=t"},
            "general",
        ),
        ({"ENDPOINT": "{vendor}", "LOGS_ENDPOINT": "{ours}", "LOGS_HEADERS": "key=l"}, None),
    ],
)
def test_standard_headers_go_only_where_the_sdk_would_send_them(
    configure, http, monkeypatch, words, sent
):
    places = {"ours": http.endpoint, "vendor": f"http://127.0.0.1:{free_port()}"}
    for word, value in {"HEADERS": "key=general", **words}.items():
        port = http.endpoint.rpartition(":")[2]
        monkeypatch.setenv(STANDARD + word, value.format(port=port, **places))
    telemetry = configure(**http.settings)
    infer(telemetry)
    assert telemetry.flush()
    assert http.headers[0].get("key") == sent


def test_our_headers_stay_with_our_endpoint(configure, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_INFER_OTLP_HEADERS", "key=ours")
    for endpoint in (receiver.endpoint, f"http://127.0.0.1:{free_port()}"):
        monkeypatch.setenv("OTEL_INFER_OTLP_ENDPOINT", endpoint)
        with configure(**receiver.settings) as telemetry:
            infer(telemetry)
    assert [headers.get("key") for headers in receiver.headers] == ["ours", None]


@pytest.mark.parametrize("kind", [HttpReceiver, GrpcReceiver])
def test_another_endpoint_needs_a_client_certificate_of_its_own(
    configure, monkeypatch, tmp_path, kind
):
    tls = Tls(tmp_path, mutual=True)
    monkeypatch.setenv(f"{STANDARD}ENDPOINT", f"https://127.0.0.1:{free_port()}")
    with kind(tls=tls) as receiver:
        for prefix, timeout, spans in [(STANDARD, 0.5, 0), ("OTEL_INFER_OTLP_", 10, 2)]:
            for name, path in tls.variables.items():
                monkeypatch.setenv(name.replace(STANDARD, prefix), path)
            telemetry = configure(**receiver.settings)
            infer(telemetry)
            telemetry.shutdown(timeout)
            assert len(receiver.spans) == spans


def test_a_refusal_names_what_was_withheld(configure, http, monkeypatch, caplog):
    monkeypatch.setenv(f"{STANDARD}ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv(f"{STANDARD}HEADERS", "key=s3cret")
    http.script.append(lambda request: request.reply(401))
    telemetry = configure(**http.settings)
    assert not caplog.text
    infer(telemetry)
    assert not telemetry.flush()
    assert f"HTTP 401; not sent, being for another endpoint: {STANDARD}HEADERS" in caplog.text
