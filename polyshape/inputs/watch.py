"""Tells quickly whether anything that was read has changed since."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

MISSING: Any = object()


class Watch:
    """Each method reads something, and keeps what it found to compare with."""

    def __init__(self) -> None:
        self._names: list[tuple[Mapping[Any, Any], Any, Any]] = []
        self._parts: list[tuple[Callable[[Any], Sequence[Any]], Any, Sequence[Any]]] = []
        self._values: list[tuple[Callable[[Any], Any], Any, Any]] = []

    def name(self, space: Mapping[Any, Any], key: Any) -> Any:
        found = space.get(key, MISSING)
        self._names.append((space, key, found))
        return found

    def parts(self, of: Callable[[Any], Sequence[Any]], holder: Any) -> Sequence[Any]:
        """`of(holder)`, which must go on giving the same objects."""
        found = of(holder)
        self._parts.append((of, holder, found))
        return found

    def value(self, of: Callable[[Any], Any], holder: Any) -> Any:
        """`of(holder)`, which must stay equal."""
        found = of(holder)
        self._values.append((of, holder, found))
        return found

    def is_stale(self) -> bool:
        for space, key, was in self._names:
            if space.get(key, MISSING) is not was:
                return True
        for of, holder, were in self._parts:
            now = of(holder)
            if len(now) != len(were) or not all(map(operator.is_, now, were)):
                return True
        return any(of(holder) != was for of, holder, was in self._values)
