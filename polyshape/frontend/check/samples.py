"""The sizes at which a symbolic trace is compared with the truth, besides its own."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from polyshape.frontend.search import uncovered
from polyshape.frontend.symbolic import objects
from polyshape.frontend.symbolic.observer import Observer, Question
from polyshape.inputs.dim import Dim
from polyshape.lowering import compat
from polyshape.lowering.dims import Condition
from polyshape.lowering.types import Extent

# The sizes to start from, for one dimension after another. Those in the middle make all equal.
_AIMS = ((0,), (6,), (1031, 1033, 1039, 1049))
# How many sizes a dict may have entries for, each of which takes a trace to check.
_MAX_CACHED = 256
_MAX_EACH = 128


def spread(dims: Mapping[str, Dim], guards: Sequence[Condition]) -> Iterator[dict[str, int]]:
    """Sizes that meet the guards: the least, small ones that are equal, and large ones."""
    outside = [[guard.negated()] for guard in guards]
    for aims in _AIMS:
        if (sizes := uncovered(dims, outside, aims)) is not None:
            yield sizes


def each(
    dims: Mapping[str, Dim],
    names: Collection[str],
    point: Mapping[str, int],
    last: Mapping[str, int],
) -> Iterator[dict[str, int]]:
    """`point`, with each of `names` in turn at each of its sizes that lie nearest, up to `last`."""
    for name in sorted(names):
        dim, here = dims[name], point[name]
        reach = _MAX_EACH * dim.multiple_of
        near = filter(dim.admits, range(here - reach, min(here + reach, last[name]) + 1))
        for size in sorted(near, key=lambda size: abs(size - here))[:_MAX_EACH]:
            yield {**point, name: size}


def cached(
    observer: Observer, dims: Mapping[str, Dim], in_keys: Collection[int]
) -> list[dict[str, int]] | None:
    """Sizes at which a lookup that missed with a symbolic size would have found an entry.

    None if they are too many, or cannot be told from the keys. `in_keys` are numbers in keys
    whose lookups cannot be seen.
    """
    facts = (fact.condition for fact in observer.facts)
    outside = [[c.negated()] for c in facts if c.names <= dims.keys()]
    point = {name: observer.point[name] for name in dims}
    found = [
        point | dict.fromkeys(names, size)
        for size in sorted(in_keys)
        for names in (*([name] for name in dims), dims)
        if all(dims[name].admits(size) for name in names)
    ]
    for table in observer.doubts.caches.values():
        keys = list(table) if isinstance(table, Mapping) else []
        symbolic = [key for key in keys if objects.sizes_in(key, observer)]
        if not symbolic and isinstance(table, Mapping):
            return None
        for a, b in itertools.product(symbolic, keys):
            equal = None if a is b else _equal_if(a, b, observer)
            if equal is not None and all(c.names <= dims.keys() for c in equal):
                sizes = uncovered(dims, [*outside, *([c.negated()] for c in equal)])
                found += [] if sizes is None else [sizes]
            if len(found) > _MAX_CACHED:
                return None
    return found if len(found) <= _MAX_CACHED else None


def _equal_if(a: Extent, b: Extent, observer: Observer) -> list[Condition] | None:
    """What it takes for two keys to be equal, or None if they never are."""
    if dataclasses.is_dataclass(a) and type(a) is type(b):
        a, b = (tuple(getattr(x, field.name) for field in dataclasses.fields(a)) for x in (a, b))
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        found: list[Condition] = []
        for pair in zip(a, b, strict=True):
            if (more := _equal_if(*pair, observer)) is None:
                return None
            found += more
        return found
    if compat.DimExpr not in (type(a), type(b)):
        return [] if a is b or a == b else None
    sizes = [int(x) if isinstance(x, float) and x.is_integer() else x for x in (a, b)]
    if not all(isinstance(x, int | np.integer) or objects.sizes_in(x, observer) for x in sizes):
        return None
    if any(isinstance(x, tuple) or dataclasses.is_dataclass(x) for x in sizes):
        return None
    return [observer.condition(Question(sizes[0], "==", sizes[1]))]
