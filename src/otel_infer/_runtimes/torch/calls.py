"""What happens when an instrumented module is called: it becomes a run, a job, or nothing."""

import itertools
import weakref
from collections import UserDict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Final

import torch

from otel_infer._adapters import Host, Run, TracedModel
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job
from otel_infer._runtimes.torch import devices
from otel_infer._runtimes.torch.compat import (
    SLOT,
    compile_ns,
    current_callback,
    is_control_flow,
    is_inference,
    may_have_mode,
    may_use_accelerator,
    never_compiled,
    swap_callback,
)
from otel_infer._runtimes.torch.devices import CPU, device_among, tensor_among
from otel_infer._runtimes.torch.operators.tap import Operators, Tap
from otel_infer._runtimes.torch.shapes import Notes, Sizes, declared_names, shapes_of, tensors_in
from otel_infer._util.log import logger, warn

RUNTIME: Final = "pytorch"

Call = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# A wrapper can answer `module.__dict__` with that of the module it wraps.
own_state: Final[Callable[[Any], dict[str, Any]]] = vars(torch.nn.Module)["__dict__"].__get__

_OF_TORCH: Final = (
    current_callback,
    may_have_mode,
    torch.Tensor,
    torch.nn.Parameter,
    UserDict,
)
_DEEPEST: Final = 24  # Each call that Python intercepts uses up the program's recursion limit.
_warned_of_training: Final[set[str]] = set()


class Site:
    """A module's place in one model, and the jobs made for it there."""

    __slots__ = ("_jobs", "_note_job", "_path", "_type", "on_cpu")

    def __init__(
        self, path: str, operation_type: str, note_job: Callable[[Job], None] | None = None
    ) -> None:
        self._path, self._type, self._note_job = path, operation_type, note_job
        self._jobs: dict[tuple[str, bool], Job] = {}
        self.on_cpu = self.job(CPU, waited=False)

    def job(self, device: Any, waited: bool) -> Job:
        key = (device.type, waited)
        if key not in self._jobs:
            job = devices.make_job(self._path, self._type, device, waited)
            if self._note_job is not None:
                self._note_job(job)
            self._jobs.setdefault(key, job)
        return self._jobs[key]


class Model:
    """The settings of one instrumented module. It keeps no module alive."""

    def __init__(
        self,
        host: Host,
        name: str,
        module: Any,
        synchronize: bool,
        automatic: bool,
        hook: Any,
    ) -> None:
        """`hook` is the operator hook, or None for modules alone."""
        self.host = host
        self.name = name
        self.input_names = frozenset(declared_names(module))
        self.traced = TracedModel(
            host,
            name,
            RUNTIME,
            detail_slows=synchronize,
            jobs_are_cheap=False,
            compile_ns=compile_ns,
        )
        self.synchronize = synchronize
        self.automatic = automatic
        self.sites: dict[Interceptor, Site] = {}
        self.on_cpu: dict[Interceptor, Job] = {}  # each site's, with one cache miss less
        self.usual_ns: dict[Job, float] = {}  # of long calls, as native/usual_call.c estimates it
        self.parts: list[Model] = []  # submodules that are also called by themselves
        self.sizes = Sizes(module)
        self.operators = None if hook is None else Operators(hook)
        self._first_weighted: Callable[[], Any] = lambda: None

    def first_weight(self, module: Any) -> Any:
        """Return the model's first parameter, or None. The submodule that has it is cached."""
        if (owner := self._first_weighted()) is None:
            owner = _first_with_weights(module)
            owner = module if owner is None else owner
            self._first_weighted = weakref.ref(owner)
        return tensor_among(owner._parameters.values())

    def add_site(self, interceptor: "Interceptor", path: str, operation_type: str) -> None:
        modules, module = self.sizes.modules, interceptor.module
        site = Site(path, operation_type, lambda job: modules.update({job: module}))
        self.sites[interceptor], self.on_cpu[interceptor] = site, site.on_cpu


class Outermost:
    """The call that the current context is within. Without a model, it is not traced."""

    __slots__ = (
        "depth",
        "device",
        "ended",
        "jobs",
        "model",
        "notes",
        "places",
        "quiet",
        "run",
        "too_deep",
        "usual",
        "waits",
    )
    run: Run
    jobs: Run | Tap  # takes them

    def __init__(self, model: Model | None) -> None:
        self.model = model
        self.device = CPU
        self.notes: Notes | None = None  # of its calls' shapes, if it takes jobs
        self.places = itertools.count()  # of the calls that are jobs
        self.depth = 0  # of the calls that Python has intercepted
        # A task that the call started keeps its context after it has ended.
        self.ended = self.waits = self.too_deep = False
        self.quiet = True  # while it lasts, if it takes no jobs
        self.usual: tuple[Any, ...] | None = None  # while native/usual_call.c may time its calls


