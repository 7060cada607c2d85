"""Writes runs with verdicts and known times, through the real exporters. Times are microseconds."""

import hashlib
from dataclasses import dataclass, field

from opentelemetry.trace import Status, StatusCode

from otel_infer import Job
from otel_infer._model.records import Annotations
from otel_infer._tools.cli import convert
from otel_infer._tools.importers.runs import service_resource
from otel_infer._tools.importers.spans import sampled_context
from otel_infer._tools.importers.tree import RunTree, TreeNode, to_record
from otel_infer._util.threads import Thread

USUAL = {"matmul": 5000, "norm": 100, "head": 900}
SHORT, LONG = "ids[1,16]", "ids[1,256]"
_THREAD = Thread(1, "main")
SLOW_TRACE = "0af7651916cd43dd8448eb211c80319c"


@dataclass
class Planned:
    jobs: dict
    attributes: dict
    marks: dict = field(default_factory=dict)  # the attributes of jobs
    outside: int = 0
    detailed: bool = True
    failed: bool = False
    trace: int | None = None
    model: str = "m"


def ordinary(shape=SHORT, scale=1, extra=None, **options):
    jobs = {name: time * scale + (extra or {}).get(name, 0) for name, time in USUAL.items()}
    return Planned(jobs, {"infer.input.shapes": shape, "infer.run.cpu_ns": 5_900_000}, **options)


def slow(cause, extra=None, *, pause=None, vitals=None, job=None, **options):
    """`extra` is added to jobs, and `pause` is a job and how long it was held up by `cause`."""
    run = ordinary(extra=extra, **options)
    run.attributes |= {"infer.slow.cause": cause, "infer.slow.explanation": f"It was {cause}."}
    run.attributes |= {f"infer.run.{name}": time * 1000 for name, time in (vitals or {}).items()}
    if cause != "first_run":
        excess = sum(run.jobs.values()) + run.outside - 6000
        run.attributes |= {
            "infer.slow.typical_ns": 6_000_000,
            "infer.slow.excess_ns": excess * 1000,
        }
        above = [name for name, time in USUAL.items() if run.jobs[name] > time]
        run.marks = {name: {"infer.job.typical_ns": USUAL[name] * 1000} for name in above}
    if job:
        run.attributes["infer.slow.job"] = job
    if pause:
        held = {"infer.job.pause.cause": cause, "infer.job.pause.duration_ns": pause[1] * 1000}
        run.marks[pause[0]] |= held
    return run


def collection(time=30_000, **options):
    return slow("gc", {"norm": time}, pause=("norm", time), vitals={"gc_ns": time}, **options)


def slow_head(time=20_000, **options):
    return slow("job", {"head": time}, job="head", **options)


def trace_id(number):
    """Of the run at this place, unless it was given one."""
    return hashlib.sha256(str(number).encode()).hexdigest()[:32]


def records(runs):
    now, resource = 1_800_000_000 * 10**9, service_resource("test")
    for number, run in enumerate(runs):
        start, jobs = now, []
        for name, time in run.jobs.items():
            marks, end = Annotations(dict(run.marks.get(name, {}))), now + round(time * 1000)
            jobs.append(TreeNode(name, now, end, _THREAD, marks, Job(name)))
            now = end
        now += run.outside * 1000
        root = TreeNode(f"infer {run.model}", start, now, _THREAD)
        root.children = jobs if run.detailed else []
        root.attributes.update({"infer.model.name": run.model, **run.attributes})
        if run.failed:
            root.annotations.status = Status(StatusCode.ERROR)
            root.attributes["error.type"] = "KeyError"
        ids = sampled_context(run.trace or int(trace_id(number), 16), 0xABC0000000000000 + number)
        yield to_record(RunTree(root, run.model, resource, ids))
        now += 10**7


def write_records(path, records):
    """Write OTLP JSON lines if the name ends in .jsonl, and otherwise a Chrome trace."""
    writer = convert._WRITERS["otlp-json" if path.suffix == ".jsonl" else "chrome"]
    writer(list(records), path, path.with_name("no source"))
    return path


def write_verdicts(path, runs):
    return write_records(path, records(runs))


def write_judged_runs(path):
    """Write a first run, ordinary ones, a collection, and a slow job in the trace `SLOW_TRACE`."""
    runs = [slow("first_run", {"matmul": 500_000}), *(ordinary() for _ in range(20))]
    runs += [ordinary(LONG, 3), collection(), slow_head(trace=int(SLOW_TRACE, 16))]
    return write_verdicts(path, runs)


def respelt_collection(spell):
    """Make a run whose numbers and flag have other types, as a backend may give them."""
    run = collection()
    run.attributes["infer.slow.own_work"] = "true"
    for attributes in (run.attributes, run.marks["norm"]):
        attributes |= {key: spell(n) for key, n in attributes.items() if key.endswith("_ns")}
    return run
