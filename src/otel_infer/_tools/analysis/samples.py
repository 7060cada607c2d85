"""Collects the times of runs and jobs, compactly, from any number of records."""

import re
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import le, sub
from pathlib import Path
from typing import Final

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job
from otel_infer._model.records import NO_PARENT, Record, self_times
from otel_infer._tools.analysis.device import DeviceWork, JobKey, Launches, key_of, keys_of, labels
from otel_infer._tools.analysis.results import Memory, MemoryRow
from otel_infer._tools.analysis.run_log import (
    UNACCOUNTED,
    JobTimes,
    RunLog,
    finite_number,
    whole_number,
)
from otel_infer._tools.analysis.setups import Setup
from otel_infer._tools.analysis.span_log import LoggedSpan, SpanKey, logged_span, parent_key
from otel_infer._tools.importers.totals import LayerTotals

_EVENT: Final = re.compile(rf"{re.escape(names.EVENT_PREFIX)}(.+)\.(count|duration_ns|value)", re.S)
_NO_JOB: Final = JobKey(UNACCOUNTED, "", "")


class MemoryUse:
    """The largest figures seen, since a runtime that reuses memory allocates it only once."""

    def __init__(self) -> None:
        self._allocated: dict[tuple[str, str, str], int] = {}
        self._peaks: dict[str, int] = {}

    def add(self, job: JobKey, attributes: Mapping[str, object]) -> None:
        for name, size in attributes.items():
            if name.startswith(names.ALLOCATED_PREFIX) and (size := whole_number(size)):
                key = job.name, job.operation_type, name.removeprefix(names.ALLOCATED_PREFIX)
                self._allocated[key] = max(size, self._allocated.get(key, 0))
            elif name.startswith(names.PEAK_PREFIX) and (size := whole_number(size)):
                device = name.removeprefix(names.PEAK_PREFIX)
                self._peaks[device] = max(size, self._peaks.get(device, 0))

    def report(self) -> Memory | None:
        rows = [MemoryRow(*key, size) for key, size in self._allocated.items()]
        rows.sort(key=lambda row: (-row.allocated_bytes, row.name, row.device))
        return Memory(dict(sorted(self._peaks.items())), rows) if rows or self._peaks else None


def _int64_array() -> "array[int]":
    return array("q")


@dataclass(slots=True)
class Columns:
    """The times of executions in nanoseconds: of one job, or of all the jobs of one layout."""

    durations: "array[int]" = field(default_factory=_int64_array)
    self_times: "array[int]" = field(default_factory=_int64_array)
    runs: "array[int]" = field(default_factory=_int64_array)
    names: tuple[str, ...] = ()  # of a layout's jobs
    launches: Launches | None = None  # of a layout that has device jobs


# The jobs of a run, and their parents. Most runs of a model have the same, and so their times
# can be kept as the rows of one matrix, with no Python executed for each job.
Layout = tuple[tuple[int, ...], tuple[int, ...]]


class _JobNumbers(dict[Job, int]):
    """Numbers jobs by their keys, and notes each one's memory and shapes when it is first seen."""

    def __init__(self) -> None:
        super().__init__()
        self.by_key: dict[JobKey, int] = {}
        self.shapes: dict[JobKey, set[str]] = {}
        self.any_on_device = False
        self.memory = MemoryUse()
        self.setup = Setup()

    def __missing__(self, job: Job) -> int:
        key = key_of(job)
        self.any_on_device |= key.on_device
        self.memory.add(key, job.attributes)
        self.setup.add_job(job)
        if shapes := job.attributes.get(names.INPUT_SHAPES):
            self.shapes.setdefault(key._replace(backend=""), set()).add(str(shapes))
        number = self[job] = self.number(key)
        return number

    def number(self, key: JobKey) -> int:
        return self.by_key.setdefault(key, len(self.by_key))