outermost: Final[ContextVar[Outermost | None]] = ContextVar("otel_infer.torch", default=None)


class Automatic:
    """In zero-code mode, `adopt` instruments a module and returns its model."""

    adopt: Callable[[Any], Model] | None = None


class Interceptor:
    """What is known of one module. It cannot run that module: each call brings its own."""

    __slots__ = ("bypassable", "idle", "model", "module", "users")

    def __init__(self, module: Callable[[], Any]) -> None:
        self.module = module  # a weak reference, which removes this when the module dies
        self.model: Model | None = None  # set if the module is itself instrumented
        self.users: weakref.WeakSet[Model] = weakref.WeakSet()
        self.bypassable = True  # whether a run without jobs may leave this out
        self.idle = False  # whether every call may

    @never_compiled
    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = own_state(module).get(SLOT)
        if call is None:
            call = module._call_impl
        outer = outermost.get()
        if outer is None or outer.ended:
            return call_outermost(module, self.model, call, args, kwargs)
        if outer.depth >= _DEEPEST:
            return _call_unseen(call, args, kwargs)
        site = None if outer.model is None else outer.model.sites.get(self)
        # Zero-code mode traces only what is outermost.
        if site is None and (model := self.model) is not None and not model.automatic:
            return call_outermost(module, model, call, args, kwargs)
        try:
            outer.depth += 1
            # With a callback, this is between subgraphs, where only the compile backend makes jobs.
            if site is None or outer.quiet or current_callback() is not None:
                return call(*args, **kwargs)
            device = _device_of_call(module, args, outer.device)
            return call_timed(outer, site, device, call, args, kwargs, module)
        finally:
            outer.depth -= 1


@never_compiled
def _call_unseen(call: Call, args: Arguments, kwargs: Keywords) -> Any:
    """Make a call within which nothing is intercepted."""
    before, hidden = outermost.get(), Outermost(None)
    hidden.too_deep = True
    try:
        outermost.set(hidden)
        return call(*args, **kwargs)
    finally:
        hidden.ended, hidden.quiet = True, False
        outermost.set(before)


def is_within_a_call() -> bool:
    return (outer := outermost.get()) is not None and not outer.ended


@never_compiled
def call_outermost(
    module: Any, model: Model | None, call: Call, args: Arguments, kwargs: Keywords
) -> Any:
    if model is None and Automatic.adopt is None:
        return call(*args, **kwargs)
    callback = current_callback()
    try:
        swap_callback(None)
        outer = _prepare(module, model, args, kwargs)
        if outer is None:
            swap_callback(callback)
            return call(*args, **kwargs)
        if outer.model is None:
            return _call_within(outer, callback, call, args, kwargs)
        tap = outer.jobs if isinstance(outer.jobs, Tap) else None
        try:
            with outer.run as run:
                outer.quiet, outer.waits = (
                    not run.takes_jobs,
                    outer.model.synchronize and run.detailed,
                )
                within = _call_within if outer.device is CPU else _call_on_device
                if not run.takes_jobs:
                    return within(outer, callback, call, args, kwargs)
                try:
                    _prepare_jobs(outer, outer.model)
                    return within(outer, callback, call, args, kwargs)
                finally:
                    if tap is not None:
                        tap.close()
        finally:
            outer.notes = outer.usual = None
            if tap is not None:
                tap.forget_errors()
    finally:
        swap_callback(callback)


@never_compiled
def _call_on_device(
    outer: Outermost, callback: object, call: Call, args: Arguments, kwargs: Keywords
) -> Any:
    if not devices.is_asynchronous(outer.device):
        return _call_within(outer, callback, call, args, kwargs)
    waited = False
    try:
        output = _call_within(outer, callback, call, args, kwargs)
        waited = outer.waits and devices.wait_for(outer.device)
        return output
    finally:
        outer.run.set_attribute(names.TIME_KIND, devices.time_kind(outer.device, waited))


def _prepare_jobs(outer: Outermost, model: Model) -> None:
    run, notes = outer.run, Notes()
    try:
        outer.notes, run.describe_jobs = (
            notes,
            partial(_with_sizes, model.sizes, notes),
        )
        if isinstance(outer.jobs, Tap) and not outer.jobs.open(run.buffer):
            outer.jobs = run
        if outer.device is CPU:
            jobs, is_picked = outer.jobs, run.detailed
            timing = model.on_cpu, model.usual_ns, jobs.begin, jobs.end, partial(_fail, jobs)
            noting = notes, outer.places, is_picked
            outer.usual = *timing, *noting, is_picked or may_use_accelerator(), *_OF_TORCH
    except Exception:
        warn("a run of %r may lack its sizes or operators", model.name, traceback=True)
        outer.jobs = run


