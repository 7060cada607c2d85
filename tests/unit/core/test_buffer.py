"""The native buffer, as Python reads it."""

import ctypes
import struct
import sys
import threading
import time

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from otel_infer._model.records import ENTRY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the buffer is for Linux")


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
        ("timed", ctypes.c_void_p * 2),
        (
            "add",
            ctypes.CFUNCTYPE(
                None, ctypes.c_uint64, ctypes.c_char_p, ctypes.c_uint32, ctypes.c_char_p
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
    assert memoryview(ids).cast("I").tolist() == [10, 11, 20, 21]
    assert failed == b"\0\1\0\1"
    assert is_nested
    assert notes == (b"10", None, b"20", None)
    assert [entry[2:] for entry in entries] == [(-1, 0), (0, 0), (-1, 1), (2, 1)]
    assert threads == (threading.get_native_id(), other.native_id)
    assert all(before <= start <= end <= time.monotonic_ns() for start, end, _, _ in entries)


@given(st.lists(st.sampled_from([0, 1, 30, 4000, 4001]), max_size=400))
@example([30] * 400)
def test_jobs_that_are_added_at_once_keep_their_times_and_notes(c_core, sizes):
    add, buffer = Table.from_address(c_core.API).add, c_core.Buffer()
    notes = [bytes([n % 256]) * size for n, size in enumerate(sizes)]
    jobs = b"".join(struct.pack("qqII", n + 1, n + 2, n, size) for n, size in enumerate(sizes))
    arguments = buffer.handle(), jobs, len(sizes), b"".join(notes)
    add(*arguments)
    assert buffer.close() == (len(sizes), 0)
    add(*arguments)
    ids, found, packed, _, failed, _ = buffer.read(0, 1000)
    assert memoryview(ids).cast("I").tolist() == list(range(len(sizes)))
    assert list(found) == [note if 0 < len(note) <= 4000 else None for note in notes]
    assert list(ENTRY.iter_unpack(packed)) == [(n + 1, n + 2, -1, 0) for n in range(len(sizes))]
    assert not any(failed)


def test_a_buffer_that_is_freed_serves_again(c_core):
    held = []
    with pytest.raises(MemoryError, match="too many runs"):
        while True:
            held.append(c_core.Buffer())
    held.pop()
    assert c_core.Buffer().read(0, 0) == (b"", (), b"", (), b"", True)
    held.clear()
