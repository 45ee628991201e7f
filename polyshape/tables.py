"""A bounded table for things that can be made again."""

from __future__ import annotations

import threading
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Table(dict[_Key, _Value]):
    """A dict that drops its oldest entry when it is full. Reading it takes no lock."""

    def __init__(self, limit: int = 4096) -> None:
        super().__init__()
        self._limit = limit
        self._lock = threading.Lock()

    def put(self, key: _Key, value: _Value) -> _Value | None:
        """Makes this the newest entry. Returns the value that had to go, if any."""
        with self._lock:
            self.pop(key, None)
            self[key] = value
            return self.pop(next(iter(self))) if len(self) > self._limit else None
