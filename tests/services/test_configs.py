"""The files in collector-config/ start, stay on loopback and agree with one another."""

import re
import sys
from pathlib import Path

import psutil
import pytest
import yaml

import otel_infer as oi
from services.harness import CONFIGS, eventually
from support.processes import PROGRAMS, ROOT, run
from support.spans import tree

COMPOSE = yaml.safe_load((CONFIGS / "compose.yaml").read_text())["services"]
# Every file is a Collector's unless listed, so a new one is tested without being named.
APART = {"alerts.yaml", "compose.yaml", "jaeger.yaml", "load-balancer.yaml"}
COLLECTORS = sorted({path.name for path in CONFIGS.glob("*.yaml")} - APART)


def with_defaults(name):
    return yaml.safe_load(re.sub(r"\$\{env:\w+:-(.*?)\}", r"\1", (CONFIGS / name).read_text()))


def listens_on(service):
    found = psutil.Process(service.pid).net_connections()
    return {tuple(one.laddr) for one in found if one.status == psutil.CONN_LISTEN}


def own_ports(service):
    return {("127.0.0.1", port) for port in service.ports.values()}


def fail_once(telemetry):
    with pytest.raises(ValueError, match="bad"), telemetry.run("m") as run:
        with run.job(oi.Job("a")):
            raise ValueError("bad")
    assert telemetry.flush(60)


@pytest.mark.parametrize("name", COLLECTORS)
def test_a_config_is_valid_and_passes_a_trace_on_loopback(name, make_collector, backend, configure):
    collector = make_collector(name, DECISION_WAIT="1s")
    result = collector.validate()
    assert result.returncode == 0, result.stderr
    assert listens_on(collector.start()) == own_ports(collector)
    fail_once(configure(**collector.settings()))
    eventually(lambda: len(backend.spans) == 2, "the trace")
    assert tree(backend.spans) == ["infer m !ValueError", "  a !ValueError"]
    assert not re.search(r"\t(warn|error)\t", collector.log)


@pytest.mark.parametrize("name", COLLECTORS)
def test_a_config_takes_the_metrics_of_opentelemetry_instrument(name, make_collector):
    collector = make_collector(name, METRICS_INTERVAL="100ms").start()
    program = PROGRAMS / "services" / "one_run.py"
    env = {
        "OTEL_SERVICE_NAME": "embedder",
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.settings("grpc")["otlp_endpoint"],
    }
    command = Path(sys.executable).with_name("opentelemetry-instrument")
    assert run(command, sys.executable, program, env=env).stderr == ""
    if name == "gateway.yaml":  # Its own metrics of this process share the page.
        eventually(lambda: "infer_operator_duration" in collector.metrics(), "derived metrics")
    line = r'^infer_run_duration_seconds_count\{.*instance=".+",job="embedder".*\} 1$'
    assert re.search(line, collector.metrics(), re.M)
    assert not re.search(r"\t(warn|error)\t", collector.log)


def test_jaeger_stays_on_loopback(jaeger):
    assert listens_on(jaeger) == own_ports(jaeger)


def test_the_load_balancer_is_a_tested_config_but_for_its_exporter():
    # The test build of the Collector lacks that exporter.
    balancer, tested = with_defaults("load-balancer.yaml"), with_defaults("collector-jaeger.yaml")
    traces, metrics = balancer.pop("exporters").items()
    assert traces[1]["routing_key"] == "traceID"
    assert metrics[1] == {**traces[1], "routing_key": "resource"}
    del tested["exporters"]
    tested["service"]["pipelines"]["traces"]["exporters"] = [traces[0]]
    tested["service"]["pipelines"]["metrics"]["exporters"] = [metrics[0]]
    assert balancer == tested


