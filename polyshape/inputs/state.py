"""What a function among the arguments can read: its closure, defaults and globals, and so on.

`jax.jit` refuses such a leaf. polyshape builds it into the trace, so it must notice a change.
"""

from __future__ import annotations

import collections
import dataclasses
import dis
import enum
import functools
import hashlib
import types
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from polyshape.inputs.digest import attributes, find_loaded, global_names, is_installed
from polyshape.inputs.fingerprint import closure

# The attribute by which a function keeps what `ps.jit` has made of it.
KEPT_AS = "__polyshape_jit__"
_EXACT = frozenset({type(None), bool, int, str, bytes, types.CodeType})


@dataclasses.dataclass(frozen=True)
class State:
    """Equal for as long as nothing has changed. `held` keeps the ids in `key` from being reused."""

    key: tuple[Hashable, ...]
    held: list[Any] = dataclasses.field(compare=False, repr=False)


@functools.lru_cache(maxsize=1024)
def is_library(module: str | None) -> bool:
    return is_installed(module) or str(module).startswith("polyshape.")


def is_fixed(value: Any) -> bool:
    """Whether it is a constant, or an installed library's function, class or module."""
    if type(value) in _EXACT or isinstance(value, float | complex | enum.Enum | np.dtype):
        return True
    if isinstance(value, types.ModuleType):
        return is_library(value.__name__)
    if not callable(value):
        return False
    if isinstance(value, types.FunctionType) and not (value.__closure__ or value.__defaults__):
        return is_library(value.__globals__.get("__name__"))
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    name = name or getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str) and is_library(module)):
        return False
    return find_loaded(module, name) is value


def state_of(*values: Any) -> State:
    key: list[Any] = []
    held: list[Any] = []
    seen: dict[int, int] = {}
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if kind in _EXACT or kind is jax.tree_util.PyTreeDef:
            key += kind, value
        elif isinstance(value, float | complex | np.generic):
            key += kind, repr(value)
        elif id(value) in seen:
            key.append(seen[id(value)])
        else:
            seen[id(value)] = len(held)
            held.append(value)
            parts = None if is_fixed(value) else _parts(value)
            key += kind, id(value) if parts is None else -len(parts)
            waiting += parts or ()
    return State(tuple(key), held)


def _parts(value: Any) -> list[Any] | None:
    """What `value` holds, or None if it counts by its identity alone."""
    match value:
        case types.FunctionType():
            return _read_by(value)
        case tuple() | list() | set() | frozenset() | collections.deque():
            return list(value)
        case Mapping():
            return [*value, *value.values()]
        case np.ndarray() if value.dtype == object:
            return [value.shape, *value.flat]
        case np.ndarray():
            return [value.shape, str(value.dtype), hashlib.blake2b(value.tobytes()).digest()]
        case bytearray():
            return [bytes(value)]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case types.MethodType():
            return [value.__self__, value.__func__]
        case types.BuiltinMethodType():
            return [value.__self__, value.__name__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case types.ModuleType():  # A function that reads one lists the attributes that it names.
            return None
        case type():
            own = (x for x in vars(value).items() if x[0] == "__call__" or x[0][:2] != "__")
            return [value.__bases__, *_flat(own)]
    return _attributes(value)


def _attributes(value: Any) -> list[Any] | None:
    kind: Any = type(value)
    if not is_library(kind.__module__):
        return [kind, *_flat(attributes(value).items())]
    if not jax.tree_util.all_leaves([value]):
        return [*jax.tree.leaves(value), jax.tree.structure(value)]
    # A library's other objects, such as a logger, a lock or a `jax.Array`, are no settings.
    is_record = kind.__eq__ is not object.__eq__ and not hasattr(kind, "dtype")
    if not (is_record or callable(value)):
        return None
    # Its private attributes tend to be caches, but for the dict in which a record has its fields.
    held = (
        (name, x)
        for name, x in attributes(value).items()
        if name[0] != "_" or name == "__wrapped__" or (is_record and type(x) is dict)
    )
    return _flat(held) or None


def _read_by(fn: types.FunctionType) -> list[Any]:
    parts = [fn.__code__, *closure(fn), fn.__defaults__, fn.__kwdefaults__]
    parts += _flat(x for x in vars(fn).items() if x[0] != KEPT_AS)
    if is_library(fn.__globals__.get("__name__")):
        return parts
    read, dotted = _names(fn.__code__)
    parts += map(fn.__globals__.get, read)
    modules = [x for x in parts if isinstance(x, types.ModuleType)]
    for module in modules:
        if not is_fixed(module):
            found = [*map(vars(module).get, dotted)]
            modules += (x for x in found if isinstance(x, types.ModuleType) and x not in modules)
            parts += found
    return parts


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that it reads, and the attributes."""
    kinds = "LOAD_ATTR", "LOAD_METHOD"
    dotted = {op.argval for op in dis.get_instructions(code) if op.opname in kinds}
    inner = (_names(x)[1] for x in code.co_consts if isinstance(x, types.CodeType))
    return sorted(set(global_names(code))), sorted(dotted.union(*inner))


def _flat(items: Iterable[tuple[str, Any]]) -> list[Any]:
    return [part for item in items for part in item]
