"""Describes a static value in a line of text, for messages.

Files of format 1 have nothing else to check a value by, so this text must never change.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import hashlib
import re
import types
from typing import Any

import jax
import numpy as np

_MAX_DEPTH = 8
_MAX_LENGTH = 80


def is_plain(value: Any) -> bool:
    """Whether JSON can hold the value, with lists standing for tuples."""
    if type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def fingerprint(value: Any) -> str:
    """Text that is the same in every process for equal values. It holds no address or path."""
    text = _describe(value, _MAX_DEPTH)
    if len(text) <= _MAX_LENGTH:
        return text
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    return f"{text[: _MAX_LENGTH - 20]}... {digest}"


def _describe(value: Any, depth: int) -> str:
    kind = type(value).__qualname__
    if is_plain(value) or isinstance(value, enum.Enum | complex | bytes | np.dtype | np.generic):
        return repr(value)
    if isinstance(value, type | types.ModuleType):
        return value.__name__
    if depth == 0:
        return kind

    def inner(*items: Any) -> str:
        return ", ".join(_describe(item, depth - 1) for item in items)

    match value:
        case jax.core.Tracer():
            return "a tracer"
        case np.ndarray() | jax.Array():
            return f"array({hashlib.sha256(repr(value.tolist()).encode()).hexdigest()})"
        case tuple() | list():
            return f"{kind}({inner(*value)})"
        case dict() | set() | frozenset():
            items = value.items() if isinstance(value, dict) else value
            return f"{kind}({', '.join(sorted(map(inner, items)))})"
        case functools.partial():
            return f"partial({inner(value.func, value.args, value.keywords)})"
        case types.MethodType():
            return f"{inner(value.__self__)}.{value.__name__}"
        case types.FunctionType():
            return f"{value.__qualname__}({inner(*_captured(value))})"
    if dataclasses.is_dataclass(value):
        return (
            f"{kind}({inner(*(getattr(value, f.name, None) for f in dataclasses.fields(value)))})"
        )
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    if type(value).__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
        slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        return f"{kind}({inner(getattr(value, '__dict__', {}), *slots)})"
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def closure(fn: types.FunctionType) -> list[Any]:
    """The values that a function closes over."""
    found = []
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            found.append(cell.cell_contents)
    return found


def _captured(fn: types.FunctionType) -> list[Any]:
    """What tells functions of one name apart: closed-over values, and a lambda's own contents."""
    found = closure(fn)
    if fn.__name__ == "<lambda>":
        code = fn.__code__
        found += [code.co_names, *(c for c in code.co_consts if c is not None and is_plain(c))]
    return found
