"""Each argument of `configure` and each variable, by its effect."""

import contextlib
import json
import re
import socket
import threading
import time

import pytest

import otel_infer as oi
from support.inference import JOB, infer
from support.network import Tls, raw_server, relay
from support.receivers import GrpcReceiver, HttpReceiver
from support.spans import named, tree

STANDARD = "OTEL_EXPORTER_OTLP_"


@pytest.fixture
def start(configure, monkeypatch):
    def with_variables(variables, **arguments):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return configure(**arguments)

    return with_variables


@pytest.fixture(params=["arguments", "variables"])
def given(request, start):
    """Configures with these settings as arguments, and again as their variables."""

    def by_variables(detail=None, **settings):
        settings |= {f"detail_{field}": value for field, value in (detail or {}).items()}
        variables = {f"OTEL_INFER_{name.upper()}": value for name, value in settings.items()}
        return start(variables)

    def by_arguments(detail=None, **settings):
        return start({}, detail=detail and oi.Detail(**detail), **settings)

    return by_arguments if request.param == "arguments" else by_variables


def delivers(telemetry, timeout=10):
    infer(telemetry)
    return telemetry.shutdown(timeout)


def test_endpoint_protocol_and_caps(given, grpc_receiver):
    with given(**grpc_receiver.settings, max_spans_per_run=3, max_spans_per_trace=4) as telemetry:
        with telemetry.run("outer"):
            infer(telemetry, 5, "first")
            infer(telemetry, 5, "second")
    assert isinstance(telemetry, oi.Telemetry)
    runs = [named(grpc_receiver.spans, f"infer {name}") for name in ("first", "second")]
    assert [run.attributes["infer.jobs.dropped"] for run in runs] == [2, 4]


def test_files(given, tmp_path):
    paths = {name: tmp_path / name for name in ("chrome_trace", "exec_time", "summary")}
    telemetry = given(**paths)
    with telemetry.run("m", runtime="mine") as run:
        now = time.monotonic_ns()
        time.sleep(0.001)
        run.record(oi.Job.transfer("cpu", "npu", 8, True), now, now + 5000)
    assert telemetry.flush()
    slices = [e for e in json.loads(paths["chrome_trace"].read_text()) if e["ph"] == "X"]
    by_category = {event["cat"]: event for event in slices}
    assert by_category["job"]["args"]["parent_span_id"] == by_category["run"]["args"]["span_id"]
    assert (by_category["run"]["name"], by_category["job"]["dur"]) == ("infer m", 5)
    assert json.loads(paths["exec_time"].read_text()) == {"cpu": {"npu": {"1": [[8, 5]]}}}
    head, _, row = paths["summary"].read_text().splitlines()
    assert head.startswith("backend|target devices|model name|Function name|Latency(ms)|Memory")
    assert re.match(r"mine\|cpu\|m\|Run\|[\d.]+\|-\|-\|1\|ok", row)


def test_rotation(given, tmp_path):
    path = tmp_path / "t.json"
    with given(chrome_trace=path, chrome_trace_max_bytes=1, chrome_trace_max_files=2) as telemetry:
        for _ in range(4):
            infer(telemetry)
            assert telemetry.flush()
    assert {file.name for file in tmp_path.glob("t.*json")} == {"t.2.json", "t.3.json"}


@pytest.mark.parametrize("shown", [True, False])
def test_error_messages(given, http, shown):
    with given(**http.settings, **({"error_messages": True} if shown else {})) as telemetry:
        with contextlib.suppress(KeyError), telemetry.run("m") as run, run.job(JOB):
            raise KeyError("a prompt")
    assert tree(http.spans) == ["infer m !KeyError", "  a !KeyError"]
    assert (b"a prompt" in b"".join(http.bodies)) == shown


