"""The exec-time table: onert's rules, its file, and what runs put in it."""

import json
import random
import shutil
import time

import pytest
from filelock import FileLock

import otel_infer as oi
from support.processes import DATA

UNSUPPORTED = 2147483647
VECTORS = json.loads((DATA / "onert" / "exec_time_vectors.json").read_text())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "exec_time.json"


def stored(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("case", VECTORS)
def test_updates_and_lookups_give_what_the_real_onert_gave(path, case):
    table = oi.ExecTimeTable(path)
    for size, time_us in case["updates"]:
        table.update("cpu", "op", quantized=False, size=size, time_us=time_us)
    table.flush()
    assert stored(path) == ({"cpu": {"op": {"0": case["stored"]}}} if case["stored"] else {})
    for source in (table, oi.ExecTimeTable(path)):
        for size, expected in case["lookups"]:
            assert source.lookup("cpu", "op", False, size) == (None if expected == -1 else expected)


def test_it_reads_what_onert_wrote_and_keeps_it(path):
    shutil.copy(DATA / "onert" / "exec_time.json", path)
    before, table = stored(path), oi.ExecTimeTable(path)
    assert table.lookup("cpu", "Softmax", quantized=False, size=64) == 12
    assert table.lookup("cpu", "Softmax", quantized=True, size=64) is None
    table.update("npu", "Softmax", True, 64, 3)
    table.flush()
    assert stored(path) == {**before, "npu": {"Softmax": {"1": [[64, 3]]}}}


def test_only_successful_whole_jobs_are_stored_each_under_its_joined_name(configure, path):
    fused = oi.Job("c", "npu", [oi.Operation("Conv2D", 4096, True), oi.Operation("ReLU", 1024)])
    telemetry = configure(exec_time=path)
    with telemetry.run("m") as run:
        start = time.monotonic_ns()
        time.sleep(0.001)
        run.record(fused, start, start + 120_000)
        run.record(oi.Job("clipped"), 0, start)
        with pytest.raises(KeyError), run.job(oi.Job("failed")):
            raise KeyError
        run.begin(oi.Job("unfinished"))
    assert telemetry.flush()
    assert stored(path) == {"npu": {"Conv2D+ReLU": {"1": [[5120, 120]]}}}


def test_a_flush_merges_with_what_another_wrote(path):
    first = oi.ExecTimeTable(path)
    for size in (1, 2, 3):
        first.update("cpu", "op", False, size, 100)
    first.flush()
    second = oi.ExecTimeTable(path)
    for table, size, time_us in [
        (first, 1, 300),
        (first, 2, 300),
        (second, 2, 500),
        (second, 4, 7),
    ]:
        table.update("cpu", "op", False, size, time_us)
    first.flush()
    second.flush()
    second.flush()
    assert stored(path) == {"cpu": {"op": {"0": [[1, 200], [2, 250], [3, 100], [4, 7]]}}}
    assert second.lookup("cpu", "op", False, 1) == 200


@pytest.mark.parametrize("order", [1, -1])
def test_unsupported_survives_a_merge(path, order):
    tables = [oi.ExecTimeTable(path), oi.ExecTimeTable(path)]
    tables[0].update("cpu", "op", False, 1, UNSUPPORTED)
    tables[1].update("cpu", "op", False, 1, 5)
    for table in tables[::order]:
        table.flush()
    assert stored(path) == {"cpu": {"op": {"0": [[1, UNSUPPORTED]]}}}


def test_a_flush_waits_for_the_lock_and_keeps_its_updates(path):
    table = oi.ExecTimeTable(path)
    table.update("cpu", "op", False, 1, 5)
    with FileLock(path.with_name(".exec_time.json.lock")):
        with pytest.raises(oi.ExecTimeError, match="another process holds it"):
            table.flush(timeout=0.05)
    table.flush()
    assert stored(path) == {"cpu": {"op": {"0": [[1, 5]]}}}


def test_a_flush_keeps_a_link_and_the_files_mode(path):
    target = path.with_name("shared.json")
    target.write_text("{}")
    target.chmod(0o664)
    path.symlink_to(target)
    table = oi.ExecTimeTable(path)
    table.update("cpu", "op", False, 1, 5)
    table.flush()
    assert path.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o664
    assert list(stored(target)) == ["cpu"]


def test_names_are_raw_utf8_with_nothing_that_onert_misreads(path):
    table = oi.ExecTimeTable(path)
    table.update('n"pu', "é🙂\\\n", False, 1, 5)
    table.flush()
    assert path.read_text(encoding="utf-8") == '{"n_pu": {"é🙂__": {"0": [[1, 5]]}}}\n'
    assert oi.ExecTimeTable(path).lookup('n"pu', "é🙂\\\n", False, 1) == 5


@pytest.mark.parametrize(("size", "time_us"), [(-1, 1), (2**32, 1), (1, -5), (1, 12.0), (1, 2**31)])
def test_numbers_that_onert_would_misread_are_refused(path, size, time_us):
    with pytest.raises((TypeError, ValueError), match=r"(size|time_us) must be"):
        oi.ExecTimeTable(path).update("cpu", "op", False, size, time_us)


CORRUPT = [
    b'{"cpu": {"op": {"0": [[1, 2',
    b"[]",
    b"\xff\xfe\xfd",
    b'{"cpu": 3}',
    b'{"cpu": {"op": {"yes": [[1, 2]]}}}',
    b'{"cpu": {"op": {"0": [[1, -2]]}}}',
    b'{"cpu": {"op": {"0": [[1, true]]}}}',
    b'{"cpu": {"op": {"0": [[1, 2, 3]]}}}',
    b'{"cpu": {}, "cpu": {}}',
    b"[" * 100_000,
]


@pytest.mark.parametrize("content", CORRUPT, ids=range(len(CORRUPT)))
def test_a_corrupt_file_is_reported_and_never_overwritten(configure, path, content, caplog):
    telemetry = configure(exec_time=path)
    with telemetry.run("m") as run, run.job(oi.Job("a")):
        pass
    path.write_bytes(content)

    assert not telemetry.flush()
    assert f"{path} is not an exec-time table" in caplog.text
    with pytest.raises(oi.ExecTimeError, match="is not an exec-time table"):
        oi.configure(exec_time=path)
    assert path.read_bytes() == content

    path.unlink()
    assert telemetry.flush()
    assert list(stored(path)["cpu"]) == ["a"]


@pytest.mark.parametrize("content", [b"{", b"{ ", b"", b"{}\r\n"])
def test_onerts_lone_brace_is_an_empty_table(path, content):
    path.write_bytes(content)
    assert oi.ExecTimeTable(path).lookup("cpu", "op", False, 1) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(path, encoding):
    text = json.dumps({"cpu": {"é": {"0": [[1, 5]]}}}, indent=2, ensure_ascii=False)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert oi.ExecTimeTable(path).lookup("cpu", "é", False, 1) == 5


def test_a_transfer_is_an_operation_of_the_source_named_after_the_destination(configure, path):
    telemetry = configure(exec_time=path)
    with telemetry.run("m") as run:
        start = time.monotonic_ns()
        time.sleep(0.001)
        run.record(oi.Job.transfer("cpu", "npu", 64), start, start + 9000)
    assert telemetry.flush()
    table = oi.ExecTimeTable(path)
    table.update_transfer("npu", "cpu", True, 64, 20)
    table.flush()
    assert stored(path) == {"cpu": {"npu": {"0": [[64, 9]]}}, "npu": {"cpu": {"1": [[64, 20]]}}}
    times = [table.lookup_transfer("cpu", to, False, 64) for to in ("npu", "cpu", "gpu")]
    assert times == [9, 0, None]


def test_the_fastest_backend_depends_on_size_and_skips_the_unsupported(path):
    table = oi.ExecTimeTable(path)
    for backend, size, time_us in [
        ("cpu", 10, 1),
        ("cpu", 1000, 500),
        ("npu", 10, 50),
        ("dsp", 10, 0),
    ]:
        table.update(backend, "Conv", False, size, time_us)
    table.mark_unsupported("dsp", "Conv", False)
    assert table.lookup("dsp", "Conv", False, 10) == table.UNSUPPORTED
    assert [table.fastest_backend("Conv", False, size) for size in (10, 1000)] == ["cpu", "npu"]
    assert table.fastest_backend("Conv", False, 1000, ["cpu", "dsp", "gpu"]) == "cpu"
    assert table.fastest_backend("Conv", False, 10, ["dsp"]) is None
    assert table.fastest_backend("Conv", True, 10) is None


def test_dynamic_shapes_keep_it_bounded_and_accurate(path):
    generator = random.Random(0)
    sizes = [int(10 ** generator.uniform(2, 6)) for _ in range(4000)]
    tables = [oi.ExecTimeTable(path), oi.ExecTimeTable(path)]
    for count, size in enumerate(sizes, 1):
        tables[count % 2].update("cpu", "op", False, size, round(size**1.5))
        if count % 501 == 0 or count >= len(sizes) - 1:
            tables[count % 2].flush()
    pairs = stored(path)["cpu"]["op"]["0"]
    assert len(pairs) == 64
    assert pairs[0][0] == min(sizes)
    assert pairs[-1][0] == max(sizes)
    table = oi.ExecTimeTable(path)
    assert all(
        table.lookup("cpu", "op", False, s) == pytest.approx(s**1.5, rel=0.02) for s in sizes
    )


def test_a_dead_collector_leaves_time_to_wait_for_the_lock(configure, http, path, monkeypatch):
    http.open.clear()
    telemetry = configure(**http.settings, exec_time=path)
    with telemetry.run("m") as run, run.job(oi.Job("a")):
        pass
    telemetry._destinations.wait_for_files()
    timeouts, flush = [], oi.ExecTimeTable.flush

    def noting_the_timeout(table, timeout):
        timeouts.append(timeout)
        flush(table, timeout)

    monkeypatch.setattr(oi.ExecTimeTable, "flush", noting_the_timeout)
    assert not telemetry.flush(1)
    assert timeouts[0] > 0
    assert list(stored(path)["cpu"]) == ["a"]
    telemetry.shutdown(0)


def test_a_profiled_time_stands_only_until_there_is_a_true_one(configure, tmp_path):
    path, job = tmp_path / "exec_time.json", oi.Job("a")

    def stored_after(telemetry, time_us, profiled):
        with telemetry.run("m") as run:
            if profiled:
                run.mark_profiled()
            start = time.monotonic_ns()
            time.sleep(0.002)
            run.record(job, start, start + time_us * 1000)
        assert telemetry.flush()
        return oi.ExecTimeTable(path).lookup("cpu", "a", False, 0)

    first = configure(exec_time=path)
    runs = [(900, True), (700, True), (100, False), (900, True), (200, False)]
    assert [stored_after(first, *run) for run in runs] == [900, 800, 100, 100, 150]
    assert stored_after(configure(exec_time=path), 900, True) == 150


def test_an_operation_takes_one_place_in_the_table_however_it_is_updated(
    configure, path, monkeypatch
):
    monkeypatch.setattr("otel_infer._exporters.exec_time._MAX_ENTRIES", 3)
    telemetry = configure(exec_time=path)
    for operations in ("ab", "abcd"):
        with telemetry.run("m") as run:
            for operation in operations:
                with run.job(oi.Job(operation)):
                    pass
        telemetry.flush()
    assert list(stored(path)["cpu"]) == ["a", "b", "c"]
