"""Chrome traces, loaded in Perfetto's own engine or written by other processes."""

import asyncio
import contextvars
import gzip
import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import otel_infer as oi
from otel_infer._exporters.chrome import lanes
from support import processes
from support.inference import infer
from support.perfetto import load_slices, query
from support.processes import run_program, start_program
from support.trace_files import traces_in

A, B = oi.Job("a"), oi.Job("b")
AWKWARD = ['🙂 "quoted" \\ back', "line\nbreak\ttab", "</script>", "日本語"]


def slices_in(path):
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [event for event in json.loads(content) if event["ph"] == "X"]


def wait_until(monotonic_ns):
    while time.monotonic_ns() < monotonic_ns:
        time.sleep(0.001)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_a_thousand_back_to_back_jobs_and_awkward_names_all_load(configure, tmp_path, name):
    telemetry = configure(chrome_trace=tmp_path / name, service_name=AWKWARD[0])
    with telemetry.run(AWKWARD[0], attributes={"nan": float("nan"), "span_id": "mine"}) as run:
        for awkward in AWKWARD:
            with run.job(oi.Job(awkward, awkward, attributes={awkward: awkward})):
                pass
        start = time.monotonic_ns()
        wait_until(start + 1_001_000)
        for n in range(1000):
            run.record(A, start + 1001 * n, start + 1001 * (n + 1))
    assert telemetry.flush()

    slices = load_slices(tmp_path / name)
    names = [f"infer {AWKWARD[0]}", *AWKWARD] + ["a"] * 1000
    assert [event["name"] for event in slices_in(tmp_path / name)] == names
    # Perfetto shows control characters as their escapes.
    assert [row["name"].replace("\\n", "\n").replace("\\t", "\t") for row in slices] == names
    assert [row["depth"] for row in slices] == [0] + [1] * 1004
    assert {row["dur"] for row in slices[5:]} == {1001}
    assert {row["track"] for row in slices} == {"MainThread"}


def test_ids_and_times_are_those_of_the_exported_spans(configure, http, path):
    telemetry = configure(chrome_trace=path, **http.settings)
    with telemetry.run("m") as run, run.job(A), run.job(B):
        pass
    assert telemetry.flush()
    (clock,) = [
        event for event in json.loads(path.read_text()) if event["name"] == "otel_infer_clock"
    ]
    base = int(clock["args"]["base_time_unix_ns"])
    assert [
        (r["trace_id"], r["span_id"], r["parent_span_id"] or "", base + r["ts"], r["dur"])
        for r in load_slices(path)
    ] == [(s.trace_id, s.span_id, s.parent_id, s.start, s.end - s.start) for s in http.spans]


def test_threads_get_named_tracks(configure, path):
    telemetry, together = configure(chrome_trace=path), threading.Barrier(2)

    def work(_):
        with run.job(A), run.job(B):
            together.wait()

    with telemetry.run("m") as run, ThreadPoolExecutor(2, "npu") as pool:
        list(pool.map(work, range(2)))
    assert telemetry.flush()
    assert sorted((row["track"], row["name"], row["depth"]) for row in load_slices(path)) == [
        ("MainThread", "infer m", 0),
        ("npu_0", "a", 0),
        ("npu_0", "b", 1),
        ("npu_1", "a", 0),
        ("npu_1", "b", 1),
    ]


def test_a_nested_run_is_shown_inside_its_job_and_a_concurrent_one_beside_it(configure, path):
    telemetry = configure(chrome_trace=path)

    def run_model(model):
        with telemetry.run(model):
            pass

    with telemetry.run("outer") as run, run.job(A):
        run_model("nested")
    with telemetry.run("long"):
        contextvars.Context().run(run_model, "unrelated")
    assert telemetry.flush()
    assert [(row["name"], row["parent"], row["track"]) for row in load_slices(path)] == [
        ("infer outer", None, "MainThread"),
        ("a", "infer outer", "MainThread"),
        ("infer nested", "a", "MainThread"),
        ("infer long", None, "MainThread (lane 2)"),
        ("infer unrelated", None, "MainThread"),
    ]


def assert_only_shown_within_parents(slices):
    wrong = [r for r in slices if r["dur"] and r["shown_within"] not in (None, r["parent_span_id"])]
    assert wrong == []


def test_jobs_that_overlap_in_any_way_all_load(configure, path):
    telemetry, generator = configure(chrome_trace=path), random.Random(0)
    for _ in range(200):
        with telemetry.run("m") as run:
            origin, handles = time.monotonic_ns(), [None]
            for _ in range(12):
                start, end = sorted(origin + generator.randrange(12) for _ in range(2))
                handles.append(run.record(A, start, end, parent=generator.choice(handles)))
    assert telemetry.flush()
    slices = load_slices(path)
    assert len(slices) == 200 * 13
    assert_only_shown_within_parents(slices)


