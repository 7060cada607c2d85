"""Jaeger's and Tempo's downloads, the console's output, Triton's trace, and profilers' folders."""

import base64
import gzip
import io
import json
import os
import zipfile

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import (
    Link,
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    TraceState,
    set_span_in_context,
)

import otel_infer as oi
from otel_infer import analysis
from otel_infer._tools.importers import json_stream, source
from otel_infer._tools.importers.files import ProfileFile
from support import verdicts
from support.processes import DATA, cli, error_line

JAEGER = DATA / "spans" / "jaeger_download.json"
NOW = 1_790_000_000 * 10**9 + 123_000


@pytest.fixture
def save(tmp_path):
    def write(content, name="file"):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def read(path, **options):
    file = ProfileFile(path, **options)
    records = list(file.records())
    return records, [warning.removeprefix(f"{path}: ") for warning in file.warnings]


def outline(record):
    """Each job's path, with its start and end from the run's start."""
    paths, found = {-1: ()}, {}
    for index, (start, end, parent, _) in enumerate(record.unpacked()):
        paths[index] = (*paths[parent], record.jobs[index].name)
        found[" > ".join(paths[index])] = (start - record.start_ns, end - record.start_ns)
    return found


def refusal(path, **options):
    with pytest.raises(oi.ProfileError) as caught:
        read(path, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def otlp_span(name, number, parent, start, end, now=NOW, **attributes):
    return {
        "traceId": "ab" * 16,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "startTimeUnixNano": str(now + start),
        "endTimeUnixNano": str(now + end),
        "attributes": [
            {"key": key.replace("_", "."), "value": {"stringValue": value}}
            for key, value in attributes.items()
        ],
    }


def otlp(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def jaeger_span(name, number, parent, start, duration, tags=(), **fields):
    references = [{"refType": "CHILD_OF", "traceID": "abc", "spanID": f"{parent:x}"}]
    return {
        "traceID": "abc",
        "spanID": f"{number:x}",
        "operationName": name,
        "references": references if parent else [],
        "startTime": NOW // 1000 + start,
        "duration": duration,
        "tags": [{"key": key, "type": kind, "value": value} for key, kind, value in tags],
        "logs": None,
        "processID": "p1",
        **fields,
    }


def jaeger_trace(*spans):
    return {"traceID": "abc", "spans": list(spans), "processes": {"p1": {"serviceName": "s"}}}


MODEL = ("infer.model.name", "string", "m")
JOB = (MODEL, ("infer.operation.type", "string", "Add"))


class TestJaeger:
    @pytest.mark.parametrize(
        "form",
        [
            json.dumps,
            lambda whole: json.dumps(whole, indent=2, sort_keys=True),
            lambda whole: json.dumps({"data": [dict(reversed(t.items())) for t in whole["data"]]}),
            lambda whole: json.dumps(whole["data"]),
            lambda whole: "\n".join(map(json.dumps, whole["data"])),
            lambda whole: "\n".join(json.dumps({"data": [one]}) for one in whole["data"]),
            lambda whole: json.dumps([{"data": [one]} for one in whole["data"]]),
        ],
        ids=["download", "sorted", "reversed", "traces", "lines", "joined", "slurped"],
    )
    def test_a_download(self, form, save):
        report = analysis.analyze(save(form(json.loads(JAEGER.read_bytes()))))
        ((model,), (warning,)) = report.models, report.warnings
        assert (model.name, model.run_durations_ns) == ("minilm", [2_000_000] * 3)
        assert [(job.name, job.mean_ns) for job in model.jobs] == [("dense", 1_500_000)]
        assert warning.endswith("neither runs nor jobs, such as 'GET /embed': 3")

    def test_a_conversion_keeps_the_applications_spans(self, tmp_path):
        result = cli("convert", JAEGER, "--to", "otlp-json", "-o", tmp_path / "o.json")
        assert not result.stderr
        assert (tmp_path / "o.json").read_text().count("GET /embed") == 3

    def test_tags_become_what_they_were(self, save):
        run = jaeger_span(
            "infer m", 1, 0, 0, 9,
            [
                MODEL,
                ("big", "int64", str(2**60 + 1)),
                ("raw", "binary", "AAE="),
                ("text", "string", "[1]"),
                ("infer.jobs.skipped", "string", '["a"]'),
                ("error", "bool", True),
                ("otel.status_description", "string", "no"),
                ("span.kind", "string", "server"),
                ("otel.scope.name", "string", "otel_infer"),
                ("w3c.tracestate", "string", "a=b"),
            ],
            references=[{"refType": "FOLLOWS_FROM", "traceID": "abc", "spanID": "f"}],
            logs=[{"timestamp": 5, "fields": [{"key": "event", "type": "string", "value": "e"}]}],
        )  # fmt: skip
        arrays = [
            ("infer.operation.types", "string", '["Conv","Relu"]'),
            ("infer.operation.sizes", "string", "[4,8]"),
        ]
        job = jaeger_span("fused", 2, 1, 1, 2, [*JOB, *arrays])
        (record,), _ = read(save(jaeger_trace(run, job)))
        own = record.run
        assert own.attributes.pop("infer.jobs.skipped") == ["a"]
        assert own.attributes == {MODEL[0]: "m", "big": 2**60 + 1, "raw": b"\0\1", "text": "[1]"}
        assert (own.failed, own.status.description, own.kind) == (True, "no", 2)
        assert (record.parent, [link.context.span_id for link in own.links]) == (None, [15])
        assert [(event.name, event.time_unix_ns) for event in own.events] == [("e", 5000)]
        assert dict(record.span_context.trace_state) == {"a": "b"}
        assert (record.jobs[0].operation_type, record.jobs[0].size) == ("Conv+Relu", 12)

    def test_rounding_moves_no_job_out_of_its_parent_but_device_work_keeps_its_times(self, save):
        spans = [
            jaeger_span("infer m", 1, 0, 0, 9, [MODEL]),
            jaeger_span("outer", 2, 1, 1, 9, JOB),
            jaeger_span("inner", 3, 2, 2, 8, JOB),
            jaeger_span("instant", 4, 2, 10, 0, JOB),
            jaeger_span("kernel", 5, 1, 3, 7, [*JOB, ("infer.time.kind", "string", "device")]),
        ]
        (record,), _ = read(save(jaeger_trace(*spans)))
        assert outline(record) == {
            "outer": (1000, 9000),
            "outer > inner": (2000, 9000),
            "outer > instant": (9000, 9000),
            "kernel": (3000, 10_000),
        }

    def test_a_cut_costs_only_the_trace_that_it_fell_in(self, save):
        report = analysis.analyze(save(JAEGER.read_bytes()[:-400]))
        assert report.models[0].runs.count == 2
        assert "cut off; read the 6 events" in report.warnings[0]

    def test_what_jaeger_could_not_find_is_told(self, save):
        errors = {"errors": [{"code": 404, "msg": "trace not found"}]}
        assert "Jaeger answered: trace not found" in refusal(save({"data": None, **errors}))
        partly = {"data": [jaeger_trace(jaeger_span("a", 1, 0, 0, 1))], **errors}
        assert read(save(partly))[1] == ["Jaeger also answered: trace not found"]
        assert error_line("report", save({"data": [], "total": 0})).endswith("no runs")

    @pytest.mark.parametrize(
        ("fields", "said"),
        [
            ({"duration": -1}, "duration is out of range"),
            ({"startTime": "soon"}, "its startTime is 'soon', not a number"),
            ({"spanID": "xyz"}, "'xyz' is not an id of 8 bytes"),
            ({"processID": "p9"}, "'p9' is missing"),
            ({"logs": 3}, "a field has the wrong type"),
        ],
    )
    def test_a_bad_span_is_named(self, fields, said, save):
        spans = [jaeger_span("a", 1, 0, 0, 1), jaeger_span("b", 2, 0, 0, 1) | fields]
        assert f"span 2: {said}" in refusal(save({"data": [jaeger_trace(*spans)]}))


class TestTempo:
    @pytest.fixture
    def local(self, tmp_path):
        runs = [*(verdicts.ordinary() for _ in range(5)), verdicts.collection()]
        return verdicts.write(tmp_path / "local.jsonl", runs)

    @staticmethod
    def spans_of(path):
        lines = map(json.loads, path.read_text().splitlines())
        scopes = [s for line in lines for r in line["resourceSpans"] for s in r["scopeSpans"]]
        return [span for scope in scopes for span in scope["spans"]]

    def test_the_api_gives_base64_and_says_when_a_trace_is_partial(self, local, save):
        spans = self.spans_of(local)
        for span in spans:
            for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
                span[key] = base64.b64encode(bytes.fromhex(span[key])).decode()
        first = {"batches": otlp(*spans)["resourceSpans"]}
        assert analysis.analyze(save(first)) == analysis.analyze(local)
        report = analysis.analyze(save({"trace": otlp(*spans), "status": "PARTIAL"}))
        assert report.models == analysis.analyze(local).models
        assert "only part of the trace" in report.warnings[0]

    def test_grafana_passes_times_through_floats(self, local, save):
        spans = self.spans_of(local)
        for span in spans:
            start, end = int(span["startTimeUnixNano"]), int(span["endTimeUnixNano"])
            span["startTimeUnixNano"] = start / 1e6 * 1e6
            span["endTimeUnixNano"] = (start / 1e6 + (end - start) / 1e6) * 1e6
            span["attributes"].append({"key": "unset", "value": {"stringValue": None}})
            span["links"] = [{"traceId": "abc", "spanId": "00000000000000ff"}]
        path = save({"batches": [{"instrumentationLibrarySpans": [{"spans": spans}]}]})
        got, wanted = analysis.explain(path), analysis.explain(local)
        assert (got.run.trace_id, got.run.cause) == (wanted.run.trace_id, "gc")
        assert {job.name: job.self_ns for job in got.jobs} == pytest.approx(
            {job.name: job.self_ns for job in wanted.jobs}, abs=1500
        )
        for record in read(path)[0]:
            assert max(entry[1] for entry in record.unpacked()) <= record.end_ns
            assert record.run.attributes["unset"] is None

    def test_jobs_that_lost_their_parents_are_no_runs(self, local, save):
        spans = [span | {"parentSpanId": ""} for span in self.spans_of(local)]
        records, warnings = read(save(otlp(*spans)))
        assert (len(records), warnings) == (6, ["left out job spans that name no parent: 18"])


class TestConsole:
    @pytest.fixture
    def printing(self):
        out, provider = io.StringIO(), TracerProvider(resource=Resource({"service.name": "s"}))
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=out)))
        return out, provider

    @pytest.fixture
    def text(self, printing):
        out, provider = printing
        tracer = provider.get_tracer("t")
        for _ in range(3):
            with tracer.start_as_current_span("requête"), tracer.start_as_current_span("work"):
                out.write('INFO {"name": "log", "level": 1} {"name": oops\n')
        return out.getvalue()

    def test_our_runs_read_as_from_our_own_trace(self, printing, configure, tmp_path, save):
        out, provider = printing
        telemetry = configure(
            tracer_provider=provider, chrome_trace=tmp_path / "t.json", detail=oi.Detail()
        )
        fused = oi.Job("fused", operations=[oi.Operation("Conv", 4), oi.Operation("Relu", 8)])
        for _ in range(3):
            with telemetry.run("m") as run, run.job(oi.Job("block")), run.job(fused):
                print("hello", file=out)
        assert telemetry.flush()
        printed, warnings = read(save(out.getvalue()))
        assert (len(printed), warnings) == (3, [])
        for got, wanted in zip(printed, read(tmp_path / "t.json")[0], strict=True):
            assert got.span_context.span_id == wanted.span_context.span_id
            assert [job.operations for job in got.jobs] == [job.operations for job in wanted.jobs]
            assert outline(got) == {
                path: pytest.approx(times, abs=1300) for path, times in outline(wanted).items()
            }

    def test_all_that_a_span_says_is_kept(self, printing, save):
        out, provider = printing
        caller = SpanContext(7, 8, True, TraceFlags(1), TraceState([("a", "b"), ("c", "d")]))
        span = provider.get_tracer("t").start_span(
            "s",
            set_span_in_context(NonRecordingSpan(caller)),
            SpanKind.SERVER,
            {"n": 2**60, "x": float("inf")},
            [Link(caller, {"k": 1})],
            NOW,
        )
        span.add_event("e", {"v": True}, NOW + 1000)
        span.set_status(StatusCode.ERROR, "no")
        span.end(NOW + 5000)
        (record,), _ = read(save(out.getvalue()))
        own = record.run
        assert (record.start_ns, record.end_ns, record.parent.span_id) == (NOW, NOW + 5000, 8)
        assert (own.attributes["n"], own.attributes["x"], own.kind) == (2**60, float("inf"), 2)
        assert (own.failed, own.status.description) == (True, "no")
        assert [(e.name, e.time_unix_ns, e.attributes) for e in own.events] == [
            ("e", NOW + 1000, {"v": True})
        ]
        assert [(link.context.span_id, dict(link.attributes)) for link in own.links] == [
            (8, {"k": 1})
        ]
        assert record.span_context.trace_state == caller.trace_state
        assert record.resource.attributes["service.name"] == "s"

    @pytest.mark.parametrize("chunk", [601, 777, 1024, 2**20])
    def test_other_output_is_passed_over(self, chunk, text, save, monkeypatch):
        monkeypatch.setattr(source, "_CHUNK_BYTES", chunk)
        records, warnings = read(save(text * 4))
        assert [(r.model, list(outline(r))) for r in records] == [("requête", ["work"])] * 3
        assert warnings == []

    def test_a_span_that_other_output_broke_up_is_counted(self, text, save):
        records, warnings = read(save(text.replace('"status"', 'oops\n"status"', 1)))
        assert [len(record.jobs) for record in records] == [0, 1, 1]
        assert warnings == ["left out spans that other output broke up: 1"]

    @pytest.mark.parametrize("lost", [2, 50, 300])
    def test_a_cut(self, lost, text, save):
        assert read(save(text[:-lost]))[1] == ["cut off; read the 5 events that are whole"]

    def test_a_prefix_on_each_line_is_named(self, text, save):
        assert "remove any prefix" in refusal(save(text.replace("\n", "\napp-1 | ")))

    def test_the_limits_hold(self, text, save, monkeypatch):
        assert "nested deeper" in refusal(save(text + '{"name": ' + "[" * 10**6))
        monkeypatch.setattr(json_stream, "MAX_ELEMENT_BYTES", 2**20)
        assert "limit of 1 MiB" in refusal(save(text + '{"name": "' + "a" * 2**23))


