"""The Python side of `otel_infer.h`: its table, and the jobs that native code has registered."""

import functools
import struct
from collections.abc import Sequence
from typing import Final

from otel_infer._core import native
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, Operation
from otel_infer._run.job_sources import JobSource
from otel_infer._util.log import warn

_SIZE_AND_QUANTIZED: Final = struct.Struct("=Q?")
_MOST_BYTES: Final = 2**63 - 1
_UNSIZED: Final = {names.SIZE_UNKNOWN: True}
_UNREGISTERED: Final = Job("(unregistered)", attributes=_UNSIZED)


def c_table() -> int:
    """What to pass to `otel_infer_connect`. It is 0 without the C core, and off Linux."""
    return getattr(native, "API", 0)


class _RegisteredJobs(JobSource):
    """The jobs for ids that `otel_infer_register` gave."""

    late = registered = True

    def jobs(self, ids: Sequence[int], notes: Sequence[bytes | None]) -> Sequence[Job]:
        jobs = tuple(map(_job, ids))
        if _UNREGISTERED in jobs:
            warn("a native job has no name: it was registered before connecting, or past the limit")
        return jobs


REGISTERED: Final = _RegisteredJobs()


@functools.lru_cache(maxsize=65536)
def _job(id: int) -> Job:
    if (packed := native.describe_job(id)) is None:
        return _UNREGISTERED
    name, at = _text(packed, 0)
    backend, at = _text(packed, at)
    name, parts = name or "(unnamed)", []
    while at < len(packed):
        kind, at = _text(packed, at)
        size, quantized = _SIZE_AND_QUANTIZED.unpack_from(packed, at)
        parts.append((kind or name, size, quantized))
        at += _SIZE_AND_QUANTIZED.size
    is_sized = bool(parts) and sum(size for _, size, _ in parts) <= _MOST_BYTES
    operations = [Operation(kind, size * is_sized, quantized) for kind, size, quantized in parts]
    return Job(name, backend or "cpu", operations, None if is_sized else _UNSIZED)


def _text(packed: bytes, at: int) -> tuple[str, int]:
    end = packed.index(0, at)
    return packed[at:end].decode(errors="replace"), end + 1
