"""Small Chrome traces of other programs, and what is read from them."""

import json

from otel_infer._model import attributes as names
from otel_infer._tools.importers.files import ProfileFile
from support.processes import DATA

TRACES = DATA / "traces"


def event(name, ts, dur, cat="", tid=1, pid=1, **args):
    times = {"ts": ts, "dur": dur}
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, **times, "args": args}


def label(kind, name, pid, tid=0):
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def write(folder, events):
    path = folder / "trace.json"
    path.write_text(events if isinstance(events, str) else json.dumps(events))
    return path


class Read:
    """Times are in microseconds."""

    def __init__(self, path, run=None, model="m"):
        file = ProfileFile(path, model, run=run)
        self.runs = [record for record in file.records() if not record.is_load]
        self.warnings = [warning.removeprefix(f"{path}: ") for warning in file.warnings]
        self.durations = [(run.end_ns - run.start_ns) // 1000 for run in self.runs]
        self.rules = {run.run.attributes.get(names.RUN_RULE) for run in self.runs}
        self.jobs = [[job.name for job in run.jobs] for run in self.runs]
        self.device = [list(_device_work(run)) for run in self.runs]


def _device_work(run):
    """Each job's launcher, name, backend and duration."""
    for job, (start, end, parent, _) in zip(run.jobs, run.unpacked(), strict=True):
        if job.attributes.get(names.TIME_KIND) == names.DEVICE_TIME:
            launcher = run.jobs[parent].name if parent >= 0 else None
            yield launcher, job.name, job.backend, (end - start) // 1000