def test_the_composed_collector_feeds_both_viewers(make_collector, backend, jaeger, configure):
    service = COMPOSE["collector"]
    mounts = {inside: file for file, inside, _ in (v.split(":") for v in service["volumes"])}
    files = [mounts[word.removeprefix("--config=")] for word in service["command"]]
    collector = make_collector(*files, JAEGER_ENDPOINT=jaeger.endpoint).start()
    fail_once(configure(**collector.settings()))
    eventually(lambda: len(backend.spans) == 2, "the trace")
    shown = jaeger.trace(backend.spans[0].trace_id, 2)["spans"]
    assert {span["operationName"] for span in shown} == {"infer m", "a"}


@pytest.mark.parametrize("name", COMPOSE)
def test_a_container_is_pinned_private_and_has_its_files(name):
    service = COMPOSE[name]
    assert re.fullmatch(r"[\w/-]+:v?\d+\.\d+\.\d+", service["image"])
    assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
    for volume in service["volumes"]:
        assert yaml.safe_load((CONFIGS / volume.split(":")[0]).read_text())


def test_the_containers_are_told_each_others_ports():
    def port(settings):
        return settings["receivers"]["otlp"]["protocols"]["grpc"]["endpoint"].split(":")[1]

    tempo, told = with_defaults("compose/tempo.yaml"), COMPOSE["collector"]["environment"]
    assert told["JAEGER_ENDPOINT"] == f"jaeger:{port(with_defaults('jaeger.yaml'))}"
    assert told["TEMPO_ENDPOINT"] == f"tempo:{port(tempo['distributor'])}"
    traces, metrics = with_defaults("compose/grafana.yaml")["datasources"]
    assert traces["url"] == f"http://tempo:{tempo['server']['http_listen_port']}"
    assert metrics["url"] == f"http://prometheus:{COMPOSE['prometheus']['ports'][0].split(':')[2]}"
    assert metrics["jsonData"]["exemplarTraceIdDestinations"][0]["datasourceUid"] == traces["uid"]
    (scrape,) = with_defaults("compose/prometheus.yaml")["scrape_configs"]
    served = with_defaults("collector-jaeger.yaml")["exporters"]["prometheus"]["endpoint"]
    assert scrape["static_configs"] == [{"targets": [f"collector:{served.split(':')[1]}"]}]


def test_tempo_takes_whatever_a_collector_still_retries():
    def seconds(duration):
        return int(duration[:-1]) * {"s": 1, "m": 60, "h": 3600}[duration[-1]]

    tempo, gateway = with_defaults("compose/tempo.yaml"), with_defaults("gateway.yaml")
    latest = seconds(gateway["processors"]["tail_sampling"]["decision_wait"])
    latest += seconds(gateway["exporters"]["otlp_grpc"]["retry_on_failure"]["max_elapsed_time"])
    generator = tempo["metrics_generator"]
    for wal in (tempo["storage"]["trace"]["wal"], generator["traces_storage"]):
        assert seconds(wal["ingestion_time_range_slack"]) > latest
    assert seconds(generator["metrics_ingestion_time_range_slack"]) > latest
    assert 0 < seconds(tempo["distributor"]["retry_after_on_resource_exhausted"]) < latest


def test_the_containers_look_for_the_dashboard_and_the_alerts_where_they_are_mounted():
    def mounted(service, file):
        (inside,) = [v.split(":")[1] for v in COMPOSE[service]["volumes"] if v.startswith(file)]
        return Path(inside)

    (provider,) = with_defaults("compose/grafana-dashboards.yaml")["providers"]
    assert mounted("grafana", "./dashboard.json").parent == Path(provider["options"]["path"])
    config = mounted("prometheus", "./compose/prometheus.yaml")
    assert f"--config.file={config}" in COMPOSE["prometheus"]["command"]
    (rules,) = with_defaults("compose/prometheus.yaml")["rule_files"]
    assert mounted("prometheus", "./alerts.yaml") == config.parent / rules


def test_the_collectors_image_is_the_release_that_is_tested():
    release = COMPOSE["collector"]["image"].split(":")[1]
    module = (ROOT / "tests" / "services" / "collector" / "go.mod").read_text()
    assert f"collector/otelcol v{release}\n" in module
