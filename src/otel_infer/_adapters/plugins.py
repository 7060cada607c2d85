"""Other packages' adapters. One that is broken gets a warning, and harms nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoint
from typing import Any

from otel_infer._adapters.interface import Host, Options
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import logger
from otel_infer._util.text import one_line

_FUNCTIONS = ("accepts", "instrument", "uninstrument", "instrument_all")


class Plugin:
    """An adapter that stands in for the one which an entry point names."""

    def __init__(self, entry: EntryPoint) -> None:
        self._entry = entry
        self._adapter: Any = None
        self._problem: str | None = None
        self._warned: set[str] = set()

    def accepts(self, target: object) -> bool:
        with self._guard("check an object"):
            return self._is_loaded() and bool(self._adapter.accepts(target))
        return False

    def instrument(self, host: Host, target: Any, options: Options) -> None:
        options.refuse_those_for_modules(f"objects of {self._entry.name}")
        with self._guard("instrument an object"):
            self._adapter.instrument(host, target, options)

    def uninstrument(self, target: Any) -> None:
        with self._guard("uninstrument an object"):
            self._adapter.uninstrument(target)

    def instrument_all(self, host: Host) -> Callable[[], None]:
        with self._guard("instrument its runtime"):
            if self._is_loaded():
                undo: Callable[[], None] = self._adapter.instrument_all(host)
                return self._guard("undo its work")(undo)
        return lambda: None

    def describe(self) -> str:
        """For `doctor`."""
        state = "" if self._is_loaded() else f", which is broken: {self._problem}"
        package = self._entry.dist
        source = f"{package.name} {package.version}" if package else self._entry.value
        return f"has an adapter from {source}{state}"

    def _is_loaded(self) -> bool:
        if self._adapter is None and self._problem is None:
            with self._guard("be loaded"):
                adapter = self._entry.load()
                if lacking := [name for name in _FUNCTIONS if not hasattr(adapter, name)]:
                    raise TypeError(f"it lacks {', '.join(lacking)}")
                self._adapter = adapter
        return self._adapter is not None

    @contextmanager
    def _guard(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            pass_on_interruption()
            self._problem = one_line(error)
            if doing not in self._warned:
                self._warned.add(doing)
                said = "the adapter %s could not %s: %s"
                logger.warning(said, self._entry.value, doing, self._problem, exc_info=True)