class TestOtherProgramsSpans:
    @pytest.mark.parametrize(
        ("now", "start", "end", "is_child"),
        [
            (NOW, 5000, 9_000_001, True),
            (NOW, -1, 9_001_000, True),
            (NOW, 5000, 9_001_001, False),
            (NOW - 123_000, 1_000_000, 9_700_000, True),
            (NOW - 123_000, 1_000_000, 10_000_001, False),
        ],
    )
    def test_a_child_may_be_one_rounding_step_out(self, now, start, end, is_child, save):
        spans = otlp_span("a", 1, 0, 0, 9_000_000, now), otlp_span("b", 2, 1, start, end, now)
        records, _ = read(save(otlp(*spans)))
        inside = [{"b": (max(start, 0), 9_000_000)}]
        assert list(map(outline, records)) == (inside if is_child else [{}, {}])

    @pytest.fixture
    def path(self, save):
        return save(
            otlp(
                otlp_span("GET", 1, 0, 0, 9000),
                otlp_span("predict", 2, 1, 1000, 3000),
                otlp_span("encode", 3, 2, 1500, 2500),
                otlp_span("predict", 4, 3, 1600, 1700),
                otlp_span("predict", 5, 1, 4000, 8000),
                otlp_span("db", 6, 1, 8000, 8500),
            )
        )

    def test_run_says_which_spans_are_runs(self, path):
        records, warnings = read(path, run="predict")
        runs = [record for record in records if record.model]
        assert [list(outline(run)) for run in runs] == [["encode", "encode > predict"], []]
        assert {run.run.attributes["infer.run.rule"] for run in runs} == {"each span named predict"}
        assert warnings == ["left out spans that are neither runs nor jobs, such as 'GET', 'db': 2"]
        assert [record.model for record in read(path)[0]] == ["GET"]

    def test_a_run_that_matches_nothing_gets_likely_names(self, path):
        assert "no span is named 'predcit'; try 'predict', 'GET'" in refusal(path, run="predcit")

    def test_run_does_not_apply_to_our_spans(self):
        records, warnings = read(JAEGER, run="GET /embed")
        assert [record.model for record in records if record.model] == ["minilm"] * 3
        assert warnings[0].startswith("--run is ignored")

    def test_different_spans_with_the_same_ids_are_counted(self, save):
        first, second = otlp_span("a", 1, 0, 0, 5), otlp_span("a", 1, 0, 7, 9)
        assert read(save(otlp(first, first)))[1] == []
        assert read(save(otlp(first, second)))[1] == [
            "left out spans whose ids a different span has too: 1"
        ]


