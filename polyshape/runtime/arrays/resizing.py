"""Pads and crops arrays in the way that is cheaper where they are.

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
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    if not is_concrete or x.sharding.memory_kind != "device":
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
    with compat.top_level(), compat.no_mesh():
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


class Trips:
    """What a model's trips through the host have cost. Without `may_compile`, they never end."""

    def __init__(self, may_compile: bool) -> None:
        self._may_compile = may_compile
        self._spent: Table[Hashable, int] = Table()

    def are_over(self, purpose: Hashable, *given: Array) -> bool:
        """Counts one for these arrays, and tells whether an op on the device is to take over."""
        remote = [x for x in given if is_remote(x)] if self._may_compile else []
        if not remote:
            return False
        key = purpose, *((x.shape, x.dtype) for x in remote)
        spent = self._spent.get(key, 0)
        if spent < COMPILE_COST:
            spent += sum(TRIP_COST + 2 * x.nbytes for x in remote)
            self._spent.put(key, spent)
        return spent >= COMPILE_COST

    def pad(self, x: Array, shape: tuple[int, ...], dtype: DType, fill: Array = None) -> Array:
        return (
            resized(x, shape, fill) if self.are_over(shape, x) else host.pad(x, shape, dtype, fill)
        )

    def crop(self, x: Array, shape: tuple[int, ...]) -> Array:
        if x.shape != shape and self.are_over(shape, x):
            return resized(x, shape)
        return host.crop(x, shape, True)

    def widened(self, x: Array, shape: tuple[int, ...]) -> Array:
        """A cotangent, padded to `shape`. It may be a tracer."""
        if np.shape(x) == shape:
            return x
        if isinstance(x, jax.core.Tracer):
            return arrays.fit(x, shape)
        with compat.top_level(), host.own_transfers():
            return self.pad(x, shape, x.dtype)


class Resizer:
    """For the arrays of one shape of call. It has a shortcut for those in a CPU's memory."""

    def __init__(self, trips: Trips) -> None:
        self._trips = trips
        self._routes: dict[Hashable, _Route] = {}

    def pad(self, x: Array, shape: tuple[int, ...], dtype: DType, fill: Array) -> Array:
        if fill is None and (route := self._on_cpu(x, shape, True)):
            return route.resize(x)
        return self._trips.pad(x, shape, dtype, fill)

    def crop(self, x: Array, shape: tuple[int, ...]) -> Array:
        if route := self._on_cpu(x, shape, False):
            return route.resize(x)
        return self._trips.crop(x, shape)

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
