"""Finds the SDK's tracer behind a provider's, and makes from it the one for job spans."""

import copy
from typing import Any, Final

from opentelemetry import trace
from opentelemetry.sdk.trace import Tracer, sampling
from opentelemetry.sdk.trace.id_generator import IdGenerator

from otel_infer._model import attributes as names
from otel_infer._model.ids import new_trace_id
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._version import __version__

_MOST_WRAPPERS: Final = 4


def _is(thing: object, kind: type) -> bool:
    """Unlike `isinstance`, this is not taken in by a proxy."""
    return issubclass(type(thing), kind)


def _path_to_sdk(tracer: object, depth: int = _MOST_WRAPPERS) -> list[str] | None:
    """The names of the members that lead from a vendor's tracer to the SDK's within it."""
    if _is(tracer, Tracer):
        return []
    members = ["__wrapped__"] if hasattr(tracer, "__wrapped__") else getattr(tracer, "__dict__", ())
    for name in list(members) if depth else ():
        inner = getattr(tracer, name)
        if isinstance(inner, trace.Tracer) and (path := _path_to_sdk(inner, depth - 1)) is not None:
            return [name, *path]
    return None


def sdk_tracer_in(tracer: Any) -> Tracer | None:
    if (path := _path_to_sdk(tracer)) is None:
        return None
    for name in path:
        tracer = getattr(tracer, name)
    return tracer  # type: ignore[no-any-return]


class _GivenIds(IdGenerator):
    next_span_id = 1

    def generate_span_id(self) -> int:
        return self.next_span_id

    def generate_trace_id(self) -> int:
        return new_trace_id()


class JobTracer:
    """The provider's tracer, but with our ids and no sampler. Raises TypeError if it cannot be.

    As it comes, it would draw on the global `random`, and its sampler would leave orphans. A
    vendor's wrappers stay around it, since they may mask attributes or add them.
    """

    def __init__(self, provider: trace.TracerProvider) -> None:
        given, again = (provider.get_tracer(names.SCOPE_NAME, __version__) for _ in range(2))
        if (path := _path_to_sdk(given)) is None:
            raise TypeError("its tracer is not built on the OpenTelemetry SDK's")
        self.ids = _GivenIds()
        self.is_wrapped = bool(path)
        self.tracer: trace.Tracer = given
        self._holder: Any = self
        *to_wrappers, self._member = "tracer", *path
        for name, inner in zip(to_wrappers, path, strict=True):
            wrapper = getattr(self._holder, name)
            if (
                wrapper is again
            ):  # The provider gives it to others too, so it is not ours to change.
                setattr(self._holder, name, wrapper := _copy_of(wrapper))
            self._holder, again = wrapper, getattr(again, inner)
        self._original: Any = None
        self._own: Any = None

    def refresh(self) -> Tracer | None:
        """The SDK's tracer that job spans now come from, if there is still one.

        Ask for each run: a wrapper is given another tracer when its provider is configured again.
        """
        found = getattr(self._holder, self._member)
        if found is not self._own:
            if not _is(found, Tracer):
                return None
            self._original, self._own = found, copy.copy(found)
            self._own.sampler, self._own.id_generator = sampling.ALWAYS_ON, self.ids
            setattr(self._holder, self._member, self._own)
        self._own.resource = self._original.resource  # It is replaced after a fork.
        return self._own  # type: ignore[no-any-return]


def _copy_of(wrapper: object) -> Any:
    try:
        copied = copy.copy(wrapper)
    except Exception:
        pass_on_interruption()
        copied = wrapper
    # A proxy may pass the copying on to what it wraps.
    if copied is wrapper or type(copied) is not type(wrapper):
        raise TypeError("its tracer is shared, and cannot be copied")
    return copied
