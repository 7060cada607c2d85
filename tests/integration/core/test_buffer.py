"""The native buffer and the step hook's claims, under each sanitizer, and through the table."""

import ctypes
import platform
import re
import shutil
import sys
import threading
import time

import pytest

import otel_infer as oi
from otel_infer._model.records import ENTRY
from support.needs import need
from support.processes import ROOT, run

CORE = ROOT / "src" / "otel_infer" / "_core" / "native"
HOOK = ROOT / "src" / "otel_infer" / "_runtimes" / "onnxruntime" / "native"
DRIVERS = ROOT / "tests" / "native"
CASES = re.findall(r"^ +CASE\((\w+)\)", (DRIVERS / "buffer_cases.c").read_text(), re.M)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the buffer is for Linux")


@pytest.fixture(scope="module", params=["thread", "address,undefined"])
def build(request, tmp_path_factory):
    """Python's headers are not on the path, so these files cannot come to depend on them."""
    built = {}

    def command_for(compiler, *sources):
        need(shutil.which(compiler) and shutil.which("setarch"), f"{compiler} and setarch")
        if sources not in built:
            built[sources] = tmp_path_factory.mktemp("native") / "cases"
            flags = [
                "-g",
                "-O1",
                "-Wall",
                "-Wextra",
                "-Werror",
                "-pthread",
                f"-I{CORE}",
                f"-I{oi.get_include()}",
                f"-I{HOOK}",
            ]
            flags += [f"-fsanitize={request.param}", "-fno-sanitize-recover=all"]
            flags += ["-std=c++17"] * (compiler == "c++")
            run(compiler, *flags, *sources, "-o", built[sources], env={"LD_PRELOAD": ""})
        # Older sanitizers cannot start where addresses are as random as newer kernels make them.
        return "env", "-u", "LD_PRELOAD", "setarch", platform.machine(), "-R", built[sources]

    return command_for


@pytest.mark.once
@pytest.mark.parametrize("case", CASES)
def test_the_buffer(build, case):
    sources = DRIVERS / "buffer_cases.c", CORE / "buffer.c", CORE / "buffer_jobs.c"
    assert run(*build("cc", *sources), case).stderr == ""


@pytest.mark.once
def test_steps_find_their_own_run_among_those_that_share_options(build):
    sources = DRIVERS / "claim_cases.cc", HOOK / "claims.cc", HOOK / "graphs.cc"
    assert run(*build("c++", *sources)).stderr == ""


class Table(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32),
        ("size", ctypes.c_uint32),
        ("begin", ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_uint64, *[ctypes.c_uint32] * 2)),
        ("end", ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_int)),
        ("others", ctypes.c_void_p * 2),
        (
            "note",
            ctypes.CFUNCTYPE(
                None, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_char_p, ctypes.c_uint32
            ),
        ),
    )


def test_python_reads_what_threads_wrote_through_the_table_without_the_gil(c_core):
    table = Table.from_address(c_core.API)
    buffer, before = c_core.Buffer(), time.monotonic_ns()
    handle = buffer.handle()

    def write(job):
        outer = table.begin(handle, job, 0)
        table.end(table.begin(handle, job + 1, outer), True)
        table.note(handle, outer, b"%d" % job, 2)
        table.end(outer, False)

    write(10)
    other = threading.Thread(target=write, args=(20,))
    other.start()
    other.join()
    assert buffer.close() == (4, 0)
    write(30)
    ids, notes, packed, threads, failed, is_nested = buffer.read(before, time.monotonic_ns())
    entries = list(ENTRY.iter_unpack(packed))
    assert (memoryview(ids).cast("I").tolist(), failed, is_nested) == (
        [10, 11, 20, 21],
        b"\0\1\0\1",
        True,
    )
    assert notes == (b"10", None, b"20", None)
    assert [entry[2:] for entry in entries] == [(-1, 0), (0, 0), (-1, 1), (2, 1)]
    assert threads == (threading.get_native_id(), other.native_id)
    assert all(before <= start <= end <= time.monotonic_ns() for start, end, _, _ in entries)


def test_a_buffer_that_is_freed_serves_again(c_core):
    held = []
    with pytest.raises(MemoryError, match="too many runs"):
        while True:
            held.append(c_core.Buffer())
    held.pop()
    assert c_core.Buffer().read(0, 0) == (b"", (), b"", (), b"", True)
    held.clear()
