"""Turns each intercepted call of a module into a run, a job, or nothing.

The outermost call becomes a run, and those within it become its jobs. All of this is on a
request's path, where each Python call costs microseconds, since the model leaves the caches cold.
"""

import importlib
import itertools
import weakref
from collections import UserDict
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Final, NamedTuple

import torch

from otel_infer._adapters import DeviceRun, Host, Options, Run, TracedModel, current_stage, native
from otel_infer._adapters.calls import cached_shapes
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job
from otel_infer._model.symptoms import MASK_NAME, MIN_MASK_TOKENS
from otel_infer._runtimes.torch import compat, cuda, devices, inspection
from otel_infer._runtimes.torch.compat import (
    SLOT,
    current_callback,
    instance_dict,
    is_inference,
    may_have_mode,
    may_use_accelerator,
    never_compiled,
    swap_callback,
)
from otel_infer._runtimes.torch.devices import CPU, first_device, first_tensor
from otel_infer._runtimes.torch.layout import find_layout
from otel_infer._runtimes.torch.operators.hook import JobTable, OperatorSource
from otel_infer._runtimes.torch.shapes import JobSizer, Notes, declared_names, shapes_of, tensors_in
from otel_infer._util.log import logger, warn

RUNTIME: Final = "pytorch"

Call = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# The last items of `OutermostCall.fast_path`, by which the C code needs no import of PyTorch.
_OF_TORCH: Final = current_callback, may_have_mode, torch.Tensor, torch.nn.Parameter, UserDict
_UNTRACED: Final = "a call of %s could not be traced"
_MAX_DEPTH: Final = 24  # Each call that Python intercepts uses up the program's recursion limit.
_has_warned_of_training = False

bypass: Any = None  # the native module, if it was built
if native is not None:
    with suppress(ImportError):
        bypass = importlib.import_module("otel_infer._runtimes.torch._bypass")

# In zero-code mode, this instruments a module and returns its model.
auto_instrument: "Callable[[Any], InstrumentedModel] | None" = None


class CallSite:
    """A module's place in one model. It makes and caches the module's job for each device."""

    __slots__ = ("_jobs", "_on_new_job", "_path", "_type", "cpu_job")

    def __init__(
        self, path: str, operation_type: str, on_new_job: Callable[[Job], None] | None = None
    ) -> None:
        self._path, self._type, self._on_new_job = path, operation_type, on_new_job
        self._jobs: dict[tuple[str, bool], Job] = {}
        self.cpu_job = self.job(CPU, waited=False)

    def job(self, device: Any, waited: bool) -> Job:
        key = (device.type, waited)
        if key not in self._jobs:
            job = devices.make_job(self._path, self._type, device, waited)
            if self._on_new_job is not None:
                self._on_new_job(job)
            self._jobs.setdefault(key, job)
        return self._jobs[key]


