import asyncio
import gzip
import json
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otel_infer as oi
from otel_infer import analysis
from otel_infer._exporters.otlp.as_json import json_lines
from otel_infer._model import attributes as names
from otel_infer._tools.importers import files, json_stream, source
from otel_infer._tools.importers.files import ProfileFile
from support.models import reshape_model
from support.needs import need_module
from support.perfetto import load_slices
from support.processes import DATA, cli, error_line, python
from support.receivers import free_port
from support.spans import tree
from support.traces import write_runs

ORT_SESSION = DATA / "onnxruntime" / "ort_mlp_session.json"
WHILE = DATA / "onert" / "while.chrome.json"
SAMPLES = [
    ORT_SESSION,
    DATA / "onnxruntime" / "ort_loop_if_run.json",
    WHILE,
    DATA / "torch" / "mlp.json",
]


def read(path):
    return list(ProfileFile(path, "m").records())


def outline(records, times=False):
    lines = []
    for record in records:
        lines.append(record.name + " !" * record.run.failed)
        depths = {-1: 0}
        for index, (start, end, parent, _) in enumerate(record.unpacked()):
            job, depths[index] = record.jobs[index], depths[parent] + 1
            failed = index in record.annotations and record.annotations[index].failed
            line = "  " * depths[index] + job.name + " !" * failed
            lines.append(
                (line, start - record.start_ns, end - start, job.backend, job.size)
                if times
                else line
            )
    return lines


def saved(tmp_path, content):
    (tmp_path / "file").write_bytes(
        content if isinstance(content, bytes) else json.dumps(content).encode()
    )
    return tmp_path / "file"


def events_of(path):
    document = json.loads(path.read_bytes())
    return document, document["traceEvents"] if isinstance(document, dict) else document


def test_onnx_runtime_profiles():
    load, first, second = read(ORT_SESSION)
    assert (load.is_load, load.end_ns - load.start_ns) == (True, 967_000)
    assert outline([first], times=True) == [
        "infer m",
        ("  fused fc/MatMulAddFusion", 9000, 79_000, "CPUExecutionProvider", 80),
        ("  sm", 94_000, 23_000, "CPUExecutionProvider", 64),
    ]
    assert abs(second.end_ns + second.wall_offset_ns - time.time_ns()) < 60e9
    assert outline(read(DATA / "onnxruntime" / "ort_failed_run.json")) == [
        "infer m !",
        "  ok",
        "  boom !",
    ]


def test_a_real_profile_of_concurrent_runs(tmp_path):
    onnxruntime = need_module("onnxruntime", "ONNX Runtime")
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "tiny")
    session = onnxruntime.InferenceSession(str(reshape_model(tmp_path / "m.onnx")), options)
    sizes = range(200_000, 200_040)
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda n: session.run(None, {"x": np.ones(n, "f"), "shape": np.array([n])}), sizes
            )
        )
    path = session.end_profiling()
    _, *runs = read(tmp_path / path)
    assert outline(runs) == ["infer m", "  ok", "  boom"] * 40
    assert all(
        run.jobs[0].attributes["infer.output.shapes"]
        in run.jobs[1].attributes["infer.input.shapes"]
        for run in runs
    )
    assert analysis.analyze(path).models[0].name == "tiny"


def test_onerts_while_bodies_nest():
    condition = ["    $1 subg", "      $1 subg @0 Comparison"]
    body = ["    $2 subg", "      $2 subg @0 Add"]
    assert (
        outline(read(WHILE)) == ["infer m", "  @0 While", *(condition + body) * 2, *condition] * 2
    )


@pytest.mark.parametrize(
    ("graph", "job", "kind"),
    [
        (
            ("#0 model $0 subg", "$0 sess, #0 model $0 subg"),
            ("@3 Conv2D", "$0 sess, #0 model $0 subg, acl_cl"),
            "Conv2D",
        ),
        (("Graph", "runtime"), ("$3 Conv2D (+2)", "acl_cl"), "Conv2D+2 more"),
    ],
)
def test_onerts_other_dialects(tmp_path, graph, job, kind):
    halves = [(*graph, "B", "5"), (*job, "B", "5"), (*job, "E", "9"), (*graph, "E", "9")]
    events = [dict(zip(("name", "tid", "ph", "ts"), half, strict=True), pid="0") for half in halves]
    events += [{"name": "maxrss", "ph": "C", "ts": "5", "args": {"value": "1"}}, {}]
    (run,) = read(saved(tmp_path, {"traceEvents": events}))
    assert [(one.operation_type, one.backend) for one in run.jobs] == [(kind, "acl_cl")]


