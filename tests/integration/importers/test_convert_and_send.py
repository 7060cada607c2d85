"""What `convert` and `send` make of imported files."""

import asyncio
import gzip
import json
import socket

import pytest

import otel_infer as oi
from otel_infer import analysis
from otel_infer._model.attributes import SIZE_UNKNOWN
from support.perfetto import load_slices
from support.processes import cli, error_line
from support.profiles import JAEGER, ORT_SESSION, ort_runs, otlp, otlp_span, saved
from support.slices import MEMORY_OF_STEP, MEMORY_STEP, calls, event, memory_of, write_trace
from support.spans import named, tree
from support.verdicts import collection, respelt_collection, write_judged_runs, write_verdicts


@pytest.fixture
def own_trace(configure, http, tmp_path):
    """Has a little of everything."""
    telemetry = configure(**http.settings, chrome_trace=tmp_path / "own.json", service_name="s")
    fused = oi.Job(
        '🙂 "x"', "npu", [oi.Operation("A", 1, True), oi.Operation("B", 2)], {"span_id": 1}
    )
    event = oi.register_event("tokenize")

    async def branch():
        with run.job(fused) as span, event:
            event.add(3)
            span.add_event("e", {"k": 1.5})
            await asyncio.sleep(0)

    async def both():
        await asyncio.gather(branch(), branch())

    with telemetry.load("m"):
        pass
    jobs = [oi.CallableJob("a", int), oi.CallableJob("b", lambda zero: 1 / zero, "a", "gpu")]
    with telemetry.run("m") as run, run.job(oi.Job("outer")):
        asyncio.run(both())
        with (
            pytest.raises(ZeroDivisionError),
            oi.ParallelExecutor(telemetry, "inner", jobs) as executor,
        ):
            executor.run()
    assert telemetry.shutdown()
    return tmp_path / "own.json"


def exported_fields(spans):
    return {
        s.span_id: (
            s.name,
            s.trace_id,
            s.parent_id,
            s.start,
            s.end,
            s.attributes,
            s.failed,
            s.message,
            list(s.raw.events),
            [link.span_id for link in s.raw.links],
            s.resource["service.name"],
        )
        for s in spans
    }


def test_perfetto_shows_every_slice_when_a_kernel_outlasts_its_operator(tmp_path):
    events = [
        event("aten::mm", 0, 10, "cpu_op"),
        event("cudaLaunchKernel", 2, 3, "cuda_runtime", correlation=7),
        event("aten::add", 20, 10, "cpu_op"),
        event("sgemm", 22, 50, "kernel", "stream 7", correlation=7, device=0),
    ]
    cli("convert", saved(tmp_path, events), "--to", "chrome", "-o", tmp_path / "out.json")
    assert len(load_slices(tmp_path / "out.json")) == 5


@pytest.mark.parametrize(
    "conversions", [[], ["chrome"], ["otlp-json"], ["chrome", "otlp-json"]], ids=str
)
def test_our_own_trace_survives_a_round_trip(own_trace, http, conversions):
    live, path = exported_fields(http.spans), own_trace
    http.bodies.clear()
    for step, kind in enumerate(conversions):
        path, previous = path.with_name(f"{step}.gz"), path
        assert cli("convert", previous, "--to", kind, "-o", path).stderr == ""
    assert f"Sent {len(live)} spans" in cli("send", path, "--otlp-endpoint", http.endpoint).stdout
    assert exported_fields(http.spans) == live
    if conversions == ["chrome"]:
        slices = [
            [(r["name"], r["dur"], r["track"], r["depth"]) for r in load_slices(p)]
            for p in (own_trace, path)
        ]
        assert slices[0] == slices[1]


def test_other_programs_otlp_lines_keep_their_tree_and_kinds(tmp_path, http):
    lines = [
        otlp(otlp_span("GET", 1, 0, 0, 9), otlp_span("call", 2, 1, 1, 8)),
        otlp(otlp_span("db", 3, 2, 2, 7), service="t"),
    ]
    path = saved(tmp_path, "\r\n".join(map(json.dumps, [*lines, lines[0]])).encode())
    cli("send", path, "--otlp-endpoint", http.endpoint)
    assert tree(http.spans) == ["GET", "  call", "    db"]
    assert {(s.raw.kind, s.trace_id) for s in http.spans} == {(2, "ab" * 16)}


def test_convert_says_when_it_places_a_profile_and_merges_exec_time(tmp_path):
    for _ in range(2):
        result = cli("convert", ORT_SESSION, "--to", "exec-time", "-o", tmp_path / "e.json")
    assert "so it is placed at the present" in result.stderr
    # 23 and 7, twice over.
    assert json.loads((tmp_path / "e.json").read_text())["CPUExecutionProvider"]["Softmax"] == {
        "0": [[64, 13]]
    }