class InstrumentedModel:
    """The settings and jobs of one instrumented module. It keeps no module alive."""

    # native/outermost.c reads several by their offsets.
    __slots__ = (
        *("__weakref__", "_gpus", "_weight_owner", "automatic", "device_time", "fast_sites"),
        *("fast_sites_of_step", "host", "input_names", "job_table", "mode_dependent", "name"),
        *("parts", "sites", "sizer", "synchronize", "traced"),
    )

    def __init__(self, host: Host, name: str, module: Any, options: Options, hook: Any) -> None:
        """`hook` is the operator hook's native module, or None to record only modules."""
        self.host, self.name = host, name
        self.synchronize, self.automatic = options.synchronize, options.automatic
        by_default = host.device_time and not (options.synchronize or options.operators)
        self.device_time = by_default if options.device_time is None else options.device_time
        self._gpus: dict[Any, set[int]] = {}  # by the device of its first weight
        self.input_names = frozenset(declared_names(module))
        self.traced = TracedModel(
            host,
            name,
            RUNTIME,
            detail_slows=options.synchronize,
            jobs_are_cheap=False,
            compile_ns=compat.compile_ns,
            version=options.version or inspection.version_of(module),
            runtime_version=str(torch.__version__),
            threads=torch.get_num_threads(),
            loaded=module,
        )
        self.mode_dependent = inspection.first_mode_dependent(module)
        self.sites: dict[Interceptor, CallSite] = {}
        self.fast_sites = self.fast_sites_of_step = None  # for native/fast_path.c
        self.parts: list[InstrumentedModel] = []  # submodules that are also called directly
        self.sizer = JobSizer(module)
        self.job_table = None if hook is None else JobTable(hook, self.sizer)
        self._weight_owner: Callable[[], Any] = type(None)
        if bypass is not None and (layout := find_layout(module)):
            bypass.set_tensor_layout(layout)

    def first_weight(self, module: Any) -> Any:
        """Return the model's first parameter, or None. The submodule that has it is cached."""
        if (owner := self._weight_owner()) is None:
            owner = _first_with_weights(module)
            owner = module if owner is None else owner
            self._weight_owner = weakref.ref(owner)
        return first_tensor(owner._parameters.values())

    def gpus(self, module: Any, device: Any) -> set[int]:
        """Return the indexes of the GPUs that hold its weights, and of that of its input."""
        first = first_device((self.first_weight(module),), CPU)
        if first not in self._gpus:
            held = {weight.device for weight in module.parameters()}
            self._gpus[first] = {one.index for one in held if one.type == "cuda"}
        return self._gpus[first] | {device.index}

    def add_site(self, interceptor: "Interceptor", path: str, operation_type: str) -> None:
        modules, module = self.sizer.modules, interceptor.module
        site = CallSite(path, operation_type, lambda job: modules.update({job: module}))
        self.sites[interceptor] = site

    def index_sites(self, root: "Interceptor") -> None:
        """Give the fast path its sites. In an engine's step, the model's own is no job."""
        if bypass is not None:
            sites = [(one.module, one, site.cpu_job) for one, site in self.sites.items()]
            self.fast_sites = bypass.Sites(tuple(sites))
            self.fast_sites_of_step = bypass.Sites(tuple(s for s in sites if s[1] is not root))


class OutermostCall:
    """The state of the outermost call, which those within it share. With no model, it is no run."""

    # The C code copies a blank one, and reads and sets members by their offsets.
    __slots__ = (
        "call_indexes",
        "depth",
        "device",
        "ended",
        "fast_path",
        "gpus",
        "may_train",
        "model",
        "notes",
        "root",
        "run",
        "sink",
        "skips_jobs",
        "synchronizes",
        "too_deep",
    )
    run: Run
    sink: Run | OperatorSource  # where its jobs are begun and ended
    gpus: set[int]  # on which it is timed, if its run is a `DeviceRun`

    def __init__(self, model: InstrumentedModel | None) -> None:
        self.model = model
        self.device = CPU
        self.root: Interceptor | None = None  # in an engine's step, its model's, which is no job
        self.notes: Notes | None = None  # of its calls' shapes, if it takes jobs
        self.call_indexes = itertools.count()  # of the calls that are jobs
        self.depth = 0  # of the calls that Python has intercepted
        # A task that the call started keeps its context after it has ended.
        self.ended = self.may_train = self.synchronizes = self.too_deep = False
        self.skips_jobs = True  # while it lasts, if it takes no jobs
        self.fast_path: tuple[Any, ...] | None = None  # while native/fast_path.c may time its calls


outermost: Final[ContextVar[OutermostCall | None]] = ContextVar("otel_infer.torch", default=None)