class ModelSamples:
    """One model's times. Only `log` has those of failed runs, which say nothing of its speed."""

    def __init__(self, name: str) -> None:
        self.log = RunLog(name)
        self.durations = _int64_array()
        self.unaccounted: dict[int, int] = {}  # for the runs that have jobs, by their index
        self.layouts: dict[Layout, Columns] = {}
        self.profiled = 0  # how many of the runs a profiler slowed
        # The runs whose jobs, or whose very spans, were exported only because they were slow.
        self.kept_jobs: set[int] = set()
        self._kept_spans: set[int] = set()
        self._has_plain_runs = False
        self.loads = _int64_array()
        self.failures: Counter[str] = Counter()
        self.job_failures: Counter[JobKey] = Counter()
        self.events: dict[str, dict[str, float]] = {}
        self.device = DeviceWork()
        self._numbers = _JobNumbers()
        self.job_shapes = self._numbers.shapes
        self.memory = self._numbers.memory
        self.setup = self._numbers.setup

    @property
    def keys(self) -> list[JobKey]:
        return list(self._numbers.by_key)

    @property
    def kept_runs(self) -> set[int]:
        """The runs that are in the files only because they were slow, and so are no fair sample."""
        return self._kept_spans if self._has_plain_runs else self.kept_jobs | self._kept_spans

    def add(self, record: Record, prompt_tokens: int = 0) -> None:
        """Add a run or a load. `prompt_tokens` are those of the generation that it is a step of."""
        for index, annotations in record.annotations.items():
            if annotations.failed:
                self.job_failures[key_of(record.jobs[index], annotations.attributes)] += 1
        if record.run.failed:
            error = str(record.run.attributes.get(names.ERROR_TYPE, "error"))
            self.failures[f"{error} (load)" if record.is_load else error] += 1
            if not record.is_load:
                self.log.add(record, _job_times(record), prompt_tokens)
        elif record.is_load:
            self.loads.append(record.end_ns - record.start_ns)
        else:
            self.log.add(record, self._add_run(record), prompt_tokens)

    def _add_run(self, record: Record) -> JobTimes | None:
        run, duration = len(self.durations), record.end_ns - record.start_ns
        self.durations.append(duration)
        self._note_if_kept(run, record)
        self.setup.add_run(record.run.attributes)
        self.profiled += names.PROFILED in record.run.attributes
        for annotations in (record.run, *record.annotations.values()):
            self._add_events(annotations.attributes)
        self.memory.add(_NO_JOB, record.run.attributes)
        for index, annotations in record.annotations.items():
            self.memory.add(key_of(record.jobs[index]), annotations.attributes)
        if not record.jobs:
            return None
        # An entry is a start and an end of 8 bytes, and a parent and a thread of 4.
        words = memoryview(record.entries).cast("q")
        starts, ends = words[0::3].tolist(), words[1::3].tolist()
        parents = tuple(memoryview(record.entries).cast("i")[4::6].tolist())
        numbers, keys = tuple(map(self._numbers.__getitem__, record.jobs)), None
        if self._numbers.any_on_device:
            keys = keys_of(record)
            numbers = tuple(map(self._numbers.number, keys))
        if (rows := self.layouts.get((numbers, parents))) is None:
            rows = self.layouts[numbers, parents] = _new_columns(record, keys, parents)
        job_times = durations = list(map(sub, ends, starts))
        if keys and rows.launches:
            self.device.add(run, record, keys, rows.launches)
            *job_times, self.unaccounted[run] = self_times(record, rows.launches.outermost)
        elif max(parents) == NO_PARENT and _are_in_sequence(record, starts, ends):
            self.unaccounted[run] = duration - sum(durations)
        else:
            *job_times, self.unaccounted[run] = self_times(record)
        offset = len(rows.self_times)
        times = JobTimes(rows.names, rows.self_times, offset, self.unaccounted[run], rows.launches)
        rows.durations.extend(durations)
        rows.self_times.extend(job_times)
        rows.runs.append(run)
        return times

    def _note_if_kept(self, run: int, record: Record) -> None:
        kept = record.run.attributes.get(names.KEPT)
        if kept == names.KEPT_SPAN or names.UNSAMPLED in record.run.attributes:
            self._kept_spans.add(run)
        if kept:
            self.kept_jobs.add(run)
        elif not record.jobs and names.DETAILED not in record.run.attributes:
            self._has_plain_runs = True

    def _add_events(self, attributes: Mapping[str, object]) -> None:
        for key, value in attributes.items():
            if (event := _EVENT.fullmatch(key)) and (number := finite_number(value)) is not None:
                totals = self.events.setdefault(event[1], {})
                totals[event[2]] = totals.get(event[2], 0) + number

    def by_job(self) -> dict[JobKey, Columns]:
        keys, by_key = self.keys, {key: Columns() for key in self.keys}
        for (numbers, _), rows in self.layouts.items():
            for position, number in enumerate(numbers):
                columns = by_key[keys[number]]
                columns.durations += rows.durations[position :: len(numbers)]
                columns.self_times += rows.self_times[position :: len(numbers)]
                columns.runs += rows.runs
        return {key: columns for key, columns in by_key.items() if columns.runs}


def _are_in_sequence(record: Record, starts: list[int], ends: list[int]) -> bool:
    return all(map(le, [record.start_ns, *ends], [*starts, record.end_ns]))


def _new_columns(record: Record, keys: Sequence[JobKey] | None, parents: Sequence[int]) -> Columns:
    if keys and any(key.on_device for key in keys):
        return Columns(names=labels(keys), launches=Launches(keys, parents))
    return Columns(names=tuple(job.name for job in record.jobs))


def _job_times(record: Record) -> JobTimes | None:
    if not record.jobs:
        return None
    rows = _new_columns(record, keys_of(record), [entry[2] for entry in record.unpacked()])
    on_device = rows.launches.outermost if rows.launches else ()
    *job_times, unaccounted_ns = self_times(record, on_device)
    return JobTimes(rows.names, array("q", job_times), 0, unaccounted_ns, rows.launches)


class Samples:
    """The times of every model in some files, or in a command's own runs."""

    def __init__(self) -> None:
        self.models: dict[str, ModelSamples] = {}
        self.totals: dict[Path, LayerTotals] = {}  # of the files that have no runs
        self.file_warnings: list[str] = []
        self.skipped = 0  # warm-up runs
        self.spans: dict[SpanKey, LoggedSpan] = {}
        self.warm_ups: set[SpanKey] = set()  # the spans that held those runs, or stood for one

    @property
    def warnings(self) -> list[str]:
        return self.file_warnings + [
            f"{name}: a profiler slowed {model.profiled} of {len(model.durations)} runs"
            for name, model in self.models.items()
            if model.profiled
        ]

    def add(self, record: Record) -> None:
        if record.has_own_ids and (record.is_load or not record.model):
            span = logged_span(record)
            self.spans[span.key] = span
        if record.model:
            if record.model not in self.models:
                self.models[record.model] = ModelSamples(record.model)
            parent = self.spans.get(parent_key(record))
            self.models[record.model].add(record, (parent and parent.input_tokens) or 0)
