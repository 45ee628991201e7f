"""The Python objects that a function can reach, and the symbolic sizes that a run left in them."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import random
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from polyshape.bucketing import survey
from polyshape.frontend.symbolic import floats
from polyshape.frontend.symbolic.observer import Observer
from polyshape.inputs.digest import is_installed
from polyshape.inputs.metadata import replaced
from polyshape.inputs.statics import static_key
from polyshape.lowering import compat
from polyshape.lowering.dims import names

# Of a longer container, only the newest entries are looked at.
_NEWEST = 2048
# The nearest come first. Those beyond are data, such as a training set.
_MAX_OBJECTS = 20_000
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_ARRAYS = (np.ndarray, jax.Array)
_OPAQUE = (*_ARRAYS, np.generic, logging.Filterer, compat.DimExpr)
# Where the objects of JAX and of polyshape keep a user's function.
_WRAPPED = ("__wrapped__", "fun", "fwd", "bwd", "jvp", "callback_func")
_READ_ONLY = (tuple, frozenset, functools.partial, types.MethodType)
_GLOBAL_GENERATORS = (np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
_PARTS = ("__self__", "__func__", "func", "args", "keywords", "fget")


class Place(NamedTuple):
    """Where a value is held. `holder` is a container, a cell, or an object with an attribute."""

    holder: Any
    key: Any
    value: Any


def places(roots: Any, enters: Callable[[Place], bool] = lambda _: True) -> Iterator[Place]:
    """All that can be reached through containers, attributes, closures and the globals in use."""
    seen: dict[int, Any] = {}
    waiting = collections.deque([roots])
    while waiting and len(seen) < _MAX_OBJECTS:
        x = waiting.popleft()
        if id(x) in seen:
            continue
        seen[id(x)] = x
        for place in _inside(x):
            yield place
            if enters(place) and type(place.value) not in _ATOMS:
                waiting.append(place.value)


def _inside(x: Any) -> list[Place]:
    kind = type(x)  # Unlike `isinstance`, this runs no code of the object's.
    if issubclass(kind, _OPAQUE) or issubclass(kind, types.ModuleType):
        return []
    pairs: Any
    if issubclass(kind, dict):
        pairs = list(itertools.islice(reversed(dict.items(x)), _NEWEST))
        if issubclass(kind, collections.defaultdict):
            pairs.append((None, x.default_factory))
    elif issubclass(kind, list | tuple | collections.deque):
        pairs = list(zip(range(len(x) - 1, -1, -1)[:_NEWEST], reversed(x), strict=False))
    elif issubclass(kind, set | frozenset):
        pairs = [(member, member) for member in list(itertools.islice(x, _NEWEST))]
    elif kind is jax.tree_util.PyTreeDef:
        x = tuple(compat.node_data(x))
        pairs = list(enumerate(x))
    elif kind is types.FunctionType:
        return _of_function(x)
    elif issubclass(kind, types.MethodType | functools.partial | property):
        pairs = [(name, getattr(x, name, None)) for name in _PARTS]
    elif issubclass(kind, type):
        own = (
            []
            if is_installed(str(x.__module__))
            else [*vars(x).items(), ("__bases__", x.__bases__)]
        )
        pairs = [pair for pair in own if not isinstance(pair[1], types.MemberDescriptorType)]
    elif str(kind.__module__).partition(".")[0] in ("jax", "jaxlib", "polyshape"):
        pairs = [pair for pair in _attributes(x).items() if pair[0] in _WRAPPED]
    else:
        pairs = [*_attributes(x).items(), ("__class__", kind)]
    return [Place(x, key, value) for key, value in pairs]


def _attributes(x: Any) -> dict[str, Any]:
    """Read without any code of the object's, which may be a proxy or a mock."""
    found = dict(vars(x)) if type(x) is threading.local else {}
    for name in ("__dict__", *_slots(type(x))):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(x, name)
    own = found.pop("__dict__", None)
    return found | own if type(own) is dict else found


