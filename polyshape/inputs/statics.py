"""Tells static values apart within a process, more strictly than `==`.

`(1,) == (1.0,)` and `0.0 == -0.0`, yet a function may give another answer for each.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import types
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from polyshape.inputs.digest import digest

# Two values of one of these types are equal only if they are interchangeable.
_EXACT = frozenset({type(None), bool, int, str, bytes, type})
_MAX_DEPTH = 32


def hash_of(value: Any) -> int | None:
    """None if it has none. A change shows in it if the object is hashed by its attributes."""
    try:
        return hash(value)
    except TypeError:
        return None


def is_open_object(value: Any) -> bool:
    """Whether it equals only itself, and has attributes that can change."""
    kind: Any = type(value)
    is_code = isinstance(value, type | types.FunctionType | types.ModuleType | enum.Enum)
    return kind.__eq__ is object.__eq__ and bool(kind.__dictoffset__) and not is_code


def static_key(value: Any, inside: tuple[int, ...] = ()) -> Hashable:
    """A snapshot that equals another only if the values and all their types are equal."""
    kind: Any = type(value)
    if kind in _EXACT:
        return kind, value
    if kind is tuple or kind is list:
        kinds = tuple(map(type, value))
        if _EXACT.issuperset(kinds):
            return kind, kinds, tuple(value)
        if {float}.issuperset(kinds):
            return kind, np.array(value).tobytes()
    if isinstance(value, jax.core.Tracer):
        return kind, id(value)
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, float | complex):
        return kind, repr(value)
    if id(value) in inside:
        return "cycle", inside.index(id(value))
    parts, hashed = _parts(value) if len(inside) < _MAX_DEPTH else None, hash_of(value)
    if parts is None:
        return (kind, digest(value)) if hashed is None else (kind, value, hashed)
    keys = [static_key(part, (*inside, id(value))) for part in parts]
    # A class may have an `==` of its own, which sees more than the parts.
    own = None if kind is tuple or hashed is None else value
    return kind, own, frozenset(keys) if isinstance(value, set | frozenset) else tuple(keys)


def _extras(mapping: Any) -> list[Any]:
    """What a subclass of dict has besides its items."""
    if isinstance(mapping, collections.defaultdict):
        return [mapping.default_factory]
    has_own = isinstance(mapping, dict) and type(mapping).__dictoffset__
    return list(vars(mapping).items()) if has_own else []


def _parts(value: Any) -> Any:
    """What `==` compares, if `value` is a container."""
    if isinstance(value, tuple | list | set | frozenset):
        return value
    if isinstance(value, Mapping):
        return tuple(value), tuple(value.values()), *_extras(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        by_identity = type(value).__eq__ is object.__eq__
        compared = [field.name for field in dataclasses.fields(value) if field.compare]
        return None if by_identity else [getattr(value, name, None) for name in compared]
    return None
