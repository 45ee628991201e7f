"""Sizes inside a pytree's static data, such as the `shape` of a sparse matrix."""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from polyshape.inputs.places import inside
from polyshape.lowering.dims import Size

_MAX_DEPTH = 6


@dataclasses.dataclass(frozen=True)
class Sized:
    """In a result's static data: a size, to be worked out for each call."""

    size: Size


@dataclasses.dataclass(frozen=True)
class AxisOf:
    """In an argument's static data: the size of an axis of one of the call's arrays."""

    array: int
    axis: int


class Opaque:
    """Static data of polyshape's own, in which no size is looked for."""


def replaced(value: Any, change: Callable[[Any], Any], depth: int = _MAX_DEPTH) -> Any:
    """`value`, with `change` applied to all that its containers and dataclasses hold.

    If nothing changes, it is `value` itself.
    """
    parts: dict[Any, Any]
    if isinstance(value, Sized | AxisOf | Opaque) or not depth:
        return change(value)
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        parts = dict(enumerate(value))
    elif type(value) in (dict, collections.OrderedDict):
        parts = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    else:
        return change(value)
    new = {key: replaced(part, change, depth - 1) for key, part in parts.items()}
    if all(new[key] is part for key, part in parts.items()):
        return value
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(new.values())
    if isinstance(value, dict):
        return type(value)(new)
    made = copy.copy(value)
    for name, part in new.items():
        object.__setattr__(made, name, part)
    return made


def reachable(value: Any, depth: int = _MAX_DEPTH, seen: Any = None) -> Iterator[Any]:
    """`value` and what it holds in any way, short of classes, modules and globals."""
    seen = {} if seen is None else seen
    if id(value) in seen:
        return
    seen[id(value)] = value
    yield value
    if not depth or isinstance(value, Sized | Opaque | type | jax.Array):
        return
    inner = [place.value for place in inside(value, as_data=True)]
    for part in (*(value if isinstance(value, dict) else ()), *inner):
        yield from reachable(part, depth - 1, seen)
