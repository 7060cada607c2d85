"""Caches whose entries are bounded for the whole process, however many models it has."""

import weakref
from typing import Any, Final, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_MAX_ENTRIES: Final = 32768  # about 20 MB of jobs


class ShapeCache(dict[Key, Value]):
    """Holds what one model has made for each shape. Once all hold too much, all are emptied.

    It takes no lock, since a race only makes an entry be made again.
    """

    _all: Final[weakref.WeakValueDictionary[int, Any]] = weakref.WeakValueDictionary()
    _entries = 0

    def __init__(self) -> None:
        super().__init__()
        self._all[id(self)] = self

    def put(self, key: Key, value: Value, weight: int = 1) -> Value:
        if ShapeCache._entries > _MAX_ENTRIES:
            ShapeCache._entries = 0
            for held in self._all.valuerefs():
                (held() or {}).clear()
        ShapeCache._entries += 0 if key in self else weight
        self[key] = value
        return value
