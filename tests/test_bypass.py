"""The bypass in C passes a quiet call straight on, and leaves every other to Python."""

import gc
import inspect
import sys
from contextvars import ContextVar
from types import SimpleNamespace

import pytest

from support.needs import need_module


class Target:
    def work(self, *arguments, **keywords):
        if "fail" in keywords:
            raise keywords["fail"]
        return "direct", arguments, keywords


@pytest.fixture
def kind():
    in_c = need_module("otel_infer._runtimes.torch._bypass", "a C compiler")

    class Before(in_c.Bypass):
        def __call__(self, *arguments, **keywords):
            return "python", arguments, keywords

    return Before


@pytest.fixture
def scope():
    scope = ContextVar("scope")
    scope.set(SimpleNamespace(quiet=True))
    return scope


@pytest.mark.parametrize(
    ("held", "bypassable", "way"),
    [
        (SimpleNamespace(quiet=True), True, "direct"),
        (SimpleNamespace(quiet=True), False, "python"),
        (SimpleNamespace(quiet=False), True, "python"),
        (None, True, "python"),
    ],
)
def test_which_way_a_call_goes(kind, scope, held, bypassable, way):
    target = Target()
    before = kind(target, "work", scope)
    before.bypassable = bypassable
    scope.set(held)
    assert before(1, two=2) == (way, (1,), {"two": 2})


def test_a_compiler_still_finds_a_python_function(kind):
    assert inspect.isfunction(inspect.getattr_static(kind, "__call__"))


def test_the_target_is_held_weakly(kind, scope):
    before = kind(Target(), "work", scope)
    assert before.target() is None
    with pytest.raises(AttributeError, match="work"):
        before()


def test_misuse_is_refused(kind, scope):
    target = Target()
    with pytest.raises(TypeError, match="never initialised"):
        kind.__new__(kind)()
    with pytest.raises(TypeError, match="already initialised"):
        kind(target, "work", scope).__init__(target, "work", scope)
    with pytest.raises(TypeError, match="weak reference"):
        kind(1, "work", scope)
    scope.set(1)
    with pytest.raises(AttributeError, match="quiet"):
        kind(target, "work", scope)()


def test_no_reference_leaks(kind, scope):
    target, argument, held = Target(), object(), scope.get()

    def counts():
        gc.collect()
        return [sys.getrefcount(one) for one in (target, argument, held, scope, kind)]

    before = counts()
    for number in range(100):
        held.quiet = number % 2 == 0
        kind(target, "work", scope)(argument, key=argument)
        held.quiet = True
        with pytest.raises(KeyError):
            kind(target, "work", scope)(argument, fail=KeyError)
    assert counts() == before
