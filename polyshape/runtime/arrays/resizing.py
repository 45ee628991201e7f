"""Pads and crops the arrays of one shape of call in the way that is cheaper where they are.

NumPy reaches a CPU's memory for free. On an accelerator it costs a trip through the host at each
call, while an op on the device costs a small compile for each shape, once. So the trips are
counted, and end when they have cost as much as that compile.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from polyshape.bucketing import arrays, host
from polyshape.lowering import compat
from polyshape.lowering.types import Array, DType, Sharding
from polyshape.tables import Table

# Estimates, in the bytes that the host's link moves in the same time. They are never timed, so
# that all processes of a mesh change over at the same call.
TRIP_COST = 1 << 20
COMPILE_COST = 256 << 20
# Sizes that come from the data give one shape of call many shapes of result.
_MAX_ROUTES = 16


def is_remote(x: Array) -> bool:
    """Whether it is an array in an accelerator's memory."""
    if type(x) is not compat.ArrayImpl or x.sharding.memory_kind != "device":
        return False
    return bool(next(iter(x.sharding.device_set)).platform != "cpu")


def _fit(x: Array, shape: tuple[int, ...], fill: Array) -> Array:
    return compat.with_weak_type(arrays.fit(x, shape, fill), jax.typeof(x).weak_type)


@functools.lru_cache(maxsize=64)
def _resizer(sharding: Sharding) -> Callable[..., jax.Array]:
    return jax.jit(_fit, static_argnums=1, out_shardings=sharding)


def resized(x: jax.Array, shape: Sequence[int], fill: Array = None) -> Array:
    """`x`, padded or cut by an op on its devices."""
    sharding = host.sharding_for(x, shape) if x.sharding.num_devices > 1 else None
    with compat.no_mesh():
        return _resizer(sharding)(x, tuple(shape), fill)


class _Route(NamedTuple):
    """How arrays of one type are resized in a CPU's memory, while they are placed alike."""

    sharding: Sharding
    committed: bool
    resize: Callable[[jax.Array], Array]


def _route(x: jax.Array, shape: tuple[int, ...], is_argument: bool) -> _Route:
    put, dtype = compat.putting(shape, x.dtype, x.weak_type, x), x.dtype
    is_plain = not (x.committed or x.weak_type)  # Then an executable takes a NumPy array as well.
    corner = host.short_corner(*((x.shape, shape) if is_argument else (shape, x.shape)))

    def pad(x: jax.Array) -> Array:
        padded = host.blank(shape, dtype)
        padded[corner] = x
        return padded if is_plain else put(padded)

    def crop(x: jax.Array) -> Array:
        return put(np.asarray(x)[corner])

    return _Route(x.sharding, x.committed, pad if is_argument else crop)


class Resizer:
    """The arrays of one shape of call. Without `may_compile`, all go through the host."""

    def __init__(self, may_compile: bool) -> None:
        self._may_compile = may_compile
        self._spent: Table[Hashable, int] = Table()
        self._routes: dict[Hashable, _Route] = {}

    def pad(self, x: Array, shape: tuple[int, ...], dtype: DType, fill: Array) -> Array:
        if fill is None and (route := self._on_cpu(x, shape, True)):
            return route.resize(x)
        if self._stays(x, shape):
            return resized(x, shape, fill)
        return host.pad(x, shape, dtype, fill)

    def crop(self, x: Array, shape: tuple[int, ...]) -> Array:
        if route := self._on_cpu(x, shape, False):
            return route.resize(x)
        if x.shape != shape and self._stays(x, shape):
            return resized(x, shape)
        return host.crop(x, shape, True)

    def _on_cpu(self, x: Array, shape: tuple[int, ...], is_argument: bool) -> _Route | None:
        """Tiny calls spend their time here, so all that follows from a type is worked out once."""
        if type(x) is not compat.ArrayImpl:
            return None
        key, sharding = (x.aval, shape, is_argument), x.sharding
        route = self._routes.get(key)
        if route is not None and route.sharding == sharding and route.committed == x.committed:
            return route
        is_here = (
            sharding.num_devices == 1 and sharding.memory_kind == "device" and not is_remote(x)
        )
        if not is_here or x.shape == shape or x.dtype == jax.dtypes.float0:
            return None
        route = _route(x, shape, is_argument)
        if len(self._routes) < _MAX_ROUTES:
            self._routes[key] = route
        return route

    def _stays(self, x: Array, shape: Sequence[int]) -> bool:
        if not (self._may_compile and is_remote(x)):
            return False
        key = x.shape, x.dtype, *shape
        spent = self._spent.get(key, 0)
        if spent < COMPILE_COST:
            self._spent.put(key, spent := spent + TRIP_COST + 2 * x.nbytes)
        return spent >= COMPILE_COST