def request(number, model, parent=0, **moments):
    about = {"id": number, "model_name": model, "model_version": 1}
    stamps = [
        {"id": number, "timestamps": [{"name": name, "ns": 10**12 + ns}]}
        for name, ns in moments.items()
    ]
    return [*stamps[:1], about | ({"parent_id": parent} if parent else {}), *stamps[1:]]


def computing(start):
    steps = ("REQUEST_START", "QUEUE_START", "COMPUTE_START", "COMPUTE_INPUT_END")
    steps += ("COMPUTE_OUTPUT_START", "COMPUTE_END", "REQUEST_END")
    return {name: start + ns for name, ns in zip(steps, (0, 1, 11, 13, 43, 47, 48), strict=True)}


class TestTriton:
    def test_a_request_is_a_run_of_its_phases(self, save):
        http = {"HTTP_RECV_START": 0, "HTTP_RECV_END": 8, "HTTP_SEND_START": 55}
        entries = request(1, "m", **http, **computing(10), HTTP_SEND_END=70)
        tensor = {"name": "ids", "data": "1,2", "shape": "1,2", "dtype": "INT32"}
        entries.append({"id": 1, "activity": "TENSOR_QUEUE_INPUT", "tensor": tensor})
        (record,), warnings = read(save(entries))
        assert (record.model, record.end_ns - record.start_ns, warnings) == ("m", 70, [])
        assert record.run.attributes["infer.input.shapes"] == "ids[1,2]"
        assert outline(record) == {
            "receive": (0, 8),
            "queue": (11, 21),
            "compute": (21, 57),
            "compute > compute input": (21, 23),
            "compute > compute infer": (23, 53),
            "compute > compute output": (53, 57),
            "send": (57, 70),
        }

    def test_waiting_for_a_request_is_no_part_of_it(self, save):
        grpc = {"GRPC_WAITREAD_START": -(10**10), "GRPC_WAITREAD_END": 0}
        entries = request(1, "m", **grpc, **computing(2), GRPC_SEND_START=51, GRPC_SEND_END=60)
        assert analysis.analyze(save(entries)).models[0].run_durations_ns == [60]

    def test_the_first_releases_words(self, save):
        stamps = [
            {"name": name.lower().replace("request", "request handler").replace("_", " "), "ns": ns}
            for name, ns in computing(0).items()
        ]
        entry = {"model_name": "m", "model_version": -1, "id": 1, "timestamps": stamps}
        assert outline(read(save([entry]))[0][0])["queue"] == (1, 11)

    def test_an_ensembles_steps_are_its_jobs(self, save):
        entries = request(3, "b", 1, **computing(6)) + request(2, "a", 1, **computing(5))
        entries += request(1, "pipeline", REQUEST_START=0, QUEUE_START=1, REQUEST_END=60)
        (record,), warnings = read(save(entries))
        found = outline(record)
        assert (record.model, warnings) == ("pipeline", [])
        assert (found["a"], found["b"], found["b > b/queue"]) == ((5, 53), (6, 54), (7, 17))

    def test_a_scripts_call_is_within_its_compute(self, save):
        entries = request(1, "script", **computing(0), FETCH_START=14, FETCH_END=16)
        entries += request(2, "inner", 1, REQUEST_START=20, REQUEST_END=30)
        found = outline(read(save(entries))[0][0])
        assert found["compute > compute infer > fetch"] == (14, 16)
        assert found["compute > compute infer > inner"] == (20, 30)

    def test_what_is_not_used_is_counted(self, save):
        entries = request(1, "m", **computing(0), MARK=5) + request(2, "m", REQUEST_START=0)
        entries.append({"id": 3, "timestamps": [{"name": "HTTP_RECV_START", "ns": 1}]})
        assert read(save(entries), run="queue")[1] == [
            "--run is ignored: in Triton's trace, each request is a run",
            "left out MARK timestamps that bound no phase: 1",
            "left out requests that reached no model: 1",
            "left out requests without REQUEST_START and REQUEST_END: 1",
        ]

    def test_if_no_request_can_be_used_the_error_says_why(self, save):
        assert "no runs; left out requests without" in refusal(save(request(1, "m", MARK=0)))

    def test_the_file_of_a_server_that_still_runs_has_no_end(self, save):
        entries = [one for n in range(3) for one in request(n + 1, "m", **computing(100 * n))]
        report = analysis.analyze(save(json.dumps(entries)[:-1]))
        assert report.models[0].runs.count == 2
        assert "cut off" in report.warnings[0]

    def test_ids_that_cannot_be_right_are_refused(self, save):
        assert "a second request has the id 1" in refusal(save(request(1, "m", **computing(0)) * 2))
        circle = request(1, "m", 2, **computing(0)) + request(2, "m", 1, **computing(0))
        assert "their own ancestors" in refusal(save(circle))