def test_a_torch_trace_keeps_its_clock_and_shapes():
    (run,) = read(DATA / "torch" / "mlp.json")
    base = json.loads((DATA / "torch" / "mlp.json").read_text())["baseTimeNanoseconds"]
    assert run.start_ns + run.wall_offset_ns == base + 7338025544674243
    assert "    aten::addmm" in outline([run])
    assert any("float[2,8]" in job.attributes.get("infer.input.shapes", "") for job in run.jobs)


def test_a_real_torch_profile_has_a_run_for_each_step(tmp_path):
    torch = need_module("torch", "PyTorch")
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], schedule=schedule
    ) as profile:
        for _ in range(4):
            torch.ones(2).relu()
            profile.step()
    profile.export_chrome_trace(str(tmp_path / "t.json"))
    lines = outline(read(tmp_path / "t.json"))
    assert (lines.count("infer m"), lines.count("  aten::relu")) == (3, 3)


@pytest.mark.parametrize(
    "categories", [("cpu_op", "cuda_runtime", "kernel"), ("Operator", "Runtime", "Kernel")]
)
def test_a_gpu_kernel_is_beneath_the_operator_that_launched_it(tmp_path, categories):
    def event(name, category, start, duration, tid=1, **args):
        time = 1_695_835_542_000_000 + start
        return {
            "ph": "X",
            "name": name,
            "cat": categories[category],
            "ts": time,
            "dur": duration,
            "pid": "1",
            "tid": tid,
            "args": args,
        }

    events = [event("aten::mm", 0, 0, 10), event("cudaLaunchKernel", 1, 2, 3, correlation=7)]
    events += [
        event("aten::add", 0, 20, 10),
        event("sgemm", 2, 22, 50, "stream 7", correlation=7, device=0),
    ]
    (run,) = read(saved(tmp_path, {"traceEvents": events}))
    assert outline([run]) == [
        "infer m",
        "  aten::mm",
        "    cudaLaunchKernel",
        "    sgemm",
        "  aten::add",
    ]
    assert (run.wall_offset_ns, run.jobs[2].backend) == (0, "gpu:0")
    assert run.annotations[0].attributes == {"infer.time.kind": "launch"}
    self_times = {
        row.name: row.self_ns for row in analysis.analyze(tmp_path / "file").models[0].jobs
    }
    assert (self_times["aten::mm"], self_times["sgemm"]) == (7000, 50_000)
    cli("convert", tmp_path / "file", "--to", "chrome", "-o", tmp_path / "out.json")
    assert len(load_slices(tmp_path / "out.json")) == 5


def test_another_programs_trace(tmp_path):
    events = [{"ph": "B", "name": "main", "ts": 1}, {"ph": "X", "name": "f", "ts": 2, "dur": 1.5}]
    events += [
        {"ph": "E", "ts": 9},
        {"ph": "b", "name": "later", "ts": 3},
        {"ph": "B", "name": "g", "ts": 10},
    ]
    file = ProfileFile(saved(tmp_path, events))
    assert outline(file.records(), times=True) == ["infer main", ("  f", 1000, 1500, "unknown", 0)]
    assert [warning.partition("left out ")[2] for warning in file.warnings] == [
        "asynchronous or unknown events: 1",
        "slices that never ended: 1",
    ]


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


def essence(spans):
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


@pytest.mark.parametrize("way", [[], ["chrome"], ["otlp-json"], ["chrome", "otlp-json"]], ids=str)
def test_our_own_trace_survives_a_round_trip(own_trace, http, way):
    live, path = essence(http.spans), own_trace
    http.bodies.clear()
    for step, kind in enumerate(way):
        path, previous = path.with_name(f"{step}.gz"), path
        assert cli("convert", previous, "--to", kind, "-o", path).stderr == ""
    assert f"Sent {len(live)} spans" in cli("send", path, "--otlp-endpoint", http.endpoint).stdout
    assert essence(http.spans) == live
    if way == ["chrome"]:
        slices = [
            [(r["name"], r["dur"], r["track"], r["depth"]) for r in load_slices(p)]
            for p in (own_trace, path)
        ]
        assert slices[0] == slices[1]


