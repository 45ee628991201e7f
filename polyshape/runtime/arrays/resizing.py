"""Pads and crops the arrays of one shape of call in the way that is cheaper where they are.

NumPy reaches a CPU's memory for free. On an accelerator it costs a trip through the host at each
call, while an op on the device costs a small compile for each shape, once. So the trips are
counted, and end when they have cost as much as that compile.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

import jax

from polyshape.bucketing import arrays, host
from polyshape.lowering import compat
from polyshape.lowering.types import Array, DType, Sharding
from polyshape.tables import Table

# Estimates, in the bytes that the host's link moves in the same time. They are never timed, so
# that all processes of a mesh change over at the same call.
TRIP_COST = 1 << 20
COMPILE_COST = 256 << 20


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


class Resizer:
    """Without `may_compile`, all arrays go through the host."""

    def __init__(self, may_compile: bool) -> None:
        self._may_compile = may_compile
        self._spent: Table[Hashable, int] = Table()

    def pad(self, x: Array, shape: Sequence[int], dtype: DType, fill: Array) -> Array:
        if self._stays(x, shape):
            return resized(x, shape, fill)
        return host.pad(x, shape, dtype, fill)

    def crop(self, x: Array, shape: Sequence[int]) -> Array:
        if x.shape != shape and self._stays(x, shape):
            return resized(x, shape)
        return host.crop(x, shape, True)

    def _stays(self, x: Array, shape: Sequence[int]) -> bool:
        if not (self._may_compile and is_remote(x)):
            return False
        key = x.shape, x.dtype, *shape
        spent = self._spent.get(key, 0)
        if spent < COMPILE_COST:
            self._spent.put(key, spent := spent + TRIP_COST + 2 * x.nbytes)
        return spent >= COMPILE_COST
