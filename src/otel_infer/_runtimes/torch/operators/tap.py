"""Turns what the operator hook recorded into jobs."""

from collections.abc import Callable
from typing import Any, Final

from otel_infer._adapters import TimedJobs, native
from otel_infer._model.jobs import Job
from otel_infer._model.records import ENTRY, NO_PARENT
from otel_infer._runtimes.torch import devices
from otel_infer._util.threads import Thread, current_thread

_OPERATOR: Final = 1 << 31  # in an id, as in native/hook.cc


class Operators:
    """Knows the ids in the buffers of one model's runs."""

    def __init__(self, hook: Any) -> None:
        self.hook = hook
        self.modules: list[Job] = []  # The hook fills these two.
        self.module_ids: dict[Job, int] = {}
        self._jobs: dict[str, dict[int, Job]] = {}  # by the type of device

    def name_of(self, id: int) -> str:
        return str(self.hook.operator_name(id)) if id & _OPERATOR else self.modules[id].name

    def jobs(self, ids: "memoryview[int]", device: Any) -> tuple[Job, ...]:
        """The hook cannot see an operator's tensors, so its device is taken to be the run's."""
        known = self._jobs.setdefault(device.type, {})
        for id in set(ids).difference(known):
            if id & _OPERATOR:
                known[id] = devices.make_job(name := self.name_of(id), name, device, waited=False)
            else:
                known[id] = self.modules[id]
        return tuple(map(known.__getitem__, ids))


class Tap:
    """Takes a run's jobs in its place, from `open` until `close`."""

    def __init__(self, operators: Operators, device: Any) -> None:
        self.buffer = native.Buffer()
        self.error: BaseException | None = None  # the run's own
        self._operators, self._device, self._thread = operators, device, current_thread()
        self._hook = operators.hook.Tap(
            self.buffer.handle(), operators.module_ids, operators.modules
        )
        self._errors: list[BaseException] = []  # of modules, in the order in which they ended
        self.open: Callable[[], None] = self._hook.open
        self.close: Callable[[], None] = self._hook.close
        self.begin: Callable[[Job], None] = self._hook.begin
        self.end: Callable[[Job], None] = self._hook.end

    def fail(self, job: Job, error: BaseException) -> None:
        if self._hook.fail(job):
            self._errors.append(error)

    def forget_errors(self) -> None:
        """Their frames hold the model's tensors, and this tap."""
        self.error, self._errors = None, []

    def read(self) -> TimedJobs:
        packed_ids, entries, thread_ids, failed, dropped = self.buffer.read()
        ids, own = memoryview(packed_ids).cast("I"), self._thread
        threads = tuple(own if id == own.id else Thread(id, f"thread {id}") for id in thread_ids)
        failures = self._failures(ids, entries, failed) if 1 in failed else {}
        jobs = self._operators.jobs(ids, self._device)
        return TimedJobs(jobs, entries, threads, failures, dropped)

    def _failures(
        self, ids: "memoryview[int]", packed: bytes, failed: bytes
    ) -> dict[int, BaseException]:
        """An operator's exception is known only if it left the module that called the operator."""
        entries = list(ENTRY.iter_unpack(packed))
        modules = [at for at, bad in enumerate(failed) if bad == 1 and not ids[at] & _OPERATOR]
        modules.sort(key=lambda at: (entries[at][1], -at))
        found = dict(zip(modules, self._errors, strict=False))
        last_children = {entry[2]: at for at, entry in enumerate(entries)}
        for parent, at in last_children.items():
            error = self.error if parent == NO_PARENT else found.get(parent)
            if failed[at] == 1 and ids[at] & _OPERATOR and error is not None:
                found[at] = error
        return found