def test_an_output_never_replaces_its_input(tmp_path):
    path = saved(tmp_path, ORT_SESSION.read_bytes())
    (tmp_path / "link").symlink_to(path)
    assert "would replace its input" in error_line(
        "convert", path, "--to", "chrome", "-o", tmp_path / "link"
    )
    assert "would replace its input" in error_line("report", path, "-o", path)
    assert path.read_bytes() == ORT_SESSION.read_bytes()


@pytest.mark.once
def test_send_makes_no_request_of_each_run(tmp_path, http):
    many_models = [event(f"model{n}x", 10 * n + 1, 5) for n in range(200)]
    many_models += [event("job", 10 * n + 2, 1) for n in range(200)]
    taking_turns = [
        otlp(otlp_span("a", n + 1, 0, n, n + 1), service=n % 2 * "s") for n in range(200)
    ]
    for content, spans in ((many_models, 400), (taking_turns, 200)):
        http.bodies.clear()
        cli("send", saved(tmp_path, content), "--otlp-endpoint", http.endpoint)
        assert len(http.spans) == spans
        assert len(http.bodies) < 100


def test_send_fails_if_nothing_listens():
    with socket.socket() as reserved:  # Bound, so that no other test's server can take the port.
        reserved.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        result = cli(
            "send", ORT_SESSION, "--otlp-endpoint", endpoint, "--timeout", 0.3, check=False
        )
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1] == "otel-infer: 7 of 7 spans were not delivered"


def test_convert_and_send_refuse_a_time_before_1970_in_one_line(tmp_path, http):
    path, out = saved(tmp_path, ort_runs((0, 1), (3 * 10**15, 1))), tmp_path / "out"
    assert "before 1970" in error_line("convert", path, "--to", "otlp-json", "-o", out)
    assert "before 1970" in error_line("send", path, "--otlp-endpoint", http.endpoint)
    assert not out.exists()
    assert not http.spans


@pytest.mark.parametrize("kind", ["chrome", "otlp-json"])
def test_an_output_named_gz_in_any_case_is_compressed(tmp_path, kind):
    cli("convert", ORT_SESSION, "--to", kind, "-o", tmp_path / "OUT.GZ")
    assert b"Softmax" in gzip.decompress((tmp_path / "OUT.GZ").read_bytes())


@pytest.mark.once
def test_every_command_takes_a_runs_name(tmp_path, http):
    path = write_trace(tmp_path, calls())
    for command in (
        ["report", path],
        ["explain", path],
        ["diff", path, path],
        ["convert", path, "--to", "chrome", "-o", tmp_path / "out.json"],
    ):
        assert "no slice is named 'other'" in error_line(*command, "--run", "other")
    cli("send", path, "--run", "mm", "--otlp-endpoint", http.endpoint)
    assert [span.name for span in http.spans] == ["infer mm"] * 3


def test_a_conversion_keeps_the_applications_spans(tmp_path):
    result = cli("convert", JAEGER, "--to", "otlp-json", "-o", tmp_path / "o.json")
    assert not result.stderr
    assert (tmp_path / "o.json").read_text().count("GET /embed") == 3


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
def test_verdicts_survive_conversion_in_both_directions(tmp_path, name):
    path = write_judged_runs(tmp_path / name)
    expected = analysis.analyze(path).models[0].timeline
    for kind in ("otlp-json", "chrome"):
        cli("convert", path, "--to", kind, "-o", path := tmp_path / kind)
        assert analysis.analyze(path).models[0].timeline == expected
    assert [found.run.cause for found in expected.runs if found.run.cause] == [
        "first_run",
        "gc",
        "job",
    ]


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
def test_numbers_saved_as_text_are_sent_as_integers(tmp_path, http, name):
    path = write_verdicts(tmp_path / name, [respelt_collection(str)])
    cli("send", path, "--otlp-endpoint", http.endpoint)
    expected = collection()
    assert named(http.spans, "infer m").attributes.items() >= expected.attributes.items()
    assert named(http.spans, "norm").attributes.items() >= expected.marks["norm"].items()


@pytest.mark.parametrize("format", ["chrome", "otlp-json"])
def test_memory_survives_a_conversion(format, tmp_path):
    cli(
        "convert",
        write_trace(tmp_path, MEMORY_STEP),
        "--to",
        format,
        "-o",
        tmp_path / "converted.json",
    )
    assert memory_of(tmp_path / "converted.json") == MEMORY_OF_STEP


def test_converting_to_exec_time_says_which_jobs_have_no_size(tmp_path):
    with oi.configure(chrome_trace=(trace := tmp_path / "t.json")) as telemetry:
        with telemetry.run("m") as run:
            for job in (
                oi.Job("sized", "cpu", [oi.Operation("Add", 8)]),
                oi.Job("plain", "cpu", [oi.Operation("Mul")]),
                oi.Job("dynamic", "cpu", [oi.Operation("Div")], {SIZE_UNKNOWN: True}),
            ):
                with run.job(job):
                    pass
    stderr = cli("convert", trace, "--to", "exec-time", "-o", tmp_path / "e.json").stderr
    assert "their size is unknown: 1" in stderr
    assert "counts as 0: 1" in stderr
