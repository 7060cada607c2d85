"""The slot in C answers a module's call by itself, and leaves other readers to Python."""

import gc
import sys
import weakref
from collections import UserDict
from contextvars import ContextVar
from types import MethodType, SimpleNamespace

import pytest

from support.needs import need_module


class Interceptor:
    bypassable, idle = True, False

    def __call__(self, module):
        pass


def module_call(module):
    return module.slot


def read(module):
    return "python"


@pytest.fixture(autouse=True)
def _quick_collections():
    """Other tests leave millions of objects, which each `gc.collect` would go through."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def slot_class():
    return need_module("otel_infer._runtimes.torch._bypass", "a C compiler").Slot


@pytest.fixture
def rig(slot_class):
    interceptors, outermost = {}, ContextVar("outermost")
    arguments = (read, None, None, "slot", interceptors, outermost, module_call.__code__)
    module = type("Module", (), {"slot": slot_class(*arguments), "_call_impl": "own"})()
    interceptor = interceptors[id(module)] = Interceptor()
    return SimpleNamespace(**locals())


@pytest.mark.parametrize("stored", [None, "compiled"])
@pytest.mark.parametrize(
    ("skips_jobs", "bypassable", "idle", "answer"),
    [
        (True, True, False, None),
        (True, False, False, "bound"),
        (False, True, False, "bound"),
        (None, True, False, "bound"),
        (None, True, True, "own"),
    ],
)
def test_what_a_call_is_given(rig, stored, skips_jobs, bypassable, idle, answer):
    vars(rig.module)["slot"] = stored
    rig.interceptor.bypassable, rig.interceptor.idle = bypassable, idle
    rig.outermost.set(
        None
        if skips_jobs is None
        else SimpleNamespace(skips_jobs=skips_jobs, fast_path=None, too_deep=False)
    )
    bound = MethodType(rig.interceptor, rig.module)
    assert module_call(rig.module) == (bound if answer == "bound" else stored or answer)


def test_a_module_with_no_interceptor_is_intercepted_only_if_all_are(rig):
    other = type(rig.module)()
    assert module_call(other) is None
    rig.interceptors[0] = Interceptor()
    assert module_call(other) == MethodType(rig.interceptors[0], other)
    assert module_call(rig.module) == MethodType(rig.interceptor, rig.module)


def test_other_readers_and_compilers_get_the_python_getter(rig):
    slot = type(rig.module).slot
    assert rig.module.slot == "python"
    assert isinstance(slot, property)
    assert slot.fget == read


def test_misuse_is_refused(slot_class, rig):
    with pytest.raises(AttributeError, match="no getter"):
        slot_class.__new__(slot_class).__get__(rig.module)
    with pytest.raises(TypeError, match="already initialised"):
        type(rig.module).slot.__init__(*rig.arguments)
    with pytest.raises(AttributeError, match="__dict__"):
        type(rig.module).slot.__get__(1)
    rig.outermost.set(1)
    with pytest.raises(AttributeError, match="fast_path"):
        module_call(rig.module)


def test_no_reference_leaks(slot_class, rig):
    outer, stored = SimpleNamespace(fast_path=None), object()
    rig.outermost.set(outer)
    vars(rig.module)["slot"] = stored

    def counts():
        gc.collect()
        held = (rig.module, vars(rig.module), rig.interceptor, outer, stored, *rig.arguments[4:])
        return [sys.getrefcount(item) for item in held]

    before = counts()
    for number in range(100):
        outer.skips_jobs, rig.interceptor.idle = number % 2 == 0, number % 3 == 0
        module_call(rig.module)
        slot_class(*rig.arguments).__get__(rig.module)
    assert counts() == before


def test_members_in_slots_are_read_afresh_and_may_be_missing(rig):
    class Outer:
        __slots__ = ("fast_path", "skips_jobs")

    class Other:
        __slots__ = ("another", "fast_path", "skips_jobs")

    bound = MethodType(rig.interceptor, rig.module)
    for outer in (Outer(), Other(), Outer()):
        rig.outermost.set(outer)
        outer.fast_path = None
        for outer.skips_jobs in (True, False, True):
            assert module_call(rig.module) == (None if outer.skips_jobs else bound)
        del outer.skips_jobs
        with pytest.raises(AttributeError, match="skips_jobs"):
            module_call(rig.module)


class Tensor:
    def __init__(self, is_cpu):
        self.is_cpu, self.dtype, self.shape = is_cpu, float, (2, 3)


@pytest.mark.parametrize("fault", [None, "begin", "call", "end", "fail", "mode"])
@pytest.mark.parametrize("is_picked", [False, True])
def test_the_fast_path_times_a_call_and_leaks_nothing_whatever_fails(rig, fault, is_picked):
    steps_taken, job, output, x = [], object(), object(), Tensor(True)

    def step(name, result=None):
        def act(*_, **__):
            steps_taken.append(name)
            if name == fault or (name, fault) == ("call", "fail"):
                raise LookupError(name)
            return result

        return act

    bypass = sys.modules[rig.slot_class.__module__]
    sites = bypass.Sites(((weakref.ref(rig.module), rig.interceptor, job),))
    steps = (step("begin"), step("end"), step("fail"), bypass.NoteLog(sites), is_picked, True)
    of_torch = (step("callback"), step("mode", False), Tensor, Tensor, UserDict)
    fast_path = (sites, None, *steps, *of_torch)
    rig.outermost.set(SimpleNamespace(skips_jobs=False, fast_path=fast_path))
    vars(rig.module).update(_parameters={}, _call_impl=step("call", output))

    def call():
        steps_taken.clear()
        try:
            return module_call(rig.module)(x, keyword=x)
        except LookupError as error:
            return str(error)

    def counts():
        gc.collect()
        return [sys.getrefcount(item) for item in (job, output, x, rig.module, rig.interceptor)]

    assert call() == (fault or output)
    assert [name for name in steps_taken if name not in ("mode", "callback")] == {
        "begin": ["begin", "fail"],
        "call": ["begin", "call", "fail"],
        "fail": ["begin", "call", "fail"],
        "mode": [],
    }.get(fault, ["begin", "call", "end"])
    before = counts()
    for _ in range(100):
        call()
    assert counts() == before


@pytest.mark.parametrize("within", ["nothing", "begins another", "finishes", "is full"])
def test_the_fast_path_writes_to_a_recorder_and_leaves_the_unusual_to_end(rig, native, within):
    def forward():
        if within == "begins another":
            recorder.begin(other)
        elif within == "finishes":
            recorder.finish(0, 2**62)

    job, other, ended = Interceptor(), Interceptor(), []
    recorder = native.Recorder(Interceptor, 0 if within == "is full" else 8, 0, int, print)
    bypass = sys.modules[rig.slot_class.__module__]
    sites = bypass.Sites(((weakref.ref(rig.module), rig.interceptor, job),))
    steps = None, ended.append, None, bypass.NoteLog(sites), False, False
    fast_path = sites, recorder, *steps, type(None), *[None] * 4
    rig.outermost.set(SimpleNamespace(skips_jobs=False, fast_path=fast_path))
    rig.module._call_impl, references = forward, sys.getrefcount(job)
    module_call(rig.module)()
    assert ended == ([] if within == "nothing" else [job])
    assert recorder.jobs() == {"is full": (), "begins another": (job, other)}.get(within, (job,))
    assert recorder.open_entries() == ([0, 1] if within == "begins another" else [])
    assert sys.getrefcount(job) == references + len(ended) + (within != "is full")


def test_a_module_at_the_address_of_a_dead_one_does_not_get_its_job(rig):
    dead = type(rig.module)()
    address, bypass = id(dead), sys.modules[rig.slot_class.__module__]
    sites = bypass.Sites(((weakref.ref(dead), rig.interceptor, object()),))
    fast_path = sites, *[None] * 4, bypass.NoteLog(sites), *[None] * 7
    rig.outermost.set(SimpleNamespace(skips_jobs=False, fast_path=fast_path))
    assert type(module_call(dead)).__name__ == "FastCall"
    del dead
    later = [type(rig.module)() for _ in range(100)]
    if address not in map(id, later):
        pytest.skip("this allocator does not reuse an address at once")
    assert [module_call(module) for module in later] == [None] * 100


def test_a_slot_in_a_cycle_is_collected(slot_class):
    holder = Interceptor()
    holder.slot = slot_class(
        read, None, None, "slot", {0: holder}, ContextVar("outermost"), read.__code__
    )
    watch = weakref.ref(holder)
    del holder
    gc.collect()
    assert watch() is None