@pytest.mark.parametrize(
    ("detail", "kept"),
    [
        (None, range(12)),
        ({"ratio": 0}, []),
        ({"per_second": 1e-6}, range(10)),
        ({"keep_if_failed": True}, [11]),
        ({"keep_if_slow": 3600}, []),
        ({"keep_if_slow": 1e-9}, range(12)),
    ],
)
def test_detail(given, http, detail, kept):
    with given(**http.settings, detail=detail) as telemetry:
        for number in range(12):
            with contextlib.suppress(KeyError), telemetry.run("m") as run:
                with run.job(oi.Job(str(number))):
                    if number == 11:
                        raise KeyError
    assert sorted(int(span.name) for span in http.spans if span.parent_id) == list(kept)


def test_the_p99_is_known_after_a_hundred_runs(given, http):
    telemetry = given(**http.settings, detail={"keep_if_slow": "p99"})
    began = time.monotonic()
    assert not any(infer(telemetry).detailed for _ in range(100))
    with telemetry.run("m") as run:
        time.sleep(2 * (time.monotonic() - began))  # longer than any before, on any machine
    assert run.detailed


@pytest.mark.parametrize(
    "bad", [{"max_spans_per_run": 0}, {"error_messages": "maybe"}, {"detail": {"ratio": 2}}]
)
def test_a_bad_setting_raises_before_any_file_is_touched(given, tmp_path, bad):
    with pytest.raises(oi.ConfigurationError):
        given(chrome_trace=tmp_path / "t.json", **bad)
    assert not list(tmp_path.iterdir())


def test_arguments_beat_our_variables_which_beat_the_standard_ones(start, http):
    variables = {"OTEL_SERVICE_NAME": "variable", "OTEL_RESOURCE_ATTRIBUTES": "team=ml"}
    for prefix, word, protocol in [
        (STANDARD, "standard", "grpc"),
        ("OTEL_INFER_OTLP_", "ours", "http/protobuf"),
    ]:
        variables[f"{prefix}ENDPOINT"] = f"{http.endpoint}/{word}"
        variables[f"{prefix}HEADERS"] = f"who={word}"
        variables[f"{prefix}PROTOCOL"] = protocol
    assert delivers(start(variables))
    arguments = {"otlp_endpoint": http.endpoint, "otlp_headers": {"who": "argument"}}
    assert delivers(start(variables, service_name="argument", **arguments))
    assert (http.paths[0], http.paths[-1]) == ("/ours/v1/traces", "/v1/traces")
    assert (http.headers[0]["who"], http.headers[-1]["who"]) == ("ours", "argument")
    first, last = http.spans[0].resource, http.spans[-1].resource
    assert (first["service.name"], last["service.name"]) == ("variable", "argument")
    assert (first["team"], first["host.name"]) == ("ml", socket.gethostname())


@pytest.mark.parametrize("prefix", [STANDARD, f"{STANDARD}TRACES_"])
@pytest.mark.parametrize("kind", [HttpReceiver, GrpcReceiver])
def test_the_standard_variables_set_up_mutual_tls(start, tmp_path, prefix, kind):
    tls = Tls(tmp_path, mutual=True)
    with kind(tls=tls) as server:
        words = {name.removeprefix(STANDARD): path for name, path in tls.variables.items()}
        words |= {"ENDPOINT": server.endpoint, "PROTOCOL": server.protocol}
        words |= {"HEADERS": "a=b%20c,d=e", "COMPRESSION": "gzip"}
        assert delivers(start({prefix + word: value for word, value in words.items()}))
    assert tree(server.spans) == ["infer m", "  a"]
    assert server.headers[0].items() >= {"a": "b c", "d": "e"}.items()
    if kind is HttpReceiver:
        assert server.headers[0]["content-encoding"] == "gzip"
        assert server.paths[0] == ("/v1/traces" if prefix == STANDARD else "/")


@pytest.mark.parametrize("prefix", [STANDARD, f"{STANDARD}TRACES_"])
def test_insecure_drops_tls_from_a_grpc_endpoint_without_a_scheme(start, grpc_receiver, prefix):
    address = grpc_receiver.endpoint.removeprefix("http://")
    words = {"ENDPOINT": address, "PROTOCOL": "grpc", "INSECURE": "true"}
    assert delivers(start({prefix + word: value for word, value in words.items()}))
    assert tree(grpc_receiver.spans) == ["infer m", "  a"]


