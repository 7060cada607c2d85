"""These tests run in an environment of their own: `make test-vllm`."""

import pytest

import otel_infer as oi
from otel_infer import testing
from otel_infer._runtimes.vllm import patching
from support.vllm_engines import isolate, start_engine, traced_traffic


@pytest.fixture(scope="session", autouse=True)
def _patched(tmp_path_factory):
    isolate(tmp_path_factory.mktemp("home"))
    patching.trace_engines(lambda: None, lambda seconds: None)  # Each test brings its own host.


@pytest.fixture(scope="session", params=["Scheduler", "AsyncScheduler"])
def engine(request, tmp_path_factory):
    """One engine for each scheduler, with room for 16 requests and 8,192 tokens."""
    folder, is_async = tmp_path_factory.mktemp("model"), request.param != "Scheduler"
    made = start_engine(folder, is_async, max_num_seqs=16, num_gpu_blocks_override=257)
    assert type(made.engine_core.engine_core.scheduler).__name__ == request.param
    return made


@pytest.fixture
def traffic(engine):
    """Only the slow and the failed steps are detailed."""
    detail = oi.Detail(ratio=0, keep_if_slow="auto", keep_if_failed=True)
    with testing.capture(detail=detail) as captured, traced_traffic(engine, captured) as made:
        yield made
        made.drain()
    assert engine.reset_prefix_cache()
