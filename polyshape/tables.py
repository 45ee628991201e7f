"""A bounded table for things that can be made again.

No cache library will do: cachetools and lru-dict are slower to read than a dict, and cachebox locks
each read, takes one bound and not two, and does not tell what it drops.
"""

from __future__ import annotations

import threading
from typing import TypeVar

MAX_BYTES = 128 * 2**20
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Table(dict[_Key, _Value]):
    """A dict that drops its oldest entries when it is full. Reading it takes no lock."""

    def __init__(self, limit: int = 4096) -> None:
        super().__init__()
        self._limit = limit
        self._lock = threading.Lock()
        self._sizes: dict[_Key, int] = {}
        self._bytes = 0

    def put(self, key: _Key, value: _Value, size: int = 0) -> list[_Value]:
        """Makes this, which holds `size` bytes, the newest entry. Returns those that had to go."""
        with self._lock:
            self.pop(key, None)
            self._bytes += size - self._sizes.get(key, 0)
            self[key], self._sizes[key] = value, size
            dropped = []
            while len(self) > self._limit or (self._bytes > MAX_BYTES and len(self) > 1):
                oldest = next(iter(self))
                self._bytes -= self._sizes.pop(oldest)
                dropped.append(self.pop(oldest))
            return dropped

    def discard(self, key: _Key) -> None:
        with self._lock:
            self.pop(key, None)
            self._bytes -= self._sizes.pop(key, 0)