def _with_sizes(sizes: Sizes, notes: Notes, jobs: Sequence[Job]) -> Sequence[Job]:
    try:
        return sizes.describe(notes, jobs)
    except Exception:
        warn("the sizes of a run's modules could not be worked out", traceback=True)
        return jobs


def _fail(jobs: Run | Tap, job: Job, error: BaseException) -> None:
    if is_control_flow(error):
        jobs.end(job)
    else:
        jobs.fail(job, error)


def _prepare(
    module: Any, model: Model | None, args: Arguments, kwargs: Keywords
) -> Outermost | None:
    """Return None for a module that is no model, but may call one."""
    try:
        if not is_inference():
            return Outermost(None)
        if model is None or model.automatic:
            is_in_training_mode = getattr(module, "training", False)  # Frozen TorchScript has none.
            is_replica = "_is_replica" in own_state(
                module
            )  # `DataParallel` makes new ones each time.
            if is_in_training_mode and not is_replica and not _has_weights(module):
                return None  # A loss, a transform or a wrapper, which nobody puts in eval mode.
            if is_replica or (is_in_training_mode and _is_trained(module)):
                return Outermost(None)
        if model is None and (adopt := Automatic.adopt) is not None:
            model = adopt(module)
        outer = Outermost(model)
        if model is not None:
            outer.device = device_among((*args, *kwargs.values()), CPU)
            if outer.device is CPU:  # The model may move its own inputs.
                outer.device = device_among((model.first_weight(module),), CPU)
            tap = None if model.operators is None else Tap(model.operators, outer.device)
            shapes = shapes_of(args, kwargs, model.input_names)
            outer.run = model.traced.run(lambda: shapes, jobs=tap, target=module)
            outer.jobs = tap or outer.run
    except Exception:
        warn("a call of %s could not be traced", type(module).__name__, traceback=True)
        return Outermost(None)
    return outer


def _has_weights(module: Any) -> bool:
    packed = (hasattr(one, "_packed_params") for one in module.modules())  # by quantising
    return _first_with_weights(module) is not None or any(packed)


def _is_trained(module: Any) -> bool:
    """Say whether a module in training mode is being trained, and so is not traced with no code."""
    if (is_training := torch.is_grad_enabled()) and not _warned_of_training:
        _warned_of_training.add(kind := type(module).__name__)
        logger.warning(
            "otel-infer does not trace %s, nor any other module that is called in training mode"
            " with gradients on. If this is inference, call eval() and use torch.inference_mode()",
            kind,
        )
    return bool(is_training)


def _first_with_weights(module: Any) -> Any:
    owners = (one for one in module.modules() if tensor_among(one._parameters.values()) is not None)
    return next(owners, None)


@never_compiled
def _call_within(
    outer: Outermost, callback: object, call: Call, args: Arguments, kwargs: Keywords
) -> Any:
    # A signal's exception can follow any call, and would lose a token on its way to a variable.
    before = outermost.get()
    try:
        outermost.set(outer)
        swap_callback(callback)
        return call(*args, **kwargs)
    finally:
        outer.ended, outer.quiet, outer.usual = True, False, None
        try:
            swap_callback(None)
        finally:
            outermost.set(before)


def _device_of_call(module: Any, args: Arguments, default: Any) -> Any:
    try:
        return device_among(module._parameters.values() or args, default)
    except Exception:  # A subclass of Tensor can refuse any question.
        warn("the device of a %s is unknown", type(module).__name__, traceback=True)
        return default


def call_timed(
    outer: Outermost,
    site: Site,
    device: Any,
    call: Call,
    args: Arguments,
    kwargs: Keywords,
    module: Any = None,
) -> Any:
    """Make the call as a job of the outermost call's run."""
    job, waited = site.on_cpu, False
    if device is not CPU:
        # Without this wait, the job would be charged for work queued before it.
        waited = outer.waits and devices.is_asynchronous(device) and devices.wait_for(device)
        job = site.job(device, waited)
    run, jobs, inputs = outer.run, outer.jobs, None
    if (notes := outer.notes) is not None and module is not None:
        inputs, place = tensors_in((args, kwargs)) if run.detailed else None, next(outer.places)
    try:
        jobs.begin(job)
        output = call(*args, **kwargs)
        if waited and not devices.wait_for(device):
            run.set_job_attribute(job, names.TIME_KIND, names.LAUNCH_TIME)
    except BaseException as error:
        if waited:
            run.set_job_attribute(job, names.TIME_KIND, names.LAUNCH_TIME)
        _fail(jobs, job, error)
        raise
    jobs.end(job)
    if notes is not None and inputs is not None:
        notes[place] = job, (inputs, tensors_in(output), tensors_in(module._parameters))
    return output
