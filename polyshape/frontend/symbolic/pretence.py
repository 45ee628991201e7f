"""Stand-ins for `len`, `type` and `isinstance`, where a size cannot answer them by itself."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax

from polyshape.frontend import frames
from polyshape.frontend.frames import Owner
from polyshape.frontend.symbolic import floats
from polyshape.frontend.symbolic.observer import observer_of

_len, _Tracer = len, jax.core.Tracer


def length(value: Any, /) -> Any:
    """Python's own must return an int."""
    if issubclass(type(value), _Tracer) and getattr(value, "ndim", None):
        frame = sys._getframe(1)
        if frames.asker(frame) is not Owner.JAX:
            return value.shape[0]
    elif type(value) is set or type(value) is frozenset:
        return _distinct(value, sys._getframe(1))
    return _len(value)


def _distinct(members: Any, frame: FrameType) -> int:
    """The size of a set, in which sizes and shapes that look different may be equal."""
    if frames.asker(frame) is Owner.JAX:
        return _len(members)
    parts = (x for member in members for x in (member if type(member) is tuple else (member,)))
    observer = next(filter(None, map(observer_of, parts)), None)
    if observer is None:
        return _len(members)
    observer.doubts.clear(frame)
    return count_distinct(sorted(members, key=str))


def count_distinct(listed: list[Any]) -> int:
    """Its comparisons count as the user's, and so become guards."""
    count = 0
    for i, member in enumerate(listed):
        count += member not in listed[:i]
    return count


def array_test(original: Callable[[type, Any], bool]) -> Callable[[type, Any], bool]:
    """`isinstance(x, jax.Array)`, which a float made from sizes fails unless JAX asks."""

    def test(cls: type, value: Any) -> bool:
        if floats.is_size_float(value) and frames.asker(sys._getframe(1)) is not Owner.JAX:
            return False
        return original(cls, value)

    return test


class _Pretending(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Type:
            return super().__call__(*args, **kwargs)
        if _len(args) != 1:
            return type(*args, **kwargs)
        found = floats.type_of(args[0])
        return Type if found is type else found

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type) if cls is Type else super().__instancecheck__(value)

    def __subclasscheck__(cls, other: Any) -> bool:
        return issubclass(other, type) if cls is Type else super().__subclasscheck__(other)

    def __getitem__(cls, item: Any) -> Any:
        return type[item]


class Type(type, metaclass=_Pretending):
    """`type`, for which a symbolic size is an `int`. It is lent to the user's own modules."""