class Interceptor:
    """Traces the calls of one module. It holds that only weakly, so each call passes it in."""

    __slots__ = ("bypassable", "idle", "model", "module", "users")

    def __init__(self, module: Callable[[], Any]) -> None:
        self.module = module  # a weak reference, which removes this when the module dies
        self.model: InstrumentedModel | None = None  # set if the module is itself instrumented
        self.users = weakref.WeakSet[InstrumentedModel]()  # the models that have a site for it
        self.bypassable = True  # whether a run without jobs may leave this out
        self.idle = False  # whether every call may

    @never_compiled
    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = instance_dict(module).get(SLOT)
        if call is None:
            call = module._call_impl
        outer = outermost.get()
        if outer is None or outer.ended:
            return call_outermost(module, self.model, call, args, kwargs)
        if self is outer.root:
            return call(*args, **kwargs)
        if outer.depth >= _MAX_DEPTH:
            return _call_untraced(call, args, kwargs)
        site = None if outer.model is None else outer.model.sites.get(self)
        # Zero-code mode traces only what is outermost.
        if site is None and (model := self.model) is not None and not model.automatic:
            return call_outermost(module, model, call, args, kwargs)
        try:
            outer.depth += 1
            # With a callback, this is between subgraphs, where only the compile backend makes jobs.
            if site is None or outer.skips_jobs or current_callback() is not None:
                return call(*args, **kwargs)
            device = _device_of_call(module, args, outer.device)
            return call_as_job(outer, site, device, call, args, kwargs, module)
        finally:
            outer.depth -= 1


@never_compiled
def _call_untraced(call: Call, args: Args, kwargs: Kwargs) -> Any:
    """Make a call within which nothing is intercepted, since it is nested too deeply."""
    before, untraced = outermost.get(), OutermostCall(None)
    untraced.too_deep = True
    try:
        outermost.set(untraced)
        return call(*args, **kwargs)
    finally:
        untraced.ended, untraced.skips_jobs = True, False
        outermost.set(before)


def is_within_a_call() -> bool:
    return (outer := outermost.get()) is not None and not outer.ended


@never_compiled
def _call_outermost(
    module: Any, model: InstrumentedModel | None, call: Call, args: Args, kwargs: Kwargs
) -> Any:
    """Make a call that is no job of another, as a run if the module is a model doing inference.

    Dynamo's frame callback is off for our own code, and back on for the call.
    """
    if model is None and auto_instrument is None:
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
        operators = outer.sink if isinstance(outer.sink, OperatorSource) else None
        try:
            with outer.run as run:
                outer.skips_jobs = not run.takes_jobs
                outer.synchronizes = outer.model.synchronize and run.detailed
                within = _call_within if outer.device is CPU else _call_on_device
                if not run.takes_jobs:
                    return within(outer, callback, call, args, kwargs)
                try:
                    _prepare_jobs(outer, outer.model)
                    return within(outer, callback, call, args, kwargs)
                finally:
                    if operators is not None:
                        operators.close()
        finally:
            outer.notes = outer.fast_path = None
            if operators is not None:
                operators.clear_errors()
    finally:
        swap_callback(callback)


@never_compiled
def _call_on_device(
    outer: OutermostCall, callback: object, call: Call, args: Args, kwargs: Kwargs
) -> Any:
    """Make the outermost call, and say on its run whether the time includes the device's work."""
    if not devices.is_asynchronous(outer.device):
        return _call_within(outer, callback, call, args, kwargs)
    if isinstance(outer.run, DeviceRun):
        return _call_between_events(outer.run, outer, callback, call, args, kwargs)
    waited = False
    try:
        output = _call_within(outer, callback, call, args, kwargs)
        waited = outer.synchronizes and devices.wait_for(outer.device)
        return output
    finally:
        if waited:
            outer.run.set_attribute(names.TIME_KIND, names.SYNCHRONIZED_TIME)
        else:
            outer.run.mark_launched()


@never_compiled
def _call_between_events(
    run: DeviceRun, outer: OutermostCall, callback: object, call: Call, args: Args, kwargs: Kwargs
) -> Any:
    """Make the outermost call, and leave its run with a timer only if both ends were marked."""
    timer, is_timed = cuda.EventTimer(), False
    try:
        if run.can_wait and timer.start(outer.gpus):
            run.timer = timer
        output = _call_within(outer, callback, call, args, kwargs)
        is_timed = run.timer is not None and timer.stop()
        return output
    finally:
        if not is_timed:
            run.timer = None
            timer.release()


