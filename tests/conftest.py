import importlib.util
import logging
import os
import sys
from collections import Counter
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_infer as oi
from otel_infer import testing
from otel_infer._core import core
from otel_infer._run import run
from otel_infer._util import log
from support.clock import Clock
from support.models import need_onnx
from support.needs import need, need_download, need_module
from support.processes import BUSY_MACHINE, ROOT
from support.receivers import GrpcReceiver, HttpReceiver
from support.spans import from_sdk

# Tests talk only to the servers that they start, and vendors hear nothing of them.
for variable in list(os.environ):
    if variable.startswith("OTEL_") and variable != "OTEL_INFER_CORE":
        del os.environ[variable]
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", GRPC_VERBOSITY="NONE")
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1")
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1,localhost"
# NumPy's pool spins once it is imported, and a verdict would take that for a runtime's helpers.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# These import ONNX Runtime outright. Without it they are left out, except in CI.
if not os.environ.get("CI") and importlib.util.find_spec("onnxruntime") is None:
    collect_ignore = ["integration/onnxruntime", "integration/commands/test_profile_command.py"]


def pytest_terminal_summary(terminalreporter):
    """Give one line for each reason to skip, where pytest's own `-rs` has one for each place."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason}")


def _in_the_root():
    """Tools keep their caches in hidden folders, and may make one at any time."""
    return {path.name for path in ROOT.iterdir() if path.is_file() or path.name[0] != "."}


@pytest.fixture(scope="session")
def check_the_root():
    """A file that a test leaves in the repository's root gets committed sooner or later."""
    known = _in_the_root()

    def check():
        left = _in_the_root() - known
        known.update(left)
        if left:
            pytest.fail(f"the repository's root has gained {sorted(left)}", pytrace=False)

    yield check
    check()


@pytest.fixture(autouse=True)
def _nothing_is_left_in_the_root(check_the_root):
    yield
    check_the_root()


@pytest.fixture(autouse=True)
def _fresh_log_limits():
    log._last_logged.clear()
    log._held_back.clear()


@pytest.fixture(autouse=True)
def _a_busy_machine_logs_nothing(request, monkeypatch):
    if request.path.parent.name != "verdicts":
        for name in ("otel_infer.findings", "otel_infer.verdicts"):
            filters = [lambda record: not BUSY_MACHINE.search(record.getMessage())]
            monkeypatch.setattr(logging.getLogger(name), "filters", filters)


@pytest.fixture
def c_core():
    return need_module("otel_infer._core._native", "the C core, and so a C compiler")


@pytest.fixture
def native():
    """For what the pure-Python core goes without, such as native hooks."""
    if os.environ.get("OTEL_INFER_CORE") == "python":
        pytest.skip("OTEL_INFER_CORE picks the pure-Python core")
    return need_module("otel_infer._core._native", "the C core, and so a C compiler")


@pytest.fixture
def step_hook(native):
    need_onnx()
    need(sys.platform == "linux", "Linux")
    return need_module("otel_infer._runtimes.onnxruntime._step_hook", "a C++ compiler")


@pytest.fixture
def configure():
    """`oi.configure`, shut down after the test."""
    with ExitStack() as stack:

        def make(**arguments):
            telemetry = oi.configure(**arguments)
            stack.callback(telemetry.shutdown, 1)
            return telemetry

        yield make


@pytest.fixture
def http():
    with HttpReceiver() as receiver:
        yield receiver


@pytest.fixture
def grpc_receiver():
    with GrpcReceiver() as receiver:
        yield receiver


@pytest.fixture(params=["http", "grpc_receiver"])
def receiver(request):
    return request.getfixturevalue(request.param)


class Application:
    """An application with a tracer provider of its own."""

    def __init__(self, **arguments):
        self.provider = TracerProvider(shutdown_on_exit=False, **arguments)
        self.exporter = InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("application")

    @property
    def spans(self):
        return from_sdk(self.exporter.get_finished_spans())


@pytest.fixture
def make_application():
    return Application


@pytest.fixture
def app():
    return Application()


class Traced:
    def __init__(self, telemetry, *destinations):
        self.telemetry = telemetry
        self.run = telemetry.run
        self._destinations = destinations

    def spans(self):
        assert self.telemetry.flush()
        return [span for destination in self._destinations for span in destination.spans]


@pytest.fixture(params=["private", "replay", "direct"])
def traced(request, http, configure, app):
    """Telemetry on each of the three routes, with exceptions' messages."""
    arguments = {
        "private": http.settings,
        "replay": {"tracer_provider": app.provider, "detail": oi.Detail()},
        "direct": {"tracer_provider": app.provider, **http.settings},
    }[request.param]
    return Traced(configure(**arguments, error_messages=True), http, app)


@pytest.fixture
def clock(monkeypatch):
    """Runs then take as long as they are told to, on a thread that nothing disturbs."""
    made = Clock()
    monkeypatch.setattr(core, "RunCounters", made.counters)
    monkeypatch.setattr(run, "make_plan", lambda spec, route: None)  # The C core has its own clock.
    return made


@pytest.fixture
def captured():
    with testing.capture() as capture:
        yield capture


@pytest.fixture(scope="session")
def minilm_onnx():
    need_onnx()
    return need_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
