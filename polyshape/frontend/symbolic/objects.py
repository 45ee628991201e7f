"""The symbolic sizes that a run has left in the Python objects that a function can reach."""

from __future__ import annotations

import collections
import functools
import itertools
from typing import Any

import jax
import numpy as np
from jax.extend import core

from polyshape.bucketing import survey
from polyshape.frontend.symbolic import floats
from polyshape.frontend.symbolic.observer import Observer
from polyshape.inputs.digest import ATOMS
from polyshape.inputs.metadata import replaced
from polyshape.inputs.places import NEWEST, Place, attributes, places
from polyshape.inputs.watch import MISSING
from polyshape.lowering import compat
from polyshape.lowering.dims import names

_TYPES = (jax.ShapeDtypeStruct, jax.core.ShapedArray)
_KEY_PARTS = 32


def sizes_in(x: Any, observer: Observer) -> frozenset[str]:
    """The variables of a trace that a size, a float made from one, a shape or a type holds."""
    if type(x) is compat.DimExpr or floats.is_size_float(x):
        formula = floats.formula_of(x) if floats.belongs_to(x, observer) else None
        return names(*formula.sizes) if formula else frozenset()
    if type(x) in _TYPES:
        x = x.shape
    return frozenset().union(*(sizes_in(part, observer) for part in _fixed_parts(x)))


def _fixed_parts(x: Any) -> Any:
    """The parts of a value that cannot be changed, and so has to be made anew."""
    kind: Any = type(x)
    if issubclass(kind, tuple | frozenset):
        return x
    if kind is slice:
        return x.start, x.stop, x.step
    if kind is functools.partial:
        return x.args
    if kind is np.ndarray and x.dtype == object:
        return x.flat[:NEWEST]
    is_frozen = getattr(vars(kind).get("__dataclass_params__"), "frozen", False)
    return [place.value for place in attributes(x)] if is_frozen else ()


def held_by(roots: Any, observer: Observer) -> frozenset[str]:
    """The variables that code would meet if it ran these functions after the trace."""
    found: set[str] = set()
    for _, _, x, _ in places([roots]):
        found |= sizes_in(x.shape if issubclass(type(x), jax.core.Tracer) else x, observer)
        found |= sizes_in(x, observer)
        if issubclass(type(x), core.Jaxpr | core.ClosedJaxpr):  # As in what `jax.vjp` returns.
            made = (v for eqn in survey.equations(x) for v in (*eqn.invars, *eqn.outvars))
            found.update(*(sizes_in(v.aval, observer) for v in made))
    return frozenset(found)


def _is_data(place: Place) -> bool:
    return not callable(place.value)


class Leftovers:
    """The symbolic sizes that a run has stored in the objects that `roots` can reach.

    Attributes:
        keys: The entries of dicts and sets that are filed under one.
        values: The other places that hold one.
        in_types: The ints in the shapes of array types that are keys. JAX hashes those itself.
    """

    def __init__(self, roots: Any, observer: Observer) -> None:
        self._observer = observer
        self.keys: list[Place] = []
        self.values: list[Place] = []
        self.in_types: set[int] = set()
        for _ in places(roots, self._sort):
            pass

    def _sort(self, place: Place) -> bool:
        holder, key, value, _ = place
        if issubclass(type(holder), dict | set) and type(key) not in ATOMS:
            parts = [key, *(p.value for p in itertools.islice(places(key, _is_data), _KEY_PARTS))]
            if any(sizes_in(part, self._observer) for part in parts):
                self.keys.append(place)
                return False
            shapes = (part.shape for part in parts if type(part) in _TYPES)
            self.in_types.update(n for shape in shapes for n in shape if type(n) is int)
        if holder is not None and sizes_in(value, self._observer):
            self.values.append(place)
        return True

    def remove(self) -> None:
        """Drops the entries, which no lookup could find, and makes the other sizes numbers."""
        for place in self.keys:
            place.put(MISSING)
        for place in self.values:
            holder, _, value, _ = place
            is_list = isinstance(holder, list | collections.deque)  # Its items may have moved.
            for at in [place._replace(key=i) for i in range(len(holder))] if is_list else [place]:
                # A run that has met the size may have stored a tracer in its place.
                if at.now() is value or (not is_list and isinstance(at.now(), jax.core.Tracer)):
                    at.put(replaced(value, self._number))

    def _number(self, x: Any) -> Any:
        if not sizes_in(x, self._observer):
            return x
        parts = replaced(tuple(_fixed_parts(x)), self._number)
        if type(x) is slice:
            return slice(*parts)
        if type(x) is functools.partial:
            return functools.partial(x.func, *parts, **x.keywords)
        if type(x) is np.ndarray:
            return np.reshape(parts, x.shape)
        if isinstance(x, frozenset):
            return frozenset(parts)
        if type(x) in _TYPES:
            return x.update(shape=replaced(x.shape, self._number))
        formula = floats.formula_of(x)
        values = self._observer.point | self._observer.values
        return formula.value(values) if formula else x
