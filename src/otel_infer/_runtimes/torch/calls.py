"""What happens when an instrumented module is called: it becomes a run, a job, or nothing."""

import weakref
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from itertools import chain
from typing import Any, Final

import torch

from otel_infer._adapters import Host, Run, TracedModel
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job
from otel_infer._model.shapes import NamedShapes
from otel_infer._runtimes.torch import devices
from otel_infer._runtimes.torch.compat import (
    SLOT,
    compile_ns,
    current_callback,
    is_autocasting,
    is_capturing,
    may_have_mode,
    never_compiled,
    plain_tensors,
    swap_callback,
)
from otel_infer._runtimes.torch.devices import CPU, device_among, tensor_among
from otel_infer._runtimes.torch.operators.tap import Operators, Tap
from otel_infer._runtimes.torch.shapes import shapes_of, tensors_in
from otel_infer._runtimes.torch.sizes import Measured, Sizes
from otel_infer._util.log import warn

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
)


class Site:
    """A module's place in one model, and the jobs made for it there."""

    __slots__ = ("_jobs", "_path", "_type", "on_cpu")

    def __init__(self, path: str, operation_type: str) -> None:
        self._path = path
        self._type = operation_type
        self._jobs: dict[tuple[str, bool], Job] = {}
        self.on_cpu = self.job(CPU, waited=False)

    def job(self, device: Any, waited: bool) -> Job:
        key = (device.type, waited)
        if key not in self._jobs:
            self._jobs.setdefault(key, devices.make_job(self._path, self._type, device, waited))
        return self._jobs[key]


class Model:
    """The settings of one instrumented module. It keeps no module alive."""

    def __init__(
        self, host: Host, name: str, synchronize: bool, automatic: bool, hook: Any
    ) -> None:
        """`hook` is the operator hook, or None for modules alone."""
        self.host = host
        self.name = name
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
        self.parts: list[Model] = []  # submodules that are also called by themselves
        self.sizes = Sizes()
        self.operators = None if hook is None else Operators(hook)


class Outermost:
    """The call that the current context is within. Without a model, it is not traced."""

    __slots__ = (
        "device",
        "ended",
        "jobs",
        "measured",
        "model",
        "quiet",
        "run",
        "shapes",
        "usual",
        "waits",
        "weight",
    )
    run: Run
    jobs: Run | Tap  # takes them
    shapes: NamedShapes | None
    weight: Any  # the model's first, or None

    def __init__(self, model: Model | None) -> None:
        self.model = model
        self.device = CPU
        self.measured: list[Measured] | None = None  # in the few runs that measure sizes
        # A task that the call started keeps its context after it has ended.
        self.ended = self.waits = False
        self.quiet = True  # while it lasts, if it takes no jobs
        self.usual: tuple[Any, ...] | None = None  # while native/usual_call.c may time its calls


outermost: Final[ContextVar[Outermost | None]] = ContextVar("otel_infer.torch", default=None)


class Automatic:
    """In zero-code mode, `adopt` instruments a module and returns its model."""

    adopt: Callable[[Any], Model] | None = None


class Interceptor:
    """What is known of one module. It cannot run that module: each call brings its own."""

    __slots__ = ("_watch", "bypassable", "idle", "model", "users")

    def __init__(self, watch: object) -> None:
        self._watch = watch  # kept alive, so that it removes this when the module dies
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
        site = None if outer.model is None else outer.model.sites.get(self)
        if site is None:
            # Zero-code mode traces only what is outermost.
            if (model := self.model) is not None and not model.automatic:
                return call_outermost(module, model, call, args, kwargs)
        # With a callback, this is between two subgraphs, where only the compile backend makes jobs.
        elif not outer.quiet and current_callback() is None:
            device = _device_of_call(module, args, outer.device)
            if outer.measured is not None:
                return _call_measured(outer, module, site, device, call, args, kwargs)
            return call_timed(outer, site, device, call, args, kwargs)
        return call(*args, **kwargs)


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
        if outer.model is None:
            return _call_within(outer, callback, call, args, kwargs)
        tap = outer.jobs if isinstance(outer.jobs, Tap) else None
        try:
            with outer.run as run:
                outer.quiet, outer.waits = (
                    not run.takes_jobs,
                    outer.model.synchronize and run.detailed,
                )
                if not run.takes_jobs:
                    return _call_on_device(outer, callback, call, args, kwargs)
                try:
                    _prepare_jobs(outer, outer.model, args, kwargs)
                    return _call_on_device(outer, callback, call, args, kwargs)
                finally:
                    if tap is not None:
                        tap.close()
                    if outer.measured is not None:
                        _learn_sizes(outer, outer.model.sizes, args, kwargs)
        finally:
            outer.measured = outer.weight = outer.usual = None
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


