"""The Python objects that a value can reach, found without running any code of theirs."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import logging
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from polyshape.inputs.bytecode import names_in
from polyshape.inputs.digest import ATOMS, is_installed
from polyshape.inputs.watch import MISSING
from polyshape.lowering import compat

# Of a longer container, only the newest entries are looked at.
NEWEST = 2048
# The nearest come first. Those beyond are data, such as a training set.
MAX_OBJECTS = 20_000
# The key of an instance's class, and of a class's bases.
CLASS = object()
_OPAQUE = (np.ndarray, jax.Array, np.generic, logging.Filterer, compat.DimExpr, types.ModuleType)
_CACHED = 16
_CONTAINERS = (dict, list, collections.deque, set, tuple, frozenset)
_EMPTY: dict[Any, Any] = {}
_VIEWS = {
    weakref.ref,
    types.MappingProxyType,
    *map(type, (_EMPTY.keys(), _EMPTY.values(), _EMPTY.items())),
}
# Where the objects of JAX and of polyshape keep a user's function.
_WRAPPED = ("__wrapped__", "fun", "fwd", "bwd", "jvp", "callback_func")
_PARTS = {
    (types.MethodType, staticmethod, classmethod): ("__self__", "__func__"),
    (types.BuiltinMethodType,): ("__self__",),
    (functools.partial,): ("func", "args", "keywords"),
    (property,): ("fget",),
    (slice,): ("start", "stop", "step"),
    (jax.ShapeDtypeStruct, jax.core.ShapedArray): ("shape",),
}


class Place(NamedTuple):
    """Where a value is held.

    Attributes:
        holder: A container, a cell, or an object with the attribute `key`. None if it is fixed.
        name: What code calls it, if it is an attribute or a variable.
    """

    holder: Any
    key: Any
    value: Any
    name: str | None = None

    def now(self) -> Any:
        """What is there by now, or `MISSING`."""
        holder, key, kind = self.holder, self.key, type(self.holder)
        if issubclass(kind, dict):
            return dict.get(holder, key, MISSING)
        if issubclass(kind, type):
            return vars(holder).get(key, MISSING)
        if issubclass(kind, set):
            return key if key in holder else MISSING
        try:
            is_item = issubclass(kind, list | collections.deque)
            return holder[key] if is_item else object.__getattribute__(holder, key)
        except (IndexError, AttributeError, ValueError):  # A cell raises the last.
            return MISSING

    def put(self, value: Any) -> None:
        """Stores a value there. `MISSING` empties the place."""
        holder, key, kind = self.holder, self.key, type(self.holder)
        if issubclass(kind, set):
            holder.discard(key) if value is MISSING else holder.add(key)
        elif issubclass(kind, dict | list | collections.deque):
            holder.pop(key, None) if value is MISSING else holder.__setitem__(key, value)
        else:
            base: Any = type if issubclass(kind, type) else object
            base.__delattr__(holder, key) if value is MISSING else base.__setattr__(
                holder, key, value
            )


def places(root: Any, enters: Callable[[Place], bool] = lambda _: True) -> Iterator[Place]:
    """All that can be reached through containers, attributes, closures and the globals in use."""
    seen: dict[int, Any] = {}
    waiting = collections.deque([root])
    while waiting and len(seen) < MAX_OBJECTS:
        x = waiting.popleft()
        if id(x) in seen:
            continue
        seen[id(x)] = x
        for place in inside(x):
            yield place
            if enters(place) and type(place.value) not in ATOMS:
                waiting.append(place.value)


def inside(x: Any, *, as_data: bool = False) -> list[Place]:
    """The places that `x` itself has.

    `as_data` leaves out a function's globals, and opens the objects of JAX and of polyshape.
    """
    kind = type(x)  # Unlike `isinstance`, this runs no code of the object's.
    if kind is np.ndarray and x.dtype == object:
        return _fixed(x.flat[:NEWEST])
    if issubclass(kind, _OPAQUE):
        return []
    if issubclass(kind, _CONTAINERS):
        is_derived = not is_installed(str(kind.__module__)) and not as_data
        return [*_items(x), *([*attributes(x), Place(None, CLASS, kind)] if is_derived else [])]
    if kind in _VIEWS:
        return _fixed([x()] if kind is weakref.ref else gc.get_referents(x))
    if kind is jax.tree_util.PyTreeDef:
        return _fixed(compat.node_data(x))
    if kind is types.FunctionType:
        return _of_function(x, is_users(x.__globals__) and not as_data)
    if issubclass(kind, type):
        return _of_class(x)
    for kinds, parts in _PARTS.items():
        if issubclass(kind, kinds):
            return _fixed(getattr(x, part, None) for part in parts)
    if as_data:
        return attributes(x)
    if str(kind.__module__).partition(".")[0] in ("jax", "jaxlib", "polyshape"):
        wrapped = (place.value for place in attributes(x) if place.name in _WRAPPED)
        return _fixed(x.roots if hasattr(kind, "roots") else wrapped)
    return [*attributes(x), Place(None, CLASS, kind)]


def _items(x: Any) -> list[Place]:
    kind = type(x)
    if issubclass(kind, dict):
        items = list(itertools.islice(reversed(dict.items(x)), NEWEST))
        factory = [x.default_factory] if issubclass(kind, collections.defaultdict) else []
        return [*(Place(x, *item) for item in items), *_fixed(factory)]
    if issubclass(kind, list | collections.deque):
        newest = list(zip(range(len(x) - 1, -1, -1)[:NEWEST], reversed(x), strict=False))
        return [Place(x, *item) for item in newest]
    if issubclass(kind, set):
        return [Place(x, member, member) for member in list(itertools.islice(x, NEWEST))]
    return _fixed(itertools.islice(x, NEWEST))


def in_module(module: types.ModuleType) -> list[Place]:
    """The globals of a module of the user's. `inside` leaves them out, as they reach too far."""
    scope = vars(module)
    listed = list(scope.items()) if is_users(scope) else []
    return [Place(scope, name, value, name) for name, value in listed if not name.startswith("__")]


