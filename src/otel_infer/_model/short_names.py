"""Span names that survive a viewer's narrow column."""

import re

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job


def short_name(name: str, kind: str) -> str:
    """The type, the innermost numbered place and the last name: `Linear layer.0/query`."""
    if name == kind:
        return name
    # A number belongs with the word before it.
    parts = re.findall(r"[^./]+(?:\.\d+(?![^./]))*", name)
    if len(parts) > 1 and re.fullmatch(rf"{re.escape(kind)}(_\d+)?", parts[-1]):
        parts.pop()  # An ONNX node ends with its type.
    numbered = [part for part in parts[:-1] if re.search(r"(^|\.)\d+$", part)]
    return f"{kind} {'/'.join([*numbered[-1:], *parts[-1:]])}".rstrip()


def with_short_name(job: Job) -> Job:
    """It keeps its full name as an attribute, by which reports know it."""
    short = short_name(job.name, job.operation_type)
    if short == job.name:
        return job
    return Job(short, job.backend, job.operations, {**job.attributes, names.JOB_NAME: job.name})