@pytest.mark.parametrize("timeouts", [{"TIMEOUT": 300}, {"TIMEOUT": 60_000, "TRACES_TIMEOUT": 300}])
def test_a_request_that_times_out_is_sent_again(start, http, timeouts):
    over = threading.Event()
    http.script.append(lambda request: over.wait(60))
    words = {"ENDPOINT": http.endpoint, **timeouts}
    telemetry = start({STANDARD + word: value for word, value in words.items()})
    delivered = delivers(telemetry, timeout=9)  # less than a request's default timeout
    over.set()
    assert (delivered, http.attempts > 1) == (True, True)


@pytest.mark.parametrize(
    ("kind", "name"), [(HttpReceiver, "https_proxy"), (GrpcReceiver, "grpc_proxy")]
)
def test_a_proxy_is_used_unless_no_proxy_says_otherwise(start, tmp_path, kind, name):
    def tunnel(client):
        asked.append(client.recv(4096).split()[0])
        client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        relay(client, server.endpoint)

    tls, asked = Tls(tmp_path), []
    with kind(tls=tls) as server, raw_server(tunnel) as proxy:
        variables = {**tls.variables, f"{STANDARD}ENDPOINT": server.endpoint, name: proxy}
        variables[f"{STANDARD}PROTOCOL"] = server.protocol
        assert (delivers(start({**variables, "no_proxy": "127.0.0.1"})), asked) == (True, [])
        assert (delivers(start({"no_proxy": "", "NO_PROXY": ""})), asked) == (True, [b"CONNECT"])


def test_http_proxy_is_for_endpoints_without_tls(start, http):
    with HttpReceiver() as proxy:
        variables = {"http_proxy": proxy.endpoint, "no_proxy": "", "NO_PROXY": ""}
        assert delivers(start(variables, **http.settings))
    assert (proxy.paths[0], http.attempts) == (f"{http.endpoint}/v1/traces", 0)


@pytest.mark.parametrize(
    ("variables", "written"),
    [
        ({"OTEL_SDK_DISABLED": "true"}, False),
        ({"OTEL_TRACES_EXPORTER": "none"}, True),
        ({"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": 0}, True),
    ],
)
def test_variables_that_stop_sending(start, http, tmp_path, variables, written):
    path = tmp_path / "t.json"
    assert delivers(start({f"{STANDARD}ENDPOINT": http.endpoint, **variables}, chrome_trace=path))
    assert (http.attempts, path.exists() and "infer m" in path.read_text()) == (0, written)


def test_the_standard_endpoint_never_bypasses_a_provider(start, http, app):
    assert delivers(start({f"{STANDARD}ENDPOINT": http.endpoint}, tracer_provider=app.provider))
    assert (http.attempts, tree(app.spans)) == (0, ["infer m", "  a"])


@pytest.mark.parametrize("prefix", ["OTEL_ATTRIBUTE", "OTEL_SPAN_ATTRIBUTE"])
def test_span_limits(start, http, prefix):
    counts = ("SPAN_EVENT", "SPAN_LINK", "EVENT_ATTRIBUTE", "LINK_ATTRIBUTE")
    variables = {f"OTEL_{name}_COUNT_LIMIT": 1 for name in counts}
    variables |= {f"{prefix}_VALUE_LENGTH_LIMIT": 5, f"{prefix}_COUNT_LIMIT": 20}
    with start(variables, **http.settings) as telemetry, telemetry.run("m") as run:
        with run.job(JOB) as span:
            span.set_attributes({f"k{number}": "abcdefgh" for number in range(30)})
            for _ in range(2):
                span.add_event("note", {"a": 1, "b": 2})
                span.add_link(run.span.get_span_context(), {"a": 1, "b": 2})
    job = named(http.spans, "a")
    assert {value for key, value in job.attributes.items() if key[0] == "k"} == {"abcde"}
    assert (len(job.attributes) <= 22, job.attributes["infer.model.name"]) == (True, "m")
    assert [len(part.attributes) for part in (*job.raw.events, *job.raw.links)] == [1, 1]