def in_cache(cached: Any) -> list[Place]:
    """A few results of a `functools.lru_cache`, such as the settings that it makes once."""
    held = [x for x in gc.get_referents(cached) if not callable(x) and x is not vars(cached)]
    results = (x for each in held for x in (each.values() if type(each) is dict else [each]))
    return _fixed(list(results)[:_CACHED])


def _fixed(values: Iterable[Any]) -> list[Place]:
    return [Place(None, i, value) for i, value in enumerate(values)]


def own_dict(x: Any) -> dict[str, Any]:
    """An instance's `__dict__`. The object may be a proxy or a mock."""
    with contextlib.suppress(AttributeError):
        found = vars(x) if type(x) is threading.local else object.__getattribute__(x, "__dict__")
        return found if type(found) is dict else {}
    return {}


def attributes(x: Any) -> list[Place]:
    slots = (
        Place(x, name, None, name)
        for base in type(x).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    )
    own = own_dict(x)
    held = [Place(own, name, value, name) for name, value in list(own.items())]
    return [*(slot._replace(value=slot.now()) for slot in slots), *held]


def _of_class(cls: type) -> list[Place]:
    if is_installed(str(cls.__module__)):
        return []
    members = [
        item for item in vars(cls).items() if type(item[1]) is not types.MemberDescriptorType
    ]
    bases = (Place(None, CLASS, base) for base in cls.__bases__)
    return [*(Place(cls, name, value, name) for name, value in members), *bases]


def _of_function(fn: types.FunctionType, has_names: bool) -> list[Place]:
    parameters = fn.__code__.co_varnames[: fn.__code__.co_argcount]
    defaults = zip(reversed(parameters), reversed(fn.__defaults__ or ()), strict=False)
    found = [Place(None, *item) for item in (*defaults, *(fn.__kwdefaults__ or {}).items())]
    found += _fixed([fn.__dict__])
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        place = Place(cell, "cell_contents", None, name if has_names else None)
        found.append(place._replace(value=place.now()))
    if not has_names:
        return found
    scopes, used = [fn.__globals__], names_in(fn.__code__).all
    found += [Place(scopes[0], n, scopes[0][n], n) for n in used & scopes[0].keys()]
    for place in found:  # It grows by the globals of the user's modules that the code names.
        scope = vars(place.value) if type(place.value) is types.ModuleType else scopes[0]
        if all(scope is not s for s in scopes) and is_users(scope):
            scopes.append(scope)
            found += [Place(scope, n, scope[n], n) for n in used & scope.keys()]
    return found


def is_users(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of code that is neither installed nor polyshape's."""
    is_ours = str(scope.get("__file__")).startswith((compat.PACKAGE_ROOT, compat.JAX_ROOT))
    return not is_ours and not is_installed(scope.get("__name__"))
