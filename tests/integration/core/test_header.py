"""`otel_infer.h` and `otel_infer.adapters`, as another package uses them."""

import ctypes
import shutil
import struct
import sys
import threading
import time
from ctypes import c_char_p, c_uint32, c_uint64

import pytest

import otel_infer as oi
from otel_infer import adapters
from support.needs import need
from support.processes import ROOT, run, run_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the header's table is for Linux")
DROPPED = 1


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    need(shutil.which("cc"), "a C compiler")
    library = tmp_path_factory.mktemp("header") / "user.so"
    strict = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Werror"
    source = ROOT / "tests" / "native" / "header_user.c"
    run("cc", *strict, "-shared", "-fPIC", f"-I{oi.get_include()}", source, "-o", library)
    return library


@pytest.fixture
def unconnected(built, tmp_path):
    library = ctypes.CDLL(shutil.copy(built, tmp_path))
    library.connect_to.argtypes = [c_uint64]
    library.begin.argtypes = [c_uint64, c_uint32, c_uint32]
    library.job.argtypes = [c_char_p, c_char_p, c_char_p, c_uint64]
    library.write_as_of_old.argtypes = [c_uint64, c_uint64, c_uint32]
    library.current.restype = c_uint64
    library.named = lambda name: library.job(name.encode(), None, None, 0)
    return library


@pytest.fixture
def c(native, unconnected):
    assert unconnected.connect_to(adapters.c_table())
    return unconnected


@pytest.fixture
def model(captured):
    return adapters.TracedModel(captured.telemetry._host, "m", "mine")


def test_until_it_is_connected_every_call_does_nothing(native, unconnected, model, captured):
    other_version, shorter = (ctypes.c_buffer(struct.pack("II", *t)) for t in ((2, 99), (1, 24)))
    for table in (0, ctypes.addressof(other_version), ctypes.addressof(shorter)):
        assert not unconnected.connect_to(table)
    with model.native_call() as call:
        assert unconnected.current() == 0
        assert unconnected.named("a") == 0
        assert unconnected.begin(call.buffer, 1, 0) == DROPPED
        unconnected.fail(12345)
    assert captured.tree() == "infer m"


def test_a_library_built_against_a_shorter_table_still_works(c, model, captured):
    with model.native_call() as call:
        assert c.write_as_of_old(adapters.c_table(), call.buffer, c.named("old"))
    assert captured.tree() == "infer m\n  old"


def test_the_current_buffer_is_the_threads_own_and_runs_nest(c, model):
    elsewhere = []
    with model.native_call() as outer:
        with pytest.raises(KeyError), model.native_call() as inner:
            assert c.current() == inner.buffer != outer.buffer
            raise KeyError
        thread = threading.Thread(target=lambda: elsewhere.append(c.current()))
        thread.start()
        thread.join()
        assert c.current() == outer.buffer != 0
    assert c.current() == 0
    assert elsewhere == [0]


@pytest.mark.parametrize("inner", [{"why_no_jobs": "none"}, {"jobs": list}])
def test_a_call_that_takes_no_registered_jobs_hides_the_outer_buffer(c, model, inner):
    with model.native_call() as outer:
        with model.native_call(**inner):
            assert c.current() == 0
        assert c.current() == outer.buffer


def test_a_description_reaches_the_span_and_equal_ones_share_an_id(c, model, captured):
    described = "gemm é\xff".encode()[:-1], b"npu", b"MatMul"
    ids = [c.job(*described, size) for size in (64, 64, 2**64 - 1, 2**63)]
    assert ids[0] == ids[1] not in ids[2:]
    with model.native_call():
        for id in (*ids[1:], c.job(None, None, None, 0)):
            c.end(c.begin(c.current(), id, 0))
    shown = [f"infer.{key}" for key in ("backend", "operation.size", "operation.quantized")]
    assert captured.tree(*shown).replace("infer.", "").splitlines()[1:] == [
        "  gemm é� backend=npu operation.size=64 operation.quantized=True",
        *["  gemm é� backend=npu operation.quantized=True"] * 2,
        "  (unnamed) backend=cpu",
    ]


def test_an_id_that_was_never_registered_is_said_to_be(c, model, captured, caplog):
    with model.native_call():
        for id in (0, 2**32 - 1):
            c.end(c.begin(c.current(), id, 0))
    assert captured.tree().count("(unregistered)") == 2
    assert "registered before connecting" in caplog.text


