"""Small Chrome traces of other programs, and what is read from them."""

import json

from otel_infer import analysis
from otel_infer._model import attributes as names
from otel_infer._tools.importers.files import ProfileFile
from support.processes import DATA

TRACES = DATA / "traces"


def event(name, ts, dur, cat="", tid=1, pid=1, **args):
    times = {"ts": ts, "dur": dur}
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, **times, "args": args}


def label(kind, name, pid, tid=0):
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def write_trace(folder, events):
    path = folder / "trace.json"
    path.write_text(events if isinstance(events, str) else json.dumps(events))
    return path


class Read:
    """What is imported from a file, in forms that are easy to compare. Times are microseconds."""

    def __init__(self, path, run=None, model="m"):
        file = ProfileFile(path, model, run=run)
        self.runs = [record for record in file.records() if not record.is_load]
        self.warnings = [warning.removeprefix(f"{path}: ") for warning in file.warnings]
        self.durations = [(run.end_ns - run.start_ns) // 1000 for run in self.runs]
        self.rules = {run.run.attributes.get(names.RUN_RULE) for run in self.runs}
        self.jobs = [[job.name for job in run.jobs] for run in self.runs]
        self.device = [list(_device_work(run)) for run in self.runs]


def _device_work(run):
    """Yield each device job's launcher, name, backend and duration."""
    for job, (start, end, parent, _) in zip(run.jobs, run.unpacked(), strict=True):
        if job.attributes.get(names.TIME_KIND) == names.DEVICE_TIME:
            launcher = run.jobs[parent].name if parent >= 0 else None
            yield launcher, job.name, job.backend, (end - start) // 1000


def calls(count=3, tid=1, start=0, name="predict", cats=("", "")):
    return [
        item
        for ts in range(start, start + 100 * count, 100)
        for item in (event(name, ts, 50, cats[0], tid), event("mm", ts + 5, 30, cats[1], tid))
    ]


def allocation(ts, size, in_use, gpu=None, tid=1):
    args = {"Bytes": size, "Total Allocated": in_use}
    args |= {"Device Type": int(gpu is not None), "Device Id": -1 if gpu is None else gpu}
    return {"ph": "i", "name": "[memory]", "pid": 1, "tid": tid, "ts": ts, "args": args}


def memory_of(path, **options):
    memory = analysis.analyze(path, **options).models[0].memory
    return memory.peak_bytes, [(row.name, row.device, row.allocated_bytes) for row in memory.jobs]


MEMORY_STEP = [
    event("ProfilerStep#1", 0, 100, "user_annotation"),
    event("aten::conv2d", 10, 40, "cpu_op"),
    event("aten::empty", 11, 2, "cpu_op"),
    allocation(12, 1000, 6000, gpu=0),
    allocation(20, 4000, 10_000, gpu=0),
    allocation(30, -4000, 6000, gpu=0),
    allocation(35, 2000, 8000, gpu=0),
    allocation(40, 64, 64),
    event("aten::relu", 60, 10, "cpu_op"),
    allocation(61, 1000, 9000, gpu=0),
    allocation(80, 16, 80),
]


MEMORY_OF_STEP = (
    {"cpu": 80, "gpu:0": 10_000},
    [
        ("aten::conv2d", "gpu:0", 5000),
        ("aten::relu", "gpu:0", 1000),
        ("aten::conv2d", "cpu", 64),
        ("(in no job)", "cpu", 16),
    ],
)
