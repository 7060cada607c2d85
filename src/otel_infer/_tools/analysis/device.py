"""Work that a device did while the host went on. It may outlast its parent, and overlap."""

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


def key_of(job: Job, own: Mapping[str, object] | None = None) -> JobKey:
    """A backend's timer gives a duration but no start, so its job keeps the host's place."""
    on_device = job.attributes.get(names.TIME_KIND) == names.DEVICE_TIME
    timed = own is not None and names.DEVICE_NS in own
    return JobKey(job.name, job.operation_type, job.backend, on_device and not timed)


def keys_of(record: Record) -> list[JobKey]:
    own = record.annotations
    return [key_of(j, own[n].attributes if n in own else None) for n, j in enumerate(record.jobs)]


def labels(keys: Sequence[JobKey]) -> tuple[str, ...]:
    """The names, but a kernel that has the name of a job on the host is told from it."""
    on_host = {key.name for key in keys if not key.on_device}
    return tuple(key.name + ON_DEVICE * (key.on_device and key.name in on_host) for key in keys)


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


class Launched(NamedTuple):
    job: JobKey
    launcher: JobKey
    is_outermost: bool


class DeviceWork:
    """Every execution of a device job, in order of run and of start."""

    def __init__(self) -> None:
        self._numbers: dict[Launched, int] = {}
        # The number, the duration, the run, and the start and end within the run.
        self._rows = array("q")

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, run: int, record: Record, keys: Sequence[JobKey], launches: Launches) -> None:
        entries, outermost = list(record.unpacked()), set(launches.outermost)
        for position in sorted(launches.launchers, key=entries.__getitem__):
            start, end, _, _ = entries[position]
            launched = Launched(keys[position], launches.launchers[position], position in outermost)
            number = self._numbers.setdefault(launched, len(self._numbers))
            within = max(start, record.start_ns), min(end, record.end_ns)
            self._rows.extend((number, end - start, run, *within))

    def busy_ns(self, group_of: Callable[[Launched], JobKey]) -> dict[JobKey, int]:
        """For how long any job of each group was running. What overlaps counts once."""
        groups = [group_of(launched) for launched in self._numbers]
        busy = dict.fromkeys(groups, 0)
        reached = dict.fromkeys(groups, (-1, 0))
        for number, _, run, start, end in self._executions():
            last_run, last_end = reached[group := groups[number]]
            if last_run == run and start < last_end:
                start = last_end
            if end > start:
                busy[group] += end - start
                reached[group] = run, end
        return busy

    def durations(self, group_of: Callable[[Launched], JobKey]) -> dict[JobKey, list[int]]:
        """Of the outermost jobs, since the others' time is within theirs."""
        found: dict[JobKey, list[int]] = {}
        lists = [
            found.setdefault(group_of(launched), []) if launched.is_outermost else []
            for launched in self._numbers
        ]
        for number, duration, *_ in self._executions():
            lists[number].append(duration)
        return found

    def _executions(self) -> Iterator[tuple[int, ...]]:
        return zip(*[iter(self._rows)] * 5, strict=True)