def chrome(microseconds):
    event = {"ph": "X", "name": "a", "ts": 1, "dur": microseconds}
    return gzip.compress(json.dumps({"traceEvents": [event]}).encode())


XPLANE = b"\n\x0d\x12\x09/host:CPU\x1a\x00"


class TestFolders:
    SESSION = "logs/train/plugins/profile/2026_01_02_03_04_05"

    @pytest.mark.parametrize("levels", range(1, 6))
    def test_any_level_of_a_profilers_folder_stands_for_its_trace(self, levels, save, tmp_path):
        save(chrome(7), f"{self.SESSION}/host.trace.json.gz")
        save(chrome(9), f"{self.SESSION}/perfetto_trace.json.gz")
        save(XPLANE, f"{self.SESSION}/host.xplane.pb")
        report = analysis.analyze(tmp_path.joinpath(*self.SESSION.split("/")[:levels]))
        assert (report.models[0].run_durations_ns, report.warnings) == ([7000], [])

    def test_the_model_is_named_after_the_log_and_not_the_host(self, save, tmp_path):
        operators = [{"ph": "X", "name": "add", "ts": 1, "dur": 7}]
        file = save(json.dumps(operators), f"{self.SESSION}/vm.trace.json.gz")
        assert [analysis.analyze(one).models[0].name for one in (file, tmp_path / "logs")] == [
            "train"
        ] * 2

    def test_the_newest_is_read_and_the_others_are_counted(self, save, tmp_path):
        newest = save(chrome(7), f"{self.SESSION}/host.trace.json.gz")
        save(chrome(9), f"{self.SESSION.replace('2026', '2025')}/host.trace.json.gz")
        os.utime(newest, (0, 0))
        report = analysis.analyze(tmp_path / "logs")
        assert report.models[0].run_durations_ns == [7000]
        assert report.warnings[0].endswith(f"2 profiles, only the newest is read: {newest}")

    def test_pytorchs_handler_writes_into_the_folder_itself(self, save, tmp_path):
        save(chrome(7), "host_1.1790000000.pt.trace.json.gz")
        assert analysis.analyze(tmp_path).models[0].run_durations_ns == [7000]

    def test_a_folder_without_a_json_trace(self, save, tmp_path):
        assert "holds no trace.json and no profiler's trace" in error_line("report", tmp_path)
        save(XPLANE, f"{self.SESSION}/host.xplane.pb")
        assert "xspace_to_tool_data" in refusal(tmp_path / "logs")


