"""Keeps the times of runs and jobs, compactly, from any number of records."""

import re
from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import le, sub
from typing import Final, NamedTuple

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job
from otel_infer._model.records import NO_PARENT, Record
from otel_infer._model.self_time import self_times
from otel_infer._offline.analysis.runs import JobTimes, RunLog

_EVENT: Final = re.compile(rf"{re.escape(names.EVENT_PREFIX)}(.+)\.(count|duration_ns|value)", re.S)


class JobKey(NamedTuple):
    name: str
    operation_type: str
    backend: str


def integers() -> "array[int]":
    return array("q")


@dataclass(slots=True)
class Columns:
    """One item an execution. Times are nanoseconds."""

    durations: "array[int]" = field(default_factory=integers)
    self_times: "array[int]" = field(default_factory=integers)
    runs: "array[int]" = field(default_factory=integers)
    names: tuple[str, ...] = ()  # of a layout's jobs


# The jobs of a run, and their parents. Most runs of a model have the same, and so their times
# can be kept as the rows of one matrix, with no Python executed for each job.
Layout = tuple[tuple[int, ...], tuple[int, ...]]


class _Numbers(dict[Job, int]):
    def __init__(self) -> None:
        super().__init__()
        self.of_key: dict[JobKey, int] = {}

    def __missing__(self, job: Job) -> int:
        key = JobKey(job.name, job.operation_type, job.backend)
        number = self[job] = self.of_key.setdefault(key, len(self.of_key))
        return number


class ModelSamples:
    """Only `log` has the times of failed runs, which say nothing of the model's speed."""

    def __init__(self, name: str) -> None:
        self.log = RunLog(name)
        self.durations = integers()
        self.unaccounted: dict[int, int] = {}  # for the runs that have jobs, by their index
        self.layouts: dict[Layout, Columns] = {}
        self.profiled = 0  # how many of the runs a profiler slowed
        self.loads = integers()
        self.failures: Counter[str] = Counter()
        self.job_failures: Counter[JobKey] = Counter()
        self.events: dict[str, dict[str, float]] = {}
        self._numbers = _Numbers()

    @property
    def keys(self) -> list[JobKey]:
        return list(self._numbers.of_key)

    def add(self, record: Record) -> None:
        for index, own in record.annotations.items():
            if own.failed:
                job = record.jobs[index]
                self.job_failures[JobKey(job.name, job.operation_type, job.backend)] += 1
        if record.run.failed:
            kind = str(record.run.attributes.get(names.ERROR_TYPE, "error"))
            self.failures[f"{kind} (load)" if record.is_load else kind] += 1
            if not record.is_load:
                self.log.add(record, _job_times(record))
        elif record.is_load:
            self.loads.append(record.end_ns - record.start_ns)
        else:
            self.log.add(record, self._add_run(record))

    def _add_run(self, record: Record) -> JobTimes | None:
        run, duration = len(self.durations), record.end_ns - record.start_ns
        self.durations.append(duration)
        self.profiled += names.PROFILED in record.run.attributes
        for own in (record.run, *record.annotations.values()):
            self._add_events(own.attributes)
        if not record.jobs:
            return None
        words = memoryview(record.entries).cast("q")
        starts, ends = words[0::3].tolist(), words[1::3].tolist()
        parents = tuple(memoryview(record.entries).cast("i")[4::6].tolist())
        own_times = durations = list(map(sub, ends, starts))
        if max(parents) == NO_PARENT and all(
            map(le, [record.start_ns, *ends], [*starts, record.end_ns])
        ):
            self.unaccounted[run] = duration - sum(durations)
        else:
            *own_times, self.unaccounted[run] = self_times(record)
        layout = (tuple(map(self._numbers.__getitem__, record.jobs)), parents)
        if (rows := self.layouts.get(layout)) is None:
            rows = self.layouts[layout] = Columns(names=tuple(job.name for job in record.jobs))
        times = JobTimes(rows.names, rows.self_times, len(rows.self_times), self.unaccounted[run])
        rows.durations.extend(durations)
        rows.self_times.extend(own_times)
        rows.runs.append(run)
        return times

    def _add_events(self, attributes: Mapping[str, object]) -> None:
        for key, value in attributes.items():
            if (event := _EVENT.fullmatch(key)) and (number := _number(value)) is not None:
                totals = self.events.setdefault(event[1], {})
                totals[event[2]] = totals.get(event[2], 0) + number

    def by_job(self) -> dict[JobKey, Columns]:
        keys, found = self.keys, {key: Columns() for key in self.keys}
        for (numbers, _), rows in self.layouts.items():
            for position, number in enumerate(numbers):
                columns = found[keys[number]]
                columns.durations += rows.durations[position :: len(numbers)]
                columns.self_times += rows.self_times[position :: len(numbers)]
                columns.runs += rows.runs
        return found


def _job_times(record: Record) -> JobTimes | None:
    if not record.jobs:
        return None
    *own_times, unaccounted_ns = self_times(record)
    return JobTimes([job.name for job in record.jobs], array("q", own_times), 0, unaccounted_ns)


def _number(value: object) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    return None if number - number else int(number) if number.is_integer() else number


class Samples:
    def __init__(self) -> None:
        self.models: dict[str, ModelSamples] = {}
        self.file_warnings: list[str] = []
        self.skipped = 0  # warm-up runs

    @property
    def warnings(self) -> list[str]:
        return self.file_warnings + [
            f"{name}: a profiler slowed {model.profiled} of {len(model.durations)} runs"
            for name, model in self.models.items()
            if model.profiled
        ]

    def add(self, record: Record) -> None:
        if record.model:
            if record.model not in self.models:
                self.models[record.model] = ModelSamples(record.model)
            self.models[record.model].add(record)
