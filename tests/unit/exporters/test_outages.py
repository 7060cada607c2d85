"""Whatever the network does, inference and the other destinations go on, and counts add up."""

import errno
import socket
import struct
import threading

import pytest

import otel_infer as oi
from otel_infer._exporters.chrome.writer import TraceFile
from otel_infer._exporters.otlp.exporter import OtlpExporter
from support.inference import infer
from support.network import raw_server, relay

RUNS, JOBS = 60, 99


def stall(client, healed):
    healed.wait(60)


def reset(client, healed):
    client.recv(100)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()


def hang_up(client, healed):
    pass


def garbage(client, healed):
    client.recv(100)
    client.sendall(bytes(range(256)) * 10)


def total(stats):
    return stats.exported + stats.pending + stats.dropped


@pytest.mark.parametrize("fault", [stall, reset, hang_up, garbage])
def test_an_outage_that_fits_the_queue_loses_nothing(configure, receiver, tmp_path, fault):
    healed, struck = threading.Event(), threading.Event()

    def serve(client):
        struck.set()
        relay(client, receiver.endpoint) if healed.is_set() else fault(client, healed)

    with raw_server(serve) as endpoint:
        settings = {**receiver.settings, "otlp_endpoint": endpoint}
        telemetry = configure(**settings, chrome_trace=tmp_path / "t.json")
        for number in range(1, RUNS + 1):
            infer(telemetry, JOBS)
            if number % 20 == 0:
                assert not telemetry.flush(0.1)
                assert struck.wait(30)
            assert telemetry.stats()["otlp"] == oi.Stats(pending=number * (JOBS + 1))
        telemetry._destinations.wait_for_files()
        assert telemetry.stats()["chrome_trace"] == oi.Stats(exported=RUNS * (JOBS + 1))
        healed.set()
        assert telemetry.flush(60)
    assert (
        len({span.span_id for span in receiver.spans}) == len(receiver.spans) == RUNS * (JOBS + 1)
    )


def test_an_outage_beyond_the_queue_drops_whole_runs_and_counts_exactly(
    configure, receiver, monkeypatch
):
    monkeypatch.setattr(OtlpExporter, "queue_bytes", 100_000)
    receiver.open.clear()
    telemetry = configure(**receiver.settings)

    def serve():
        for _ in range(RUNS):
            infer(telemetry, JOBS)
            snapshots.append(total(telemetry.stats()["otlp"]))

    snapshots, threads = [], [threading.Thread(target=serve) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    receiver.open.set()
    assert not telemetry.flush(60)
    stats = telemetry.stats()["otlp"]
    assert total(stats) == 4 * RUNS * 100
    assert stats.pending == 0
    assert stats.exported == len(receiver.spans)
    assert min(stats.exported, stats.dropped) > 0
    assert {count % 100 for count in [*snapshots, stats.dropped]} == {0}


def test_an_endless_answer_is_cut_off(configure, http):
    def endless(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000000\r\n\r\n")
        while True:
            request.wfile.write(b"\xff" * 4096)

    http.script.append(endless)
    telemetry = configure(**http.settings)
    infer(telemetry)
    assert not telemetry.flush()
    infer(telemetry)
    assert telemetry.flush()
    assert telemetry.stats()["otlp"] == oi.Stats(exported=2, dropped=2)


def test_a_full_disk_holds_up_nothing_and_what_can_wait_is_kept(configure, http, tmp_path, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    files = {name: tmp_path / name for name in ("chrome_trace", "exec_time", "summary")}
    telemetry = configure(**http.settings, **files)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TraceFile, "_write", full)
        patch.setattr("os.fsync", full)
        infer(telemetry)
        assert not telemetry.flush()
    assert caplog.text.count("No space left on device") == 3
    infer(telemetry)
    assert telemetry.flush()
    assert len(http.spans) == 4
    assert telemetry.stats()["chrome_trace"] == oi.Stats(2, 0, 2)
    assert "|2|ok" in files["summary"].read_text()
    assert not list(tmp_path.glob("*.tmp"))