def test_the_stored_trace_of_format_1_still_opens():
    assert outline(read(DATA / "formats" / "trace-1.json")) == [
        *("load toy", "infer toy", "  scale+relu", "  pool"),
    ]
    assert analysis.analyze(DATA / "formats" / "trace-1.json").models[0].events[0].value == 3


def otlp(*spans, service="s"):
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": service}}]}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": list(spans)}]}]}


def span(name, number, parent, start, end, **attributes):
    return {
        "traceId": "AB" * 16,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "kind": "SPAN_KIND_SERVER",
        "startTimeUnixNano": str(start),
        "endTimeUnixNano": end,
        "attributes": [
            {"key": k.replace("_", "."), "value": {"stringValue": v}} for k, v in attributes.items()
        ],
    }


def test_other_programs_otlp_lines_keep_their_tree_and_kinds(tmp_path, http):
    lines = [
        otlp(span("GET", 1, 0, 0, 9), span("call", 2, 1, 1, 8)),
        otlp(span("db", 3, 2, 2, 7), service="t"),
    ]
    path = saved(tmp_path, "\r\n".join(map(json.dumps, [*lines, lines[0]])).encode())
    cli("send", path, "--otlp-endpoint", http.endpoint)
    assert tree(http.spans) == ["GET", "  call", "    db"]
    assert {(s.raw.kind, s.trace_id) for s in http.spans} == {(2, "ab" * 16)}


def test_a_report_is_of_our_runs_even_if_their_spans_went_by_another_way(tmp_path):
    ours = {"infer_model_name": "m", "infer_operation_type": "Add"}
    path = saved(
        tmp_path, {"result": otlp(span("GET", 1, 0, 0, 9), span("add", 3, 2, 2, 7, **ours))}
    )
    assert [(m.name, m.jobs[0].total_ns) for m in analysis.analyze(path).models] == [("m", 5)]
    assert b"".join(json_lines(read(path))).count(b'"spanId"') == 2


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


def test_send_fails_if_nothing_listens():
    endpoint = f"http://127.0.0.1:{free_port()}"
    result = cli("send", ORT_SESSION, "--otlp-endpoint", endpoint, "--timeout", 0.3, check=False)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (
        2,
        "otel-infer: 7 of 7 spans were not delivered",
    )


