"""Remembers what is made of a value that recurs from row to row, such as a list of tools."""

import marshal
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Made = TypeVar("_Made")
_MOST_BYTES = 2**23
CANONICAL = 2  # the last version of marshal in which equal values have equal bytes


class Recurring(Generic[_Made]):
    """Caches a pure function of plain data. Unlike `lru_cache` it is bounded by size, and starts afresh when full.

    It raises `ValueError` for a value that is more than plain data. With `is_tree`, no value holds one object many
    times over, so its key can spell it out, and equal values have equal keys.
    """

    def __init__(self, function: Callable[[Any], _Made], *, is_tree: bool = False) -> None:
        self._function, self._version, self._size = function, CANONICAL if is_tree else marshal.version, 0
        self._entries: dict[bytes | int, tuple[_Made, Any]] = {}

    def __call__(self, value: Any) -> _Made:
        """The function is given a copy."""
        if (entry := self._entries.get(key := marshal.dumps(value, self._version))) is None:
            entry = self._function(marshal.loads(key)), None
            self._keep(key, entry, len(key))
        return entry[0]

    def of_shared(self, value: Any) -> _Made:
        """The same for a value that nothing changes. It is known again by its identity, without a look inside."""
        if (entry := self._entries.get(id(value))) is None:
            entry = self(value), value
            self._keep(id(value), entry, len(marshal.dumps(value)))
        return entry[0]

    def _keep(self, key: bytes | int, entry: tuple[_Made, Any], size: int) -> None:
        self._size += size + 256
        if self._size > _MOST_BYTES:
            self._entries, self._size = {}, 0
        else:
            self._entries[key] = entry
