"""Loads the native operator hook, and turns what it writes to a run's buffer into jobs."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import torch

from otel_infer._adapters import JobSource, native
from otel_infer._model.jobs import Job
from otel_infer._model.records import ENTRY, NO_PARENT
from otel_infer._runtimes.hooks import NativeHook, run_trial
from otel_infer._runtimes.torch import devices
from otel_infer._runtimes.torch.flops import COUNTED_OPERATORS
from otel_infer._runtimes.torch.shapes import JobSizer

_OPERATOR: Final = 1 << 31  # in an id, as in native/hook.cc
_TRIAL: Final = Path(__file__).with_name("trial.py")


def _install_hook(module: Any) -> None:
    run_trial(_TRIAL, torch, [native, module], variables={"CUDA_VISIBLE_DEVICES": ""})
    module.install(native.API)


HOOK: Final = NativeHook(
    "PyTorch",
    "operator hook",
    torch.__version__,
    f"{__package__}._operator_hook",
    _install_hook,
    consequence="only modules become jobs",
)


class JobTable:
    """Maps the ids in the buffers of one model's runs to the jobs of modules and operators."""

    def __init__(self, hook: Any, sizer: JobSizer) -> None:
        self.hook, self._sizer = hook, sizer
        self.modules: list[Job] = []  # The hook fills these two.
        self.module_ids: dict[Job, int] = {}
        self._jobs: dict[str, dict[int, Job]] = {}  # by the type of device, and then by id
        self._learnt: Sequence[Job] = ()

    def learn(self, operators: Sequence[Job]) -> None:
        """Take the counted operators of a call that was watched, for the runs that match it."""
        self._learnt = operators
        self._sizer.count_layers(True)

    def name_of(self, id: int) -> str:
        return str(self.hook.operator_name(id)) if id & _OPERATOR else self.modules[id].name

    def jobs(self, ids: Sequence[int], device: Any) -> tuple[Job, ...]:
        """Return each id's job. The hook sees no tensors, so an operator gets the run's device."""
        cache = self._jobs.setdefault(device.type, {})
        for id in set(ids).difference(cache):
            if id & _OPERATOR:
                cache[id] = devices.make_job(name := self.name_of(id), name, device, waited=False)
            else:
                cache[id] = self.modules[id]
        jobs = tuple(map(cache.__getitem__, ids))
        return self._with_learnt(jobs) if self._learnt else jobs

    def _with_learnt(self, jobs: tuple[Job, ...]) -> tuple[Job, ...]:
        """Put the learnt operators in their places, if the run has the same ones in that order."""
        counted = [job.name for job in jobs if job.name in COUNTED_OPERATORS]
        differs = counted != [job.name for job in self._learnt]
        self._sizer.count_layers(differs)
        if differs:
            return jobs
        learnt = iter(self._learnt)
        return tuple(next(learnt) if job.name in COUNTED_OPERATORS else job for job in jobs)


class OperatorSource(JobSource):
    """Writes one run's modules and operators to its buffer, from `open` until `close`."""

    needs_gil = True
    begin: Callable[[Job], None]
    end: Callable[[Job], None]

    def __init__(self, table: JobTable, device: Any) -> None:
        self._table, self._device = table, device
        self._writer: Any = None
        self._errors: list[BaseException] = []  # of modules, in the order in which they ended

    def open(self, buffer: int) -> bool:
        """Start recording on this thread, or return False if the run has no buffer."""
        if buffer:
            table = self._table
            self._writer = writer = table.hook.Writer(buffer, table.module_ids, table.modules)
            self.begin, self.end = writer.begin, writer.end
            writer.open()
        return bool(buffer)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def fail(self, job: Job, error: BaseException) -> None:
        if self._writer.fail(job):
            self._errors.append(error)

    def clear_errors(self) -> None:
        """Drop the exceptions, whose frames hold the model's tensors and this object."""
        self._errors = []

    def jobs(self, ids: Sequence[int], notes: object) -> Sequence[Job]:
        return self._table.jobs(ids, self._device)

    def name_of(self, id: int) -> str:
        return self._table.name_of(id)

    def errors(
        self, failed: Sequence[int], ids: Sequence[int], entries: bytes, run_failed: bool
    ) -> Mapping[int, BaseException | None]:
        """Match failed entries with exceptions. An operator has one only if its module raised."""
        _, ends, parents, *_ = zip(*ENTRY.iter_unpack(entries), strict=True)
        modules = [index for index in failed if not ids[index] & _OPERATOR]
        modules.sort(key=lambda index: (ends[index], -index))
        errors: dict[int, BaseException | None] = dict(zip(modules, self._errors, strict=False))
        last_children = {parent: index for index, parent in enumerate(parents)}
        for parent, index in last_children.items():
            parent_raised = run_failed if parent == NO_PARENT else parent in errors
            if parent_raised and ids[index] & _OPERATOR and index in failed:
                errors[index] = errors.get(parent)
        return errors