@given(
    sample=st.sampled_from(SAMPLES),
    generator=st.randoms(use_true_random=True),
    strings=st.booleans(),
    indent=st.sampled_from([None, 0, 2, "\t"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    compress=st.booleans(),
    chunk=st.sampled_from([2, 61, 4096, 2**20]),
)
def test_a_file_gives_the_same_however_it_was_saved(
    tmp_path, monkeypatch, sample, generator, strings, indent, encoding, compress, chunk
):
    expected = outline(read(sample), times=True)
    document, events = events_of(sample)
    generator.shuffle(events)
    for event in events:
        event.update(
            {k: str(event[k]) for k in ("ts", "dur", "pid", "tid") if strings and k in event}
        )
    content = (
        json.dumps(document, indent=indent, sort_keys=strings)
        .replace("\n", "\r\n")
        .encode(encoding)
    )
    with monkeypatch.context() as patch:
        patch.setattr(source, "_CHUNK_BYTES", chunk)
        assert (
            outline(read(saved(tmp_path, gzip.compress(content) if compress else content)), True)
            == expected
        )


@given(sample=st.sampled_from(SAMPLES), share=st.floats(0.3, 0.95), compress=st.booleans())
def test_a_file_cut_anywhere_gives_its_whole_events_and_their_count(
    tmp_path, sample, share, compress
):
    texts = [json.dumps(event) for event in events_of(sample)[1]]
    content = ("[" + ",".join(texts) + "]").encode()
    cut = int(len(content) * share)
    whole = sum(len(",".join(texts[: n + 1])) + 1 <= cut for n in range(len(texts)))
    packer = zlib.compressobj(wbits=31)
    content = (
        packer.compress(content[:cut]) + packer.flush(zlib.Z_SYNC_FLUSH)
        if compress
        else content[:cut]
    )
    file = ProfileFile(saved(tmp_path, content), "m")
    found = outline(file.records(), times=True)
    assert f"{file.path}: cut off; read the {whole} events that are whole" in file.warnings
    assert found == outline(
        read(saved(tmp_path, f"[{','.join(texts[:whole])}]".encode())), times=True
    )


def test_an_unfinished_run_stays_out_of_a_report(tmp_path):
    content = ORT_SESSION.read_bytes()
    report = analysis.analyze(saved(tmp_path, content[: content.rindex(b"SequentialExecutor")]))
    assert report.models[0].runs.count == 1
    cut_off, left_out = report.warnings
    assert "cut off" in cut_off
    assert left_out.endswith("left out 1 run that may be unfinished")


odd_values = st.sampled_from(
    [None, True, -1, 2**70, 1e300, 0.5, "", "x", "NaN", "1e999999", [], [1], {}, {"a": []}]
)


@settings(max_examples=400)
@given(data=st.data())
def test_any_odd_value_is_read_or_refused_in_one_line(tmp_path, data):
    lines = json.loads(next(json_lines(read(ORT_SESSION))))
    sample = data.draw(st.sampled_from([*SAMPLES, DATA / "formats" / "trace-1.json", None]))
    document = lines if sample is None else json.loads(sample.read_text())
    places, waiting = [], [document]
    while waiting:
        holder = waiting.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            waiting += [holder[key]] * isinstance(holder[key], dict | list)
    for _ in range(3):
        holder, key = places[data.draw(st.integers(0, len(places) - 1))]
        holder[key] = data.draw(odd_values)
    try:
        records = read(saved(tmp_path, document))
        report = analysis.analyze(tmp_path / "file")
    except oi.ProfileError as error:
        refusal = str(error)
    else:
        assert all(json_lines(records))
        assert all(analysis.render(report, kind) for kind in ("table", "json", "csv"))
        return
    assert refusal.startswith(str(tmp_path / "file"))
    assert "\n" not in refusal


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "byte 0: the file is empty"),
        (b"\x08\x08:3", "byte 0: not a Chrome trace, an ONNX Runtime profile or OTLP JSON"),
        (b'{"cpu": {}}', "the top level: not a Chrome trace"),
        (b"[]", "no runs"),
        (b"[1, 2]", "byte 1: element 1 is not an object"),
        (b'[{"ph": "X", "ts": "soon"}]', "event 1: its ts is 'soon', not a number"),
        (b'[{}, {"ph": "X", "ts": []}]', "element 2.ts: Expected"),
        (b'[{}, {"ph": X}, {}]', "byte 12: JSON is malformed"),
        (b'[{}, {"name": "a, "ph": "X"}, {"name": "b", "ph": "X"}]', "byte 19: JSON is malformed"),
        (b'[{"ph": "X", "ts"', "cut off before its first whole event"),
        (b"\x1f\x8b" + b"x" * 20, "broken gzip data"),
        (b'[{"args": ' + b"[" * 100_000, "nested deeper than the limit of 200"),
        (otlp(span("a", 1, 0, 4, 5) | {"status": 2}), "span 1: a field has the wrong type"),
        (
            otlp(span("a", 2, 1, 4, 5, infer_operation_type="A", infer_operation_types="AB")),
            "differ in length",
        ),
        (otlp(span("a", 1, 0, 5, 4)), "span 1: it ends before it starts"),
        (otlp(span("a", 1, 2, 4, 4), span("b", 2, 1, 4, 4)), "some spans are their own ancestors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_gets_the_file_the_place_and_the_cause(tmp_path, content, said):
    with pytest.raises(oi.ProfileError) as caught:
        analysis.analyze(saved(tmp_path, content))
    assert str(caught.value).startswith(f"{tmp_path / 'file'}: ")
    assert said in str(caught.value)


def test_a_gzip_bomb_is_refused_long_before_its_end(tmp_path):
    bomb = gzip.compress(b"[") + gzip.compress(b" " * 2**24) * 600
    with pytest.raises(oi.ProfileError, match=r"byte 3\d{7}: expands over 400 times"):
        read(saved(tmp_path, bomb))


@pytest.mark.parametrize(
    ("module", "limit"), [(source, "MAX_BYTES"), (json_stream, "MAX_ELEMENT_BYTES")]
)
def test_sizes_are_limited(tmp_path, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 2**20)
    with pytest.raises(oi.ProfileError, match="the limit of"):
        read(saved(tmp_path, [{"name": "x" * 2**23}]))


def test_a_cut_in_any_format_keeps_the_whole_runs_whole(tmp_path):
    content = write_runs(tmp_path / "t.json", [{"a": 5, "b": 5}] * 10).read_bytes()
    (model,) = analysis.analyze(saved(tmp_path, content[:-20])).models
    assert (model.runs.count, model.runs.p99_ns) == (9, 12_000)
    content = json.dumps(otlp(*(span("s", n, 0, 0, 1, k="v") for n in range(1, 11)))).encode()
    assert len(read(saved(tmp_path, content[:-20]))) == 9


def test_a_stray_name_does_not_decide_the_format(tmp_path):
    runs = write_runs(tmp_path / "t.json", [{"a": 5}] * 2, "model_run")
    assert outline(read(runs)) == ["infer m", "  a"] * 2
    document, events = events_of(WHILE)
    events.append({"ph": "X", "name": "foreign", "ts": 1, "dur": 1})
    assert outline(read(saved(tmp_path, document))) == outline(read(WHILE))


def test_operators_beside_steps_are_kept_under_an_annotation_and_diff_takes_them(tmp_path):
    slices = [
        ("loop", 0, 100),
        ("aten::ones", 1, 2),
        ("ProfilerStep#1", 10, 20),
        ("aten::mm", 11, 5),
    ]
    events = [
        {"ph": "X", "cat": "cpu_op", "name": n, "ts": ts, "dur": dur} for n, ts, dur in slices
    ]
    assert outline(read(saved(tmp_path, events))) == [
        "infer m (outside any step)",
        "  aten::ones",
        "infer m",
        "  aten::mm",
    ]
    (tmp_path / "other").write_text(json.dumps(events))
    assert len(analysis.compare(tmp_path / "file", tmp_path / "other").models) == 2


def test_deep_and_non_finite_arguments_convert(tmp_path):
    deep = json.loads("[" * 150 + "]" * 150)
    events = [
        {"ph": "X", "name": "NaN", "ts": 1, "dur": 1, "args": {"deep": deep, "x": float("-inf")}}
    ]
    (line,) = json_lines(read(saved(tmp_path, events)))
    assert b'"-Infinity"' in line
    assert b'"name":"NaN"' in line


def test_a_negative_duration_from_onnx_runtime_is_refused(tmp_path):
    with pytest.raises(oi.ProfileError, match="negative duration"):
        read(saved(tmp_path, ORT_SESSION.read_bytes().replace(b'"dur" :33', b'"dur" :-1')))


DEEP_PLACES = {
    "arguments": b'[{"ph": "X", "ts": 1, "args": {"a": "]\\\\", "b": "\\"]", "c": %b}}]',
    "an unknown field": b'[{"ph": "X", "ts": 1, "other": %b}, {"ph": "X", "ts": 2}]',
    "a header": b'{"other": %b, "traceEvents": [{"ph": "X", "ts": 1}]}',
    "ONNX Runtime": b'[{"cat": "Session", "name": "model_run", "args": {"other": %b}}]',
    "OTLP": json.dumps(otlp(span("a", 1, 0, 0, 1) | {"other": "@"}))
    .encode()
    .replace(b'"@"', b"%b"),
}


@pytest.mark.parametrize("place", DEEP_PLACES)
def test_nesting_has_one_limit_wherever_it_is(tmp_path, place):
    def nested(levels):
        return saved(tmp_path, DEEP_PLACES[place] % (b"[" * levels + b"]" * levels))

    assert len(read(nested(194))) == 1
    for levels in (201, 985):
        with pytest.raises(oi.ProfileError, match="nested deeper than the limit of 200"):
            read(nested(levels))


def test_nesting_cannot_overflow_the_stack_under_a_raised_recursion_limit(tmp_path):
    path = saved(tmp_path, DEEP_PLACES["arguments"] % (b"[" * 400_000 + b"]" * 400_000))
    code = """
        import sys
        from otel_infer import analysis
        sys.setrecursionlimit(10**6)
        analysis.analyze(sys.argv[1])
    """
    assert "nested deeper than the limit of 200" in python(code, path, check=False).stderr


def test_brackets_within_names_are_not_nesting(tmp_path):
    name = '\\"[{' * 300
    (run,) = read(saved(tmp_path, [{"ph": "X", "name": name, "ts": 1}]))
    assert run.jobs[0].name == name


def test_each_of_many_json_lines_is_decoded_once(tmp_path, monkeypatch):
    lines = [json.dumps(otlp(span("a", n, 0, 0, 1))) for n in range(1, 501)]
    path, sizes, decode = saved(tmp_path, "\n".join(lines).encode()), [], files.decode_objects
    monkeypatch.setattr(
        files, "decode_objects", lambda text: sizes.append(len(text)) or decode(text)
    )
    assert len(read(path)) == 500
    assert sum(sizes) < 4 * path.stat().st_size


def test_a_compressed_trace_whose_writer_was_killed_at_any_byte_keeps_its_runs(configure, tmp_path):
    path, states = tmp_path / "t.json.gz", []
    telemetry = configure(chrome_trace=path)
    for _ in range(3):
        with telemetry.run("m") as run, run.job(oi.Job("a")):
            pass
        assert telemetry.flush()
        states.append(path.read_bytes())
    before, after = states[1:]
    for written in range(before.rindex(b"\x1f\x8b\x08"), len(after) + 1):
        # A write begins over the end that the last one left.
        lines = outline(read(saved(tmp_path, after[:written] + before[written:])))
        assert lines[:4] == ["infer m", "  a"] * 2
    assert len(lines) == 6
    torn = saved(tmp_path, after[: len(before) - 6] + before[-6:])
    assert "cut off" in cli("convert", torn, "--to", "chrome", "-o", tmp_path / "out").stderr
    assert outline(read(tmp_path / "out")) == ["infer m", "  a"] * 2


@pytest.mark.parametrize("kind", ["chrome", "otlp"])
def test_the_run_that_a_cut_fell_in_is_the_one_left_out(configure, tmp_path, kind):
    with configure(chrome_trace=tmp_path / "t.json") as telemetry, telemetry.run("outer") as run:
        with run.job(oi.Job("first")), telemetry.run("inner"):
            pass
        with run.job(oi.Job("lost")):
            pass
    content = (tmp_path / "t.json").read_bytes()
    if kind == "otlp":
        content = b"".join(json_lines(reversed(read(tmp_path / "t.json"))))
    report = analysis.analyze(saved(tmp_path, content[: content.index(b"lost")]))
    assert [model.name for model in report.models] == ["inner"]


def own_events(**changes):
    """Format 1's sample, with the last job's arguments changed."""
    events = json.loads((DATA / "formats" / "trace-1.json").read_text())
    [event for event in events if event.get("cat") == "job"][-1]["args"].update(changes)
    return events


def ort_runs(*times):
    return [{"cat": "Session", "name": "model_run", "ts": ts, "dur": dur} for ts, dur in times]


def chrome_with_base(base):
    return {"baseTimeNanoseconds": base, "traceEvents": [{"ph": "X", "ts": -3 * 10**15}]}


LATE_LAUNCH = [
    {"ph": "X", "cat": "cuda_runtime", "ts": 17 * 10**14, "dur": 1, "args": {"correlation": 1}},
    {"ph": "X", "cat": "cpu_op", "ts": 17 * 10**14, "dur": 2},
    {"ph": "X", "cat": "kernel", "name": "gemm", "ts": -5, "dur": 1, "args": {"correlation": 1}},
]
BEFORE_1970 = {"otel.events": [{"name": "e", "time_unix_ns": "-1", "attributes": {}}]}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (ort_runs((0, 2**64)), "ts or dur is out of range"),
        (ort_runs((-(2**63), 1)), "ts or dur is out of range"),
        (ort_runs((0, 1), (3 * 10**15, 1)), "a time of 'infer m' is out of range"),
        (LATE_LAUNCH, "a time of 'gemm' is out of range"),
        (chrome_with_base(10**19), "a time of 'infer m' is out of range"),
        (chrome_with_base("n/a"), "baseTimeNanoseconds is 'n/a', not a whole number"),
        ([{"ph": "X", "ts": 2**64}], "event 1: its ts is out of range"),
        ([{"ph": "X", "ts": None}], "event 1: it has no ts"),
        (own_events(**BEFORE_1970), "time_unix_ns is out of range"),
        (own_events(**{"infer.operation.size": "big"}), "size is 'big', not a whole number"),
        (own_events(**{names.DEVICE_NS: -1}), f"{names.DEVICE_NS} is out of range"),
        (own_events(span_id="xyz"), "'xyz' is not an id"),
        (otlp(span("a", 1, 0, -1, 4)), "span 1: startTimeUnixNano is out of range"),
        (otlp(span("a", 1, 0, 1, 2**64)), "span 1: endTimeUnixNano is out of range"),
        (otlp(span("a", 1, 0, "n/a", 4)), "startTimeUnixNano is 'n/a', not a whole number"),
        (otlp(span("a", 1, 0, 0, 17 * 10**17)), "span 1: it has no startTimeUnixNano"),
        (otlp(span("a", 1, 0, 1, 2) | {"kind": "odd"}), "'odd' is none of UNSPECIFIED"),
        (otlp(span("a", 1, 0, 1, 2) | {"spanId": 7}), "'7' is not an id of 8 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_number_that_cannot_be_exported_is_refused_by_name(tmp_path, content, said):
    with pytest.raises(oi.ProfileError) as caught:
        read(saved(tmp_path, content))
    assert said in str(caught.value)


def test_convert_and_send_refuse_a_time_before_1970_in_one_line(tmp_path, http):
    path, out = saved(tmp_path, ort_runs((0, 1), (3 * 10**15, 1))), tmp_path / "out"
    assert "before 1970" in error_line("convert", path, "--to", "otlp-json", "-o", out)
    assert "before 1970" in error_line("send", path, "--otlp-endpoint", http.endpoint)
    assert not out.exists()
    assert not http.spans


def test_a_device_time_saved_as_text_is_a_number(tmp_path):
    run = read(saved(tmp_path, own_events(**{names.DEVICE_NS: "5000"})))[-1]
    assert run.annotations[1].attributes[names.DEVICE_NS] == 5000


def torch_events(*slices):
    keys = ("name", "ts", "dur", "pid")
    return [dict(zip(keys, one, strict=True), ph="X", cat="cpu_op") for one in slices]


def test_the_overlapping_steps_of_two_processes_are_a_run_each(tmp_path):
    events = torch_events(
        *(("ProfilerStep#1", 0, 20, 1), ("aten::mm", 1, 5, 1)),
        *(("ProfilerStep#1", 10, 20, 2), ("aten::add", 11, 5, 2)),
    )
    assert outline(read(saved(tmp_path, events))) == [
        *("infer m", "  aten::mm", "infer m", "  aten::add"),
    ]


def test_an_operator_that_ends_as_a_step_begins_is_kept(tmp_path):
    events = torch_events(("aten::ones", 5, 5, 1), ("ProfilerStep#1", 10, 20, 1))
    assert outline(read(saved(tmp_path, events))) == [
        *("infer m (outside any step)", "  aten::ones", "infer m"),
    ]


def test_otlp_lines_gathered_into_an_array_are_read(tmp_path):
    requests = [otlp(span("GET", 1, 0, 0, 9)), otlp(span("call", 2, 1, 1, 8))]
    assert outline(read(saved(tmp_path, requests))) == ["GET", "  call"]


@pytest.mark.parametrize("kind", ["chrome", "otlp-json"])
def test_an_output_named_gz_in_any_case_is_compressed(tmp_path, kind):
    cli("convert", ORT_SESSION, "--to", kind, "-o", tmp_path / "OUT.GZ")
    assert b"Softmax" in gzip.decompress((tmp_path / "OUT.GZ").read_bytes())


def test_a_link_keeps_its_trace_state(tmp_path):
    ids = {"traceId": "1" * 32, "spanId": "2" * 16}
    link = {**ids, "traceState": "vendor=1"}
    span = {**ids, "name": "a", "startTimeUnixNano": "1", "endTimeUnixNano": "2", "links": [link]}
    document = {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}
    (tmp_path / "in.json").write_text(json.dumps(document))
    cli("convert", tmp_path / "in.json", "--to", "otlp-json", "-o", tmp_path / "out.json")
    assert '"vendor=1"' in (tmp_path / "out.json").read_text()