def _slots(kind: type) -> list[str]:
    members = (
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


def _of_function(fn: types.FunctionType) -> list[Place]:
    found = [
        Place(fn, name, getattr(fn, name))
        for name in ("__defaults__", "__kwdefaults__", "__dict__")
    ]
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            found.append(Place(cell, "cell_contents", cell.cell_contents))
    scopes, used = [fn.__globals__], _names(fn.__code__)
    for scope in scopes:
        if is_installed(scope.get("__name__")) or _is_ours(scope):
            continue
        for name in used & scope.keys():
            found.append(Place(scope, name, value := scope[name]))
            if type(value) is types.ModuleType and all(vars(value) is not s for s in scopes):
                scopes.append(vars(value))
    return found


def _is_ours(scope: dict[str, Any]) -> bool:
    return str(scope.get("__file__")).startswith((compat.PACKAGE_ROOT, compat.JAX_ROOT))


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> frozenset[str]:
    inner = (c for c in code.co_consts if isinstance(c, types.CodeType))
    return frozenset(code.co_names).union(*map(_names, inner))


def sizes_in(x: Any, observer: Observer) -> frozenset[str]:
    """The variables of a trace that a size, a float made from one, a shape or a type holds."""
    if type(x) is compat.DimExpr or floats.is_size_float(x):
        formula = floats.formula_of(x) if floats.belongs_to(x, observer) else None
        return names(*formula.sizes) if formula else frozenset()
    if type(x) in (jax.ShapeDtypeStruct, jax.core.ShapedArray):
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
        return x.flat[:_NEWEST]
    is_frozen = getattr(vars(kind).get("__dataclass_params__"), "frozen", False)
    return _attributes(x).values() if is_frozen else ()


def held_by(roots: Any, observer: Observer) -> frozenset[str]:
    """The variables that code would meet if it ran these functions after the trace."""
    found: set[str] = set()
    for _, _, x in places([roots]):
        found |= sizes_in(x.shape if issubclass(type(x), jax.core.Tracer) else x, observer)
        found |= sizes_in(x, observer)
        if issubclass(type(x), core.Jaxpr | core.ClosedJaxpr):  # As in what `jax.vjp` returns.
            made = (v for eqn in survey.equations(x) for v in (*eqn.invars, *eqn.outvars))
            found.update(*(sizes_in(v.aval, observer) for v in made))
    return frozenset(found)


class Leftovers:
    """The symbolic sizes that a run has stored in the objects that `roots` can reach.

    Attributes:
        keys: The entries of dicts and sets that are filed under one.
        values: The other places that hold one.
    """

    def __init__(self, roots: Any, observer: Observer) -> None:
        self._observer = observer
        self.keys: list[Place] = []
        self.values: list[Place] = []
        for _ in places(roots, self._sort):
            pass

    def _sort(self, place: Place) -> bool:
        holder, key, value = place
        if issubclass(type(holder), dict | set) and sizes_in(key, self._observer):
            self.keys.append(place)
            return False
        if not issubclass(type(holder), _READ_ONLY) and sizes_in(value, self._observer):
            self.values.append(place)
        return True

    def remove(self) -> None:
        """Drops the entries, which no lookup could find, and makes the other sizes numbers."""
        for holder, key, _ in self.keys:
            holder.discard(key) if isinstance(holder, set) else holder.pop(key, None)
        for holder, key, value in self.values:
            number = replaced(value, self._number)
            if isinstance(holder, list | collections.deque):
                for i in [i for i, x in enumerate(holder) if x is value]:
                    holder[i] = number
            elif isinstance(holder, dict):
                if holder.get(key) is value:
                    holder[key] = number
            elif getattr(holder, key, None) is value:
                is_special = isinstance(holder, type | threading.local)
                (setattr if is_special else object.__setattr__)(holder, key, number)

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
        if type(x) in (jax.ShapeDtypeStruct, jax.core.ShapedArray):
            return x.update(shape=replaced(x.shape, self._number))
        formula = floats.formula_of(x)
        values = self._observer.point | self._observer.values
        return formula.value(values) if formula else x


@dataclasses.dataclass
class Contents:
    """What a function's objects hold at one time.

    Attributes:
        numbers: By place. Flags and None count too.
        defaults: By name, those of them that are a class's, and that an instance may override.
        arrays: Their ids.
        draws: By id, the state of each generator of random numbers.
    """

    numbers: dict[tuple[int, Any], Any] = dataclasses.field(default_factory=dict)
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    arrays: set[int] = dataclasses.field(default_factory=set)
    draws: dict[int, Hashable] = dataclasses.field(default_factory=dict)


def contents(roots: Any) -> Contents:
    found = Contents()
    for holder, key, x in places([roots, _GLOBAL_GENERATORS]):
        if type(x) in (int, float, bool, type(None)):
            found.numbers[id(holder), key if type(key) in _ATOMS else id(key)] = x
            if issubclass(type(holder), type):
                found.defaults[key] = x
        elif issubclass(type(x), _ARRAYS):
            found.arrays.add(id(x))
        elif type(x) is np.random.Generator:
            found.draws[id(x)] = static_key(x.bit_generator.state)
        elif type(x) is np.random.RandomState:
            found.draws[id(x)] = static_key(x.get_state())
        elif type(x) is random.Random:
            found.draws[id(x)] = x.getstate()
    return found
