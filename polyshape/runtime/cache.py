"""The executables of one model, and the counts that `stats` reports."""

from __future__ import annotations

import collections
import dataclasses
import logging
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

MAX_EXECUTABLES = 512
MAX_PLANS = 4096

logger = logging.getLogger("polyshape")


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts since a model was made.

    Attributes:
        compiles: Executables built, by calls or by `warmup`.
        loads: Executables read from the artifact or the disk cache instead.
        hits: Calls that found their executable.
        misses: Calls that did not.
        evictions: Executables dropped, least recently used first, to stay within the limit.
        padding_waste: The share of padding in the dynamic arguments' elements, from 0 to 1.
    """

    compiles: int = 0
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    padding_waste: float = 0.0
    loads: int = 0


class Executables:
    """Safe to use from several threads. A compile holds up only the calls that need it."""

    def __init__(self, limit: int = MAX_EXECUTABLES) -> None:
        self.limit = limit
        self._lock = threading.Lock()
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._newest: tuple[Any, Any] = None, None
        self._building: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._counts: dict[str, int] = collections.defaultdict(int)

    @property
    def stats(self) -> Stats:
        with self._lock:
            counts = dict(self._counts)
        real, padded = counts.pop("real", 0), counts.pop("padded", 0)
        return Stats(**counts, padding_waste=1 - real / padded if padded else 0.0)

    def count(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counts[name] += amount

    def hit(self, key: Hashable, real: int, padded: int) -> Any:
        """The executable, or None, for a call whose dynamic arguments have these element counts."""
        with self._lock:
            if key is not self._newest[0]:  # Hashing a key is most of the cost.
                found = self._entries.get(key)
                if found is None:
                    return None
                self._entries.move_to_end(key)
                self._newest = key, found
            counts = self._counts
            counts["hits"] += 1
            counts["real"] += real
            counts["padded"] += padded
            return self._newest[1]

    def for_call(self, key: Hashable, build: Callable[[], Any], real: int, padded: int) -> Any:
        found = self.hit(key, real, padded)
        if found is None:
            self.count(misses=1, real=real, padded=padded)
            found = self.ensure(key, build)
        return found

    def ensure(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """The executable. Of several threads that miss it, one builds it."""
        with self._lock:
            turn = self._building.setdefault(key, threading.RLock())
        with turn:
            found = self._entries.get(key)
            if found is None:
                found = build()
                with self._lock:
                    self._entries[key] = found
                    self._newest = key, found
                    while len(self._entries) > self.limit:
                        self._entries.popitem(last=False)
                        self._counts["evictions"] += 1
            return found

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def ready(self) -> list[Any]:
        with self._lock:
            return list(self._entries)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._newest = None, None


def remember(table: dict[Any, Any], key: Any, value: Any) -> Any:
    """Stores into a table of things that are cheap to make again, keeping it bounded."""
    if len(table) >= MAX_PLANS:
        table.clear()
    table[key] = value
    return value


def log_compile(name: str, reason: str) -> None:
    loud = jax.config.jax_log_compiles  # type: ignore[attr-defined]
    logger.log(logging.WARNING if loud else logging.INFO, "Compiling %r: %s", name, reason)