def otlp_protobuf():
    provider, kept = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(kept))
    provider.get_tracer("t").start_span("s").end()
    return encode_spans(kept.get_finished_spans()).SerializeToString()


def archive():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as packed:
        packed.writestr("a", "b")
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("file", XPLANE, "an XProf profile"),
        ("file", otlp_protobuf(), "OTLP in protobuf"),
        ("file", b"\0\0\1\0" + otlp_protobuf(), "OTLP in protobuf"),
        ("file", b"\n\x02\x50\x01", "traceconv json"),
        ("a.pftrace.gz", gzip.compress(b"\n\x7b\x50\x01"), "traceconv json"),
        ("a.nsys-rep", b"\x01\x02\x03\x04", "nsys export"),
        ("file", b"SQLite format 3\0", "an SQLite database"),
        ("m.onnx", DATA / "onnxruntime" / "loop_if.onnx", "otel-infer profile"),
        ("file", b"\x1c\0\0\0TFL3\x14\0\x20\0", "a LiteRT model"),
        ("m.xml", b'<?xml version="1.0"?>\n<net name="m">', "an OpenVINO model"),
        ("m.pt2", archive(), "an exported PyTorch model"),
        ("file", archive(), "a zip archive"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.json", b"<!DOCTYPE html><title>Sign in", "a web page"),
        ("a.json", [{"traceId": "a", "id": "b", "localEndpoint": {}}], "Zipkin's JSON"),
        ("a.json", {"traces": [{"traceID": "a", "rootServiceName": "s"}]}, "a search in Tempo"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_is_not_read_is_named(name, content, said, save):
    content = content.read_bytes() if isinstance(content, os.PathLike) else content
    assert said in refusal(save(content, name))


def test_a_readable_file_is_read_whatever_its_name(save):
    assert len(read(save(chrome(7), "a.pftrace"))[0]) == 1


def test_totals_are_refused_to_whoever_needs_runs(save):
    layers = [{"count": 5}, {"name": "conv", "timeMs": 5, "averageMs": 1, "percentage": 100}]
    assert "only report and diff can read it" in refusal(save(layers))