def test_a_crowd_of_jobs_and_events_costs_few_searches_and_reuses_its_lanes(
    configure, path, monkeypatch
):
    crowd, searched, place = 300, [], lanes.Lane.place
    monkeypatch.setattr(lanes.Lane, "place", lambda *args: searched.append(1) or place(*args))
    telemetry, event = configure(chrome_trace=path), oi.register_event("wait")

    async def task():
        with run.job(A), event:
            await asyncio.sleep(0)

    async def all_at_once():
        await asyncio.gather(*(task() for _ in range(crowd)))

    for _ in range(2):
        with telemetry.run("m") as run:
            asyncio.run(all_at_once())
    assert telemetry.flush()
    slices = load_slices(path)
    assert len(slices) == 2 * (1 + 2 * crowd)
    assert len({row["track"] for row in slices}) == 2 * crowd
    assert len(searched) <= len(slices) * lanes._MAX_SEARCHED_LANES
    assert_only_shown_within_parents([row for row in slices if row["name"] == "a"])


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_a_killed_process_leaves_a_file_that_loads(tmp_path, name):
    with start_program("exporters/trace_until_killed.py", tmp_path / name) as process:
        for _ in range(3):
            process.stdout.readline()
        if name.endswith(".gz"):
            # A kill inside the write call itself is the next test's case.
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
        process.kill()
    assert len(load_slices(tmp_path / name)) >= 3000


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_a_file_cut_off_in_mid_write_loads(configure, tmp_path, name):
    path = tmp_path / name
    telemetry = configure(chrome_trace=path)
    for _ in range(2):
        with telemetry.run("m") as run:
            for _ in range(999):
                with run.job(A):
                    pass
    assert telemetry.shutdown()
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    if name.endswith(".gz"):
        # Perfetto refuses a cut gzip stream, but takes what gzip saves of it.
        path = path.with_suffix("")
        path.write_text(processes.run("gzip", "-dc", tmp_path / name, check=False).stdout)
    assert 1000 <= len(load_slices(path)) < 2000


def test_a_trace_of_no_runs_loads(configure, path):
    assert configure(chrome_trace=path).shutdown()
    assert load_slices(path) == []


def test_files_rotate_by_size_and_each_loads_alone(configure, tmp_path):
    path = tmp_path / "trace.json.gz"
    telemetry = configure(
        chrome_trace=path, chrome_trace_max_bytes=20_000, chrome_trace_max_files=3
    )
    for number in range(5):
        with telemetry.run(f"m{number}") as run:
            for _ in range(100):
                with run.job(A):
                    pass
    assert telemetry.shutdown()
    files = sorted(tmp_path.iterdir())
    assert [file.name for file in files] == [f"trace.{n}.json.gz" for n in (2, 3, 4)]
    for number, file in enumerate(files, 2):
        slices = load_slices(file)
        assert len(slices) == 101
        assert slices[0]["name"] == f"infer m{number}"
        assert slices[0]["track"] == "MainThread"


def test_a_no_op_provider_still_gives_distinct_ids(configure, path):
    telemetry = configure(chrome_trace=path, tracer_provider=trace.NoOpTracerProvider())
    with telemetry.run("m") as run, run.job(A), telemetry.run("inner"):
        pass
    assert telemetry.flush()
    slices = load_slices(path)
    assert [row["depth"] for row in slices] == [0, 1, 2]
    assert len({row["span_id"] for row in slices}) == 3


def test_a_full_disk_costs_only_what_does_not_fit(path):
    result = run_program("exporters/trace_on_full_disk.py", path)
    assert result.stdout == "False Stats(exported=7, pending=0, dropped=1000)\n"
    assert "cannot write" in result.stderr
    assert len(slices_in(path)) == len(load_slices(path)) == 7


@pytest.fixture
def tracer_and_provider(path):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(oi.ChromeTraceExporter(path)))
    return provider.get_tracer("app"), provider


def test_it_is_an_ordinary_span_exporter(tracer_and_provider, path):
    tracer, provider = tracer_and_provider
    with tracer.start_as_current_span(AWKWARD[0]):
        for _ in range(1000):
            tracer.start_span("step").end()
        with pytest.raises(KeyError), tracer.start_as_current_span("bad", attributes={"n": [1]}):
            raise KeyError("🙂")
    provider.shutdown()
    slices = load_slices(path)
    assert [row["depth"] for row in slices] == [0] + [1] * 1001
    ((status,),) = query(path, ["select string_value from args where key like '%status_code'"])
    assert status == {"string_value": "ERROR"}


@pytest.mark.parametrize("longest", [20, 2000])
def test_the_span_exporter_takes_spans_that_overlap_in_any_order(
    tracer_and_provider, path, longest
):
    (tracer, provider), generator = tracer_and_provider, random.Random(0)
    origin, spans = time.time_ns(), []
    for _ in range(1500):
        start = origin + generator.randrange(3000)
        context = trace.set_span_in_context(generator.choice(spans)[0]) if spans else None
        span = tracer.start_span("s", context, start_time=start)
        spans.append((span, start + generator.randrange(longest)))
    generator.shuffle(spans)
    for span, end in spans:
        span.end(end)
    provider.shutdown()
    slices = load_slices(path)
    assert len(slices) == 1500
    assert_only_shown_within_parents(slices)


def test_spans_too_far_apart_for_one_clock_go_to_separate_files(tracer_and_provider, path):
    tracer, provider = tracer_and_provider
    for days in (0, -1, 400):
        start = time.time_ns() + days * 86_400 * 10**9
        tracer.start_span("s", start_time=start).end(start + 1)
    provider.shutdown()
    durations = [[row["dur"] for row in load_slices(file)] for file in path.parent.iterdir()]
    assert durations == [[1]] * 3


@pytest.mark.parametrize("rotates", [False, True])
def test_another_process_keeps_its_trace_until_it_ends(configure, tmp_path, rotates):
    path = tmp_path / "t.json"

    def write_run(model):
        telemetry = configure(chrome_trace=path)
        infer(telemetry, model=model)
        assert telemetry.flush()

    with start_program("exporters/hold_trace.py", path, 1 if rotates else 10**6) as other:
        other.stdout.readline()
        theirs = traces_in(tmp_path)
        write_run("ours")
        assert traces_in(tmp_path) == {**theirs, "t.pid.json": ["ours"]}
    write_run("later")
    assert traces_in(tmp_path) == {"t.json": ["later"], "t.pid.json": ["ours"]}