def test_registering_is_bounded_and_what_was_registered_stays(native, built):
    assert run_program("core/register_many_jobs.py", built).stdout == "65536 0 True\n"


def test_a_job_can_fail_or_be_left_open_in_a_run_that_succeeds(c, model, captured, caplog):
    with model.native_call():
        c.fail(c.begin(c.current(), c.named("tried"), 0))
        late = c.begin(c.current(), c.named("open"), 0)
    c.end(late)
    assert captured.tree("infer.time.unfinished", "infer.time.clipped").splitlines() == [
        "infer m",
        "  tried !otel_infer.JobFailedError",
        "  open infer.time.unfinished=True",
    ]
    assert "'open' was still open" in caplog.text


def test_a_job_that_the_runs_exception_left_open_has_failed(c, model, captured):
    with pytest.raises(KeyError), model.native_call():
        mark = c.begin(c.current(), c.named("open"), 0)
        raise KeyError
    c.end(mark)
    assert captured.tree() == "infer m !KeyError\n  open !KeyError"


def test_a_call_that_ends_on_another_thread_leaves_the_callers_context(c, model, captured):
    call = model.native_call(lambda: {"x": (2, 3)})

    def work():
        c.end(c.begin(call.buffer, c.named("later"), 0))
        call.end()
        call.end(ValueError())

    with captured.tracer.start_as_current_span("request"):
        call.begin()
        assert c.current() == 0
        captured.tracer.start_span("meanwhile").end()
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert captured.tree("infer.input.shapes").splitlines() == [
        "request",
        "  infer m infer.input.shapes=x[2,3]",
        "    later",
        "  meanwhile",
    ]


def test_a_call_that_is_seen_to_end_late_has_its_true_end_and_not_the_callers_cpu(model, captured):
    call = model.native_call()
    call.begin()
    true_end = time.monotonic_ns()
    time.sleep(0.01)
    call.end(at_ns=true_end)
    span = captured.span("infer m")
    assert span.end_time - span.start_time == true_end - call.run.start_ns
    assert "infer.run.cpu_ns" not in span.attributes


def test_a_run_without_jobs_reaches_the_files_with_its_reason(configure, tmp_path):
    telemetry = configure(chrome_trace=tmp_path / "trace.json")
    with adapters.TracedModel(telemetry._host, "m", "mine").native_call(why_no_jobs="no way"):
        pass
    assert telemetry.flush()
    assert '"infer.jobs.missing":"no way"' in (tmp_path / "trace.json").read_text()


def test_an_adapter_can_name_the_jobs_itself_or_disown_them(c, model, captured):
    jobs = [oi.Job("zero"), oi.Job("one")]
    for why in (None, "they may be another's"):
        with model.native_call(jobs=lambda ids: [jobs[id] for id in ids]) as call:
            c.end(c.begin(call.buffer, 1, 0))
            if why:
                call.discard_jobs(why)
    assert captured.tree("infer.jobs.missing").splitlines() == [
        "infer m",
        "  one",
        "infer m infer.jobs.missing=they may be another's",
    ]


@pytest.mark.parametrize("jobs", [lambda ids: 1 / 0, lambda ids: [], lambda ids: ["text"]])
def test_an_adapters_faults_do_not_reach_the_caller(c, model, captured, caplog, jobs):
    with model.native_call(lambda: 1 / 0, jobs=jobs) as call:
        c.end(c.begin(call.buffer, 1, 0))
    assert (
        captured.tree("infer.jobs.missing") == "infer m infer.jobs.missing=they could not be read"
    )
    assert "could not be read" in caplog.text


def test_a_late_source_is_asked_once_for_the_same_jobs_and_any_other_each_time(c, model, captured):
    class Counting(adapters.JobSource):
        calls = 0

        def name_of(self, id):
            return f"job{id}"

        def jobs(self, ids, notes):
            self.calls += 1
            return [oi.Job(f"job{id}") for id in ids]

    class Late(Counting):
        late = True

    sources = Late(), Counting()
    for source in sources:
        for id in (1, 2, 1, 1):
            with model.native_call(jobs=source) as call:
                c.end(c.begin(call.buffer, id, 0))
    assert captured.tree().split()[2::3] == ["job1", "job2", "job1", "job1"] * 2
    assert [source.calls for source in sources] == [2, 4]
