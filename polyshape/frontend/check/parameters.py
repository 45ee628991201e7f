"""Keys for an op's parameters and a result's static data, which each trace may make anew."""

from __future__ import annotations

import dis
import enum
import functools
import types
import weakref
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from polyshape.bucketing import host
from polyshape.bucketing.arrays import is_key
from polyshape.inputs.digest import attributes
from polyshape.inputs.fingerprint import closure
from polyshape.inputs.statics import hash_of
from polyshape.ir.content import Composed, Keys
from polyshape.lowering import compat
from polyshape.lowering.types import Array, Extent, Jaxpr

_MAX_DEPTH = 8
_PLAIN = (str, bytes, range, np.dtype, enum.Enum, type(None))
_PLACES = (jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.P)
# By id, those of JAX's arrays, which cannot change.
_checksums: dict[int, int] = {}


def array_checksum(x: Array) -> int:
    if not isinstance(x, jax.Array):
        return zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)
    if id(x) not in _checksums:
        with compat.top_level(), host.own_transfers():
            words = host.fetch(jax.random.key_data(x) if is_key(x.dtype) else x)
        _checksums[id(x)] = array_checksum(words)
        weakref.finalize(x, _checksums.pop, id(x), None)
    return _checksums[id(x)]


def key_of(
    x: Any,
    size: Callable[[Extent], Hashable],
    jaxpr: Callable[[Jaxpr], Hashable],
    depth: int = _MAX_DEPTH,
) -> Hashable:
    """Equal for two objects that were built alike. `size` gives the value of a symbolic one."""

    def each(parts: Any) -> tuple[Hashable, ...]:
        return tuple(key_of(part, size, jaxpr, depth - 1) for part in parts) if depth else ()

    if type(x) in (int, bool) or isinstance(x, _PLAIN):
        return x  # type: ignore[no-any-return]
    if isinstance(x, compat.DimExpr):
        return size(x)
    if isinstance(x, int | np.integer):
        return int(x)
    if isinstance(x, float | complex | np.number):
        return repr(complex(x))
    if isinstance(x, tuple | list):
        return each(x)
    if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
        return jaxpr(x)
    if isinstance(x, Composed):
        return Keys(lambda part: key_of(part, repr, jaxpr, depth - 1), placed=False).of(x)
    if isinstance(x, jax.core.ShapedArray | jax.ShapeDtypeStruct | jax.core.Tracer):
        return x.dtype, each(x.shape)
    if isinstance(x, np.ndarray | jax.Array):
        return x.dtype, x.shape, each(np.ravel(x)) if x.dtype == object else array_checksum(x)
    if isinstance(x, slice):
        return each((x.start, x.stop, x.step))
    if isinstance(x, Mapping):
        return each(x.items())
    if isinstance(x, set | frozenset):
        return frozenset(each(x))
    if isinstance(x, jax.tree_util.PyTreeDef):
        return x.num_leaves, each(compat.node_data(x))
    if isinstance(x, type):
        return x.__qualname__
    if isinstance(x, types.FunctionType):
        return x.__code__, each(filter(_is_fixed, _captured(x)))
    if isinstance(x, types.MethodType):
        return each([x.__func__])
    if isinstance(x, functools.partial):
        return each(filter(_is_fixed, (x.func, *x.args, *x.keywords.values())))
    if isinstance(x, _PLACES):
        return x
    kind: Any = type(x)
    if kind.__module__.startswith("polyshape.") and hash_of(x) is not None and _has_no_size(x):
        return x  # type: ignore[no-any-return]
    # An object that can change, such as a callback that counts its calls, goes by its class.
    is_value = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None
    return kind.__qualname__, each(attributes(x).values()) if is_value else ()


def _has_no_size(x: object) -> bool:
    return not any(isinstance(part, compat.DimExpr) for part in attributes(x).values())


def _captured(fn: types.FunctionType) -> list[Any]:
    """Its defaults, and what it closes over. None of that if it assigns to such a variable."""
    assigns = any(op.opname == "STORE_DEREF" for op in dis.get_instructions(fn.__code__))
    return [] if assigns else [*closure(fn), *(fn.__defaults__ or ())]


def _is_fixed(x: object) -> bool:
    """Anything else that a function holds may be a log, a buffer or a cache."""
    if isinstance(x, tuple):
        return all(map(_is_fixed, x))
    return isinstance(x, (*_PLAIN, int, float, np.number, compat.DimExpr, types.FunctionType))
