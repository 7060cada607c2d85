"""Writes runs with device jobs, through the real exporters. Times are microseconds."""

from otel_infer import Job, Operation
from otel_infer._model.records import Annotations
from otel_infer._tools.importers.runs import service_resource
from otel_infer._tools.importers.tree import RunTree, TreeNode, to_record
from otel_infer._util.threads import Thread
from support.verdicts import write_records


def host(name, start, end, *children, kind=None):
    return Job(name, "cpu", [Operation(kind or name)]), start, end, children, 1


def kernel(name, start, end, *children, stream=7, device="gpu:0"):
    job = Job(name, device, [Operation("kernel")], {"infer.time.kind": "device"})
    return job, start, end, children, stream


def run_of(duration, *jobs, **attributes):
    """Its attributes are named without `infer.`, and with _ for a dot."""
    return duration, jobs, {f"infer.{k.replace('_', '.')}": v for k, v in attributes.items()}


def _node(base, job, start, end, children, thread):
    nodes = [_node(base, *child) for child in children]
    times = base + start * 1000, base + end * 1000
    return TreeNode(job.name, *times, Thread(thread, str(thread)), Annotations(), job, nodes)


def write_device_runs(path, runs):
    records = []
    for number, (duration, jobs, attributes) in enumerate(runs):
        root = _node((1_800_000_000 + number) * 10**9, *host("infer m", 0, duration, *jobs))
        root.job, root.annotations = None, Annotations({"infer.model.name": "m", **attributes})
        records.append(to_record(RunTree(root, "m", service_resource("test"))))
    return write_records(path, records)
