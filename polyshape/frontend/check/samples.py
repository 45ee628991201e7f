"""The sizes at which a symbolic trace is compared with the truth, besides its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from polyshape.frontend.search import uncovered
from polyshape.frontend.symbolic.observer import Observer, Question
from polyshape.inputs.dim import Dim
from polyshape.inputs.metadata import reachable
from polyshape.lowering import compat
from polyshape.lowering.dims import Condition

# The sizes to start from, for one dimension after another. Those in the middle make all equal.
_AIMS = ((0,), (6,), (1031, 1033, 1039, 1049))
# How many sizes a dict may have entries for, each of which takes a trace to check.
MAX_CACHED = 256


def spread(dims: Mapping[str, Dim], guards: Sequence[Condition]) -> Iterator[dict[str, int]]:
    """Sizes that meet the guards: the least, small ones that are equal, and large ones."""
    outside = [[guard.negated()] for guard in guards]
    for aims in _AIMS:
        if (sizes := uncovered(dims, outside, aims)) is not None:
            yield sizes


def cached(observer: Observer, dims: Mapping[str, Dim]) -> list[dict[str, int]]:
    """Sizes at which a lookup that missed with a symbolic size would have found an entry."""
    facts = (fact.condition for fact in observer.facts)
    outside = [[c.negated()] for c in facts if c.names <= dims.keys()]
    found: list[dict[str, int]] = []
    for table in observer.doubts.caches.values():
        keys = [
            (key, sizes)
            for key in (list(table) if isinstance(table, Mapping) else ())
            for sizes in [[x for x in reachable(key) if type(x) is compat.DimExpr]]
            if all(size.scope is observer.scope for size in sizes)
        ]
        pairs = ((a, b) for a, sizes in keys if sizes for b, _ in keys if a is not b)
        for equal in (_equal_if(a, b, observer) for a, b in pairs):
            if (
                len(found) <= MAX_CACHED
                and equal is not None
                and all(c.names <= dims.keys() for c in equal)
            ):
                sizes = uncovered(dims, [*outside, *([c.negated()] for c in equal)])
                found += [] if sizes is None else [sizes]
    return found


def _equal_if(a: Any, b: Any, observer: Observer) -> list[Condition] | None:
    """What it takes for two keys to be equal, or None if they never are."""
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        found: list[Condition] = []
        for pair in zip(a, b, strict=True):
            if (more := _equal_if(*pair, observer)) is None:
                return None
            found += more
        return found
    if compat.DimExpr not in (type(a), type(b)):
        return [] if a is b or a == b else None
    if not all(isinstance(x, int | np.integer | compat.DimExpr) for x in (a, b)):
        return None
    return [observer.condition(Question(a, "==", b))]