def _prepare_jobs(outer: OutermostCall, model: InstrumentedModel) -> None:
    """Set up the notes, the operator hook and the fast path, for a run that takes jobs."""
    run, notes = outer.run, Notes()
    try:
        sites = model.fast_sites if outer.root is None else model.fast_sites_of_step
        log = bypass and bypass.NoteLog(sites)
        outer.call_indexes = log or outer.call_indexes
        outer.notes, run.describe_jobs = notes, partial(model.sizer.describe, notes, log)
        if isinstance(outer.sink, OperatorSource) and not outer.sink.open(run.buffer):
            outer.sink = run
        if outer.device is CPU:
            sink, is_picked = outer.sink, run.detailed
            recorder = run._native_recorder() if bypass and sink is run else None
            timing = sites, recorder, sink.begin, sink.end, partial(_fail, sink)
            checks_devices = is_picked or may_use_accelerator()
            # In the order of the enum in native/fast_path.h.
            outer.fast_path = *timing, log, is_picked, checks_devices, *_OF_TORCH
    except Exception:
        warn("a run of %r may lack its sizes or operators", model.name, traceback=True)
        outer.sink = run


def _fail(sink: Run | OperatorSource, job: Job, error: BaseException) -> None:
    if compat.is_control_flow(error):
        sink.end(job)
    else:
        sink.fail(job, error)


def _prepare(
    module: Any, model: InstrumentedModel | None, args: Args, kwargs: Kwargs
) -> OutermostCall | None:
    """Return an outermost call's state, or None for a module that is no model but may call one."""
    try:
        if not is_inference():
            return OutermostCall(None)
        if model is None or model.automatic:
            is_in_training_mode = getattr(module, "training", False)  # Frozen TorchScript has none.
            # `DataParallel` makes new replicas for each call.
            is_replica = "_is_replica" in instance_dict(module)
            if is_in_training_mode and not is_replica and not _has_weights(module):
                return None  # A loss, a transform or a wrapper, which nobody puts in eval mode.
            if is_replica or (is_in_training_mode and _is_trained(module)):
                return OutermostCall(None)
        if model is None and (instrument := auto_instrument) is not None:
            model = instrument(module)
        outer = OutermostCall(model)
        if model is not None:
            outer.device = first_device((*args, *kwargs.values()), CPU)
            if outer.device is CPU:  # The model may move its own inputs.
                outer.device = first_device((model.first_weight(module),), CPU)
            table = model.job_table
            operators = None if table is None else OperatorSource(table, outer.device)
            shapes = shapes_of(args, kwargs, model.input_names)
            if (threads := torch.get_num_threads()) != model.traced.threads:
                model.traced.set_threads(threads)
            layer = model.mode_dependent()
            outer.may_train = torch.is_grad_enabled() or (layer is not None and layer.training)
            for name, shape in shapes or ():
                if name == MASK_NAME and len(shape) == 2 and shape[0] * shape[1] >= MIN_MASK_TOKENS:
                    inspection.note_mask(model.traced.symptoms, args, kwargs)
            if model.device_time and outer.device is not CPU and cuda.can_time(outer.device):
                outer.gpus = model.gpus(module, outer.device)
                outer.run = outer.sink = model.traced.device_run(lambda: shapes, module)
            else:
                outer.run = model.traced.run(lambda: shapes, jobs=operators, target=module)
                outer.sink = operators or outer.run
    except Exception:
        warn(_UNTRACED, type(module).__name__, traceback=True)
        return OutermostCall(None)
    return outer


def _has_weights(module: Any) -> bool:
    packed = (hasattr(sub, "_packed_params") for sub in module.modules())  # Quantising packs them.
    return _first_with_weights(module) is not None or any(packed)


def _is_trained(module: Any) -> bool:
    """Say whether a module in training mode is being trained, and so is not traced with no code."""
    global _has_warned_of_training
    if (is_training := torch.is_grad_enabled()) and not _has_warned_of_training:
        _has_warned_of_training = True
        logger.warning(
            "otel-infer does not trace %s, nor any other module that is called in training mode"
            " with gradients on. If this is inference, call eval() and use torch.inference_mode()",
            type(module).__name__,
        )
    return bool(is_training)


def _first_with_weights(module: Any) -> Any:
    owners = (sub for sub in module.modules() if first_tensor(sub._parameters.values()) is not None)
    return next(owners, None)


