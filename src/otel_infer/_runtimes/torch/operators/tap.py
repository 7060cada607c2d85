"""Turns what the operator hook recorded into jobs."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import torch

from otel_infer._adapters import JobSource, native
from otel_infer._model.jobs import Job
from otel_infer._model.records import ENTRY, NO_PARENT
from otel_infer._runtimes.hooks import NativeHook, run_trial
from otel_infer._runtimes.torch import devices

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
    without_it="only modules become jobs",
)


class Operators:
    """Knows the ids in the buffers of one model's runs."""

    def __init__(self, hook: Any) -> None:
        self.hook = hook
        self.modules: list[Job] = []  # The hook fills these two.
        self.module_ids: dict[Job, int] = {}
        self._jobs: dict[str, dict[int, Job]] = {}  # by the type of device

    def name_of(self, id: int) -> str:
        return str(self.hook.operator_name(id)) if id & _OPERATOR else self.modules[id].name

    def jobs(self, ids: Sequence[int], device: Any) -> tuple[Job, ...]:
        """The hook cannot see an operator's tensors, so its device is taken to be the run's."""
        known = self._jobs.setdefault(device.type, {})
        for id in set(ids).difference(known):
            if id & _OPERATOR:
                known[id] = devices.make_job(name := self.name_of(id), name, device, waited=False)
            else:
                known[id] = self.modules[id]
        return tuple(map(known.__getitem__, ids))


class Tap(JobSource):
    """Takes one run's modules and operators into its buffer, from `open` until `close`."""

    needs_gil = True
    begin: Callable[[Job], None]
    end: Callable[[Job], None]

    def __init__(self, operators: Operators, device: Any) -> None:
        self._operators, self._device = operators, device
        self._hook: Any = None
        self._errors: list[BaseException] = []  # of modules, in the order in which they ended

    def open(self, buffer: int) -> bool:
        if buffer:
            known = self._operators
            self._hook = hook = known.hook.Tap(buffer, known.module_ids, known.modules)
            self.begin, self.end = hook.begin, hook.end
            hook.open()
        return bool(buffer)

    def close(self) -> None:
        if self._hook is not None:
            self._hook.close()

    def fail(self, job: Job, error: BaseException) -> None:
        if self._hook.fail(job):
            self._errors.append(error)

    def forget_errors(self) -> None:
        """Their frames hold the model's tensors, and this tap."""
        self._errors = []

    def jobs(self, ids: Sequence[int], notes: object) -> Sequence[Job]:
        return self._operators.jobs(ids, self._device)

    def name_of(self, id: int) -> str:
        return self._operators.name_of(id)

    def errors(
        self, failed: Sequence[int], ids: Sequence[int], entries: bytes, run_failed: bool
    ) -> Mapping[int, BaseException | None]:
        """An operator's exception is known only if it left the module that called the operator."""
        unpacked = list(ENTRY.iter_unpack(entries))
        modules = [at for at in failed if not ids[at] & _OPERATOR]
        modules.sort(key=lambda at: (unpacked[at][1], -at))
        found: dict[int, BaseException | None] = dict(zip(modules, self._errors, strict=False))
        last_children = {entry[2]: at for at, entry in enumerate(unpacked)}
        for parent, at in last_children.items():
            has_left = run_failed if parent == NO_PARENT else parent in found
            if has_left and ids[at] & _OPERATOR and at in failed:
                found[at] = found.get(parent)
        return found
