"""Identifies jobs, and totals the work that a device did while the host went on.

A device job may outlast its parent, and overlap other jobs.
"""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job
from otel_infer._model.records import NO_PARENT, Record


class JobKey(NamedTuple):
    name: str
    operation_type: str
    backend: str
    on_device: bool = False


NO_LAUNCHER: Final = JobKey("(no known operator)", "", "")
ON_DEVICE: Final = " (device)"


def key_of(job: Job, attributes: Mapping[str, object] | None = None) -> JobKey:
    """Return a job's key. A backend's timer gives no start, so its job counts as the host's."""
    on_device = job.attributes.get(names.TIME_KIND) == names.DEVICE_TIME
    timed = attributes is not None and names.DEVICE_NS in attributes
    return JobKey(job.name, job.operation_type, job.backend, on_device and not timed)


def keys_of(record: Record) -> list[JobKey]:
    attributes = {index: each.attributes for index, each in record.annotations.items()}
    return [key_of(job, attributes.get(index)) for index, job in enumerate(record.jobs)]


def labels(keys: Sequence[JobKey]) -> tuple[str, ...]:
    """Return the jobs' names, marking any device job that shares its name with a host job."""
    on_host = {key.name for key in keys if not key.on_device}
    return tuple(k.name + ON_DEVICE if k.on_device and k.name in on_host else k.name for k in keys)


class Launches:
    """Which host job launched each device job, for runs with these jobs and parents."""

    def __init__(self, keys: Sequence[JobKey], parents: Sequence[int]) -> None:
        self.launchers: dict[int, JobKey] = {}  # by the device job's position
        self.outermost: list[int] = []  # those that are not part of another device job
        for position, (key, parent) in enumerate(zip(keys, parents, strict=True)):
            if not key.on_device:
                continue
            if parent in self.launchers:
                self.launchers[position] = self.launchers[parent]
            else:
                self.launchers[position] = NO_LAUNCHER if parent == NO_PARENT else keys[parent]
                self.outermost.append(position)


class DeviceJobKey(NamedTuple):
    job: JobKey
    launcher: JobKey
    is_outermost: bool


class DeviceWork:
    """Every execution of a device job, in order of run and of start."""

    def __init__(self) -> None:
        self._indexes: dict[DeviceJobKey, int] = {}
        # The number, the duration, the run, and the start and end within the run.
        self._rows = array("q")

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, run: int, record: Record, keys: Sequence[JobKey], launches: Launches) -> None:
        entries, outermost = list(record.unpacked()), set(launches.outermost)
        for position in sorted(launches.launchers, key=entries.__getitem__):
            start, end, _, _ = entries[position]
            job = DeviceJobKey(keys[position], launches.launchers[position], position in outermost)
            index = self._indexes.setdefault(job, len(self._indexes))
            within = max(start, record.start_ns), min(end, record.end_ns)
            self._rows.extend((index, end - start, run, *within))

    def busy_ns(self, group_of: Callable[[DeviceJobKey], JobKey]) -> dict[JobKey, int]:
        """Return for how long any job of each group was running. What overlaps counts once."""
        groups = [group_of(job) for job in self._indexes]
        busy = dict.fromkeys(groups, 0)
        reached = dict.fromkeys(groups, (-1, 0))
        for index, _, run, start, end in self._executions():
            last_run, last_end = reached[group := groups[index]]
            if last_run == run and start < last_end:
                start = last_end
            if end > start:
                busy[group] += end - start
                reached[group] = run, end
        return busy

    def durations(self, group_of: Callable[[DeviceJobKey], JobKey]) -> dict[JobKey, list[int]]:
        """Return the durations in each group, of only the outermost jobs, which hold the rest."""
        by_group: dict[JobKey, list[int]] = {}
        lists = [
            by_group.setdefault(group_of(job), []) if job.is_outermost else []
            for job in self._indexes
        ]
        for index, duration, *_ in self._executions():
            lists[index].append(duration)
        return by_group

    def _executions(self) -> Iterator[tuple[int, ...]]:
        return zip(*(self._rows[column::5] for column in range(5)), strict=True)