@never_compiled
def _call_within(
    outer: OutermostCall, callback: object, call: Call, args: Args, kwargs: Kwargs
) -> Any:
    """Make the outermost call itself, with its state current and Dynamo's callback restored."""
    # A signal's exception can follow any call, and would lose a token on its way to a variable.
    before = outermost.get()
    try:
        outermost.set(outer)
        swap_callback(callback)
        output = call(*args, **kwargs)
    finally:
        outer.ended, outer.skips_jobs, outer.fast_path = True, False, None
        try:
            swap_callback(None)
        finally:
            outermost.set(before)
    # Only the output tells, since `forward` may turn gradients off itself.
    if outer.may_train and (model := outer.model) is not None:
        inspection.note_training(model.traced.symptoms, model.mode_dependent(), output)
    return output


def _device_of_call(module: Any, args: Args, default: Any) -> Any:
    try:
        return first_device(module._parameters.values() or args, default)
    except Exception:  # A subclass of Tensor can raise for any attribute.
        warn("the device of a %s is unknown", type(module).__name__, traceback=True)
        return default


@never_compiled
def _call_job_between_events(
    run: DeviceRun,
    timer: cuda.EventTimer,
    job: Job,
    device: Any,
    call: Call,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    start = timer.start_job(device)
    try:
        return call(*args, **kwargs)
    finally:
        if start is not None:
            timer.stop_job(device, start, run.index_of(job))


def call_as_job(
    outer: OutermostCall,
    site: CallSite,
    device: Any,
    call: Call,
    args: Args,
    kwargs: Kwargs,
    module: Any = None,
) -> Any:
    """Make the call as a job of the outermost call's run."""
    job, waited, run = site.cpu_job, False, outer.run
    if device is not CPU:
        # Without this wait, the job would be charged for work queued before it.
        waited = outer.synchronizes and devices.is_asynchronous(device) and devices.wait_for(device)
        job = site.job(device, waited)
        if isinstance(run, DeviceRun) and run.detailed and isinstance(run.timer, cuda.EventTimer):
            call = partial(_call_job_between_events, run, run.timer, job, device, call)
    sink, inputs = outer.sink, None
    if (notes := outer.notes) is not None and module is not None:
        inputs = tensors_in((args, kwargs)) if run.detailed else None
        index = next(outer.call_indexes)
    try:
        sink.begin(job)
        output = call(*args, **kwargs)
        if waited and not devices.wait_for(device):
            run.set_job_attribute(job, names.TIME_KIND, names.LAUNCH_TIME)
    except BaseException as error:
        if waited:
            run.set_job_attribute(job, names.TIME_KIND, names.LAUNCH_TIME)
        _fail(sink, job, error)
        raise
    sink.end(job)
    if notes is not None and inputs is not None:
        notes[index] = job, (inputs, tensors_in(output), tensors_in(module._parameters))
    return output


def _report_fault(module: Any, error: BaseException) -> None:
    """Log what the C code has caught, unless a signal handler raised it."""
    try:
        raise error
    except Exception:
        warn(_UNTRACED, type(module).__name__, traceback=True)
    finally:
        del error  # Its traceback holds this frame, and the caller's tensors.


class _Parts(NamedTuple):
    """What native/outermost.c uses. It lists the same fields, in order."""

    general: Call = _call_outermost
    of_torch: tuple[object, ...] = _OF_TORCH
    is_inference: Call = is_inference
    may_use_accelerator: Call = may_use_accelerator
    count_threads: Call = torch.get_num_threads
    has_gradients: Call = torch.is_grad_enabled
    check_shapes: Call = cached_shapes
    note_mask: Call = inspection.note_mask
    run_type: Call = Run
    blank_call: OutermostCall = OutermostCall(None)
    outermost: object = outermost
    fail_job: Call = _fail
    source_type: Call = OperatorSource
    prepare_jobs: Call = _prepare_jobs
    report_fault: Call = _report_fault
    slot_name: str = SLOT
    current_stage: object = current_stage


_CALLERS: Final = bypass.outermost_callers(_Parts()) if bypass else (_call_outermost, None)
call_outermost: Final[Call] = _CALLERS[0]
intercept_outermost: Final = _CALLERS[1]  # for native/bypass.c