def _prepare_jobs(outer: Outermost, model: Model, args: Arguments, kwargs: Keywords) -> None:
    run, sizes = outer.run, model.sizes
    try:
        is_due = run.detailed or sizes.wanted
        if is_due and sizes.should_measure(_signature(outer, args, kwargs)[0], run.detailed):
            outer.measured = []
        # Few runs are kept, so their signatures can wait.
        run.describe_jobs = lambda jobs: sizes.describe(_signature(outer, args, kwargs)[0], jobs)
        if isinstance(outer.jobs, Tap) and not outer.jobs.open(run.buffer):
            outer.jobs = run
        if outer.device is CPU and outer.measured is None:
            jobs = outer.jobs
            outer.usual = model.on_cpu, jobs.begin, jobs.end, jobs.fail, *_OF_TORCH
    except Exception:
        warn("a run of %r may lack its sizes or operators", model.name, traceback=True)
        outer.jobs = run


def _learn_sizes(outer: Outermost, sizes: Sizes, args: Arguments, kwargs: Keywords) -> None:
    try:
        outer.run.describe_jobs = sizes.learn(
            *_signature(outer, args, kwargs), outer.measured or []
        )
    except Exception:
        warn("the sizes of a run of %r could not be learned", outer.run.model, traceback=True)


def _signature(outer: Outermost, args: Arguments, kwargs: Keywords) -> tuple[Hashable, Hashable]:
    """What the shapes and types of a run's tensors depend on, and what the types alone do."""
    with plain_tensors():
        values = (outer.weight, *args, *kwargs.values())
        kinds = [value.dtype for value in values if issubclass(type(value), torch.Tensor)]
    precision = outer.device.type, is_autocasting(), *kinds
    given = chain(enumerate(args), kwargs.items())
    switches = tuple(pair for pair in given if type(pair[1]) in (int, bool))
    return None if outer.shapes is None else (outer.shapes, precision, switches), precision


def _prepare(module: Any, model: Model | None, args: Arguments, kwargs: Keywords) -> Outermost:
    try:
        if is_capturing() or ((model is None or model.automatic) and _is_passed_over(module)):
            return Outermost(None)
        if model is None and (adopt := Automatic.adopt) is not None:
            model = adopt(module)
        outer = Outermost(model)
        if model is not None:
            outer.device = device_among(chain(args, kwargs.values()), CPU)
            outer.weight = _first_weight(module)
            if outer.device is CPU:  # The model may move its own inputs.
                outer.device = device_among([outer.weight], CPU)
            tap = None if model.operators is None else Tap(model.operators, outer.device)
            outer.shapes = shapes = shapes_of(args, kwargs)
            outer.run = model.traced.run(lambda: shapes, jobs=tap, target=module)
            outer.jobs = tap or outer.run
    except Exception:
        warn("a call of %s could not be traced", type(module).__name__, traceback=True)
        return Outermost(None)
    return outer


def _is_passed_over(module: Any) -> bool:
    """By zero-code mode. `DataParallel` makes new replicas for every call."""
    return bool(module.training) or "_is_replica" in own_state(module)


def _first_weight(module: Any) -> Any:
    """Cheaper than `module.parameters()`, which is a stack of generators."""
    weight = tensor_among(module._parameters.values())
    for child in module._modules.values():
        if weight is not None:
            break
        weight = None if child is None else _first_weight(child)
    return weight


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


def _call_measured(
    outer: Outermost,
    module: Any,
    site: Site,
    device: Any,
    call: Call,
    args: Arguments,
    kwargs: Keywords,
) -> Any:
    measured: Any = outer.measured
    job = site.job(device, outer.waits and devices.is_asynchronous(device))
    measured.append(row := [job, module, tensors_in((args, kwargs)), None])
    output = call_timed(outer, site, device, call, args, kwargs)
    row[3] = tensors_in(output)
    return output


def call_timed(
    outer: Outermost, site: Site, device: Any, call: Call, args: Arguments, kwargs: Keywords
) -> Any:
    """Make the call as a job of the outermost call's run."""
    job, waited = site.on_cpu, False
    if device is not CPU:
        # Without this wait, the job would be charged for work queued before it.
        waited = outer.waits and devices.is_asynchronous(device) and devices.wait_for(device)
        job = site.job(device, waited)
    run, jobs = outer.run, outer.jobs
    try:
        jobs.begin(job)
        output = call(*args, **kwargs)
        if waited and not devices.wait_for(device):
            run.set_job_attribute(job, names.TIME_KIND, names.LAUNCH_TIME)
    except BaseException as error:
        if waited:
            run.set_job_attribute(job, names.TIME_KIND, names.LAUNCH_TIME)
        jobs.fail(job, error)
        raise
    jobs.end(job)
    return output
