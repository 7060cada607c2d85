"""`test_adapters.py` runs these in a process that has the toy adapter's entry point."""

import ctypes as c
import threading
import time

import pytest
from toyrt import Model

import otel_infer as oi
from otel_infer import adapters, testing

MISSING = "infer.jobs.missing"


class Operation(c.Structure):
    _fields_ = (("type", c.c_char_p), ("size", c.c_uint64), ("quantized", c.c_int))


class Table(c.Structure):
    """What a runtime that was built with version 1 of the header calls through."""

    _fields_ = (
        ("version", c.c_uint32),
        ("size", c.c_uint32),
        ("begin", c.CFUNCTYPE(c.c_uint32, c.c_uint64, c.c_uint32, c.c_uint32)),
        ("end", c.CFUNCTYPE(None, c.c_uint32, c.c_int)),
        ("current", c.CFUNCTYPE(c.c_uint64)),
        ("register", c.CFUNCTYPE(c.c_uint32, c.c_char_p, c.c_char_p, c.c_void_p, c.c_uint32)),
    )


@pytest.fixture
def captured():
    with testing.capture() as capture:
        yield capture


@pytest.fixture
def traced(captured):
    return captured.telemetry.instrument(Model()).traced


class TestOnAnyCore(testing.AdapterConformance):
    def make_model(self):
        return Model()

    def call(self, model):
        return model([2, 4])

    def call_wrongly(self, model):
        return model([0])

    def test_what_an_adapter_is_given(self, captured, monkeypatch):
        model = captured.telemetry.instrument(Model(), name="named")
        assert (type(model.host), type(model.options)) == (adapters.Host, adapters.Options)
        assert (model.host.native_hooks, model.options.automatic) == (True, False)
        model([2, 4])
        assert captured.tree("infer.runtime.name", "infer.input.shapes") == (
            "infer named infer.runtime.name=toyrt infer.input.shapes=x[2]\n  invert"
        )
        with pytest.raises(TypeError, match="iterable"):  # the runtime's, and not that of `len`
            model(2)
        monkeypatch.setenv("OTEL_INFER_NATIVE_HOOKS", "false")
        with oi.configure() as telemetry:
            assert not telemetry.instrument(Model()).host.native_hooks

    def test_a_call_says_why_it_has_no_jobs(self, captured, traced):
        with traced.native_call(lambda: {"x": [3]}, why_no_jobs="closed") as call:
            assert (isinstance(call, adapters.NativeCall), call.buffer) == (True, 0)
            assert isinstance(call.run, oi.Run)
        found = captured.tree(MISSING, "infer.input.shapes")
        assert found == f"infer toy {MISSING}=closed infer.input.shapes=x[3]"

    def test_a_call_may_end_elsewhere_and_earlier(self, captured, traced):
        before = time.monotonic_ns()
        (call := traced.native_call()).begin()
        ended = time.monotonic_ns()
        time.sleep(0.02)
        (thread := threading.Thread(target=call.end, args=(KeyError(), ended))).start()
        thread.join()
        assert captured.tree() == "infer toy !KeyError"
        assert captured.spans[0].end_time - captured.spans[0].start_time <= ended - before


class TestNativeJobs:
    @pytest.fixture
    def table(self):
        assert adapters.c_table()
        table = Table.from_address(adapters.c_table())
        assert (table.version, table.size >= c.sizeof(Table)) == (1, True)
        return table

    def test_registered_jobs_nest_fail_and_stay_open(self, captured, traced, table):
        gemm = c.byref(Operation(b"MatMul", 4096, 1))
        dense, again = (table.register(b"dense", b"npu", gemm, 1) for _ in range(2))
        bad, unended = (table.register(name, None, None, 0) for name in (b"bad", b"unended"))
        with traced.native_call() as call:
            buffer = call.buffer
            assert (dense, table.current()) == (again, buffer)
            outer = table.begin(buffer, dense, 0)
            table.end(table.begin(buffer, bad, outer), 1)
            table.end(outer, 0)
            late = table.begin(buffer, unended, 0)
        table.end(late, 0)
        table.end(table.begin(buffer, dense, 0), 0)
        assert captured.tree("infer.backend", "infer.time.unfinished").splitlines()[1:] == [
            "  dense infer.backend=npu",
            "    bad infer.backend=cpu !otel_infer.JobFailedError",
            "  unended infer.backend=cpu infer.time.unfinished=True",
        ]
        found = captured.span("dense").attributes
        values = [found[f"infer.operation.{key}"] for key in ("type", "size", "quantized")]
        assert (values, table.current()) == (["MatMul", 4096, True], 0)

    def test_a_runtime_may_number_its_own_jobs(self, captured, traced, table):
        call = traced.native_call(jobs=lambda ids: [oi.Job(f"node {id}") for id in ids])
        call.begin()
        table.end(table.begin(call.buffer, 7, 0), 0)
        table.end(table.begin(call.buffer, 8, 0), 1)
        call.end(KeyError())
        assert captured.tree() == "infer toy !KeyError\n  node 7\n  node 8 !KeyError"

    def test_jobs_can_be_discarded(self, captured, traced, table):
        with traced.native_call(jobs=lambda ids: [oi.Job("node") for _ in ids]) as call:
            assert (table.current(), call.buffer > 0) == (0, True)
            table.end(table.begin(call.buffer, 7, 0), 0)
            call.discard_jobs("mixed up")
        assert captured.tree(MISSING) == f"infer toy {MISSING}=mixed up"
