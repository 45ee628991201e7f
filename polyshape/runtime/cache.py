"""The executables of one model, and the counts that `stats` reports."""

from __future__ import annotations

import collections
import dataclasses
import logging
import threading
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


class Executables:
    """Safe to use from several threads. A compile does not hold up calls that need none.

    Attributes:
        building: Held while tracing, refining or compiling.
    """

    def __init__(self) -> None:
        self.building = threading.RLock()
        self._lock = threading.Lock()
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._counts: collections.Counter[str] = collections.Counter()

    @property
    def stats(self) -> Stats:
        with self._lock:
            counts = self._counts.copy()
        waste = 1 - counts["real"] / counts["padded"] if counts["padded"] else 0.0
        return Stats(
            counts["compiles"], counts["hits"], counts["misses"], counts["evictions"], waste
        )

    def for_call(self, key: Hashable, build: Callable[[], Any], real: int, padded: int) -> Any:
        """The executable for a call whose dynamic arguments have these element counts."""
        with self._lock:
            found = self._entries.get(key)
            counts = self._counts
            counts["real"] += real
            counts["padded"] += padded
            counts["misses" if found is None else "hits"] += 1
            if found is not None:
                self._entries.move_to_end(key)
                return found
        return self.ensure(key, build)

    def ensure(self, key: Hashable, build: Callable[[], Any]) -> Any:
        with self.building:
            found = self._entries.get(key)
            if found is None:
                found = build()
                with self._lock:
                    self._entries[key] = found
                    self._counts["compiles"] += 1
                    while len(self._entries) > MAX_EXECUTABLES:
                        self._entries.popitem(last=False)
                        self._counts["evictions"] += 1
            return found

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


def remember(table: dict[Any, Any], key: Any, value: Any) -> Any:
    """Stores into a table of things that are cheap to make again, keeping it bounded."""
    if len(table) >= MAX_PLANS:
        table.clear()
    table[key] = value
    return value


def log_compile(name: str, reason: str) -> None:
    loud = jax.config.jax_log_compiles  # type: ignore[attr-defined]
    logger.log(logging.WARNING if loud else logging.INFO, "Compiling %r: %s", name, reason)
