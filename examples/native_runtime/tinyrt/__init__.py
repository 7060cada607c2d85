"""A small native runtime. It works the same whether or not otel-infer is installed."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from tinyrt import _native

# For a tracer to add to. Each is called with every model that is loaded.
on_load: list[Callable[["Model"], None]] = []


class Model:
    # For a tracer to replace. It is given each call's input.
    around_call: Callable[[Sequence[float]], AbstractContextManager[object]] = nullcontext

    def __init__(self) -> None:
        self.native = _native.load()
        for listener in on_load:
            listener(self)

    def __call__(self, values: Sequence[float]) -> list[float]:
        with self.around_call(values):
            return array("f", _native.run(self.native, array("f", values).tobytes())).tolist()
