"""Random numbers, bit for bit the unpadded draws.

Under partitionable threefry, JAX's default, an element's bits are a hash of the key and of its
row-major position. The padded draw hashes each element's position in the true shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from polyshape.bucketing.operand import Operand, flat_positions
from polyshape.bucketing.site import Site, rule
from polyshape.lowering import compat
from polyshape.lowering.dims import Shape
from polyshape.lowering.types import Array, DType

_LIMIT = "generators other than partitionable threefry"


def _check_generator(site: Site, key: Operand, shape: Shape = ()) -> None:
    impl = str(jax.random.key_impl(key.data))
    if impl != "threefry2x32":
        site.refuse(f"draws numbers that depend on the shape, with the {impl} generator")
    if site.is_padded(*shape) and not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        site.refuse(
            "draws numbers that depend on the shape, without jax_threefry_partitionable", *shape
        )


def hashes_positions(key: Array) -> bool:
    is_partitionable = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    return bool(is_partitionable) and str(jax.random.key_impl(key)) == "threefry2x32"


def hashed(words: Sequence[Array], positions: Array) -> list[Array]:
    """The two halves of each element's hash. A position past int32 is refused before the call."""
    upper = positions & np.uint32(0)  # Under `vmap`, both halves must have lanes if one does.
    return list(threefry2x32_p.bind(*words, upper, positions))


def bits_of(high: Array, low: Array, bit_width: int, dtype: DType) -> Array:
    if bit_width == 64:
        return (high.astype(dtype) << 32) | low.astype(dtype)
    return (high ^ low).astype(dtype)


def _hashed_positions(site: Site, key: Operand, shape: Shape) -> list[Array]:
    grid = site.extents.shape(key.shape + shape)
    words = jnp.unstack(jax.random.key_data(key.data), axis=-1)
    positions = flat_positions(site.extents, shape, np.uint32)
    return hashed(
        [lax.broadcast_in_dim(word, grid, range(key.ndim)) for word in words],
        lax.broadcast_in_dim(positions, grid, range(key.ndim, len(grid))),
    )


@rule("random_bits", limit=_LIMIT)
def random_bits(site: Site, key: Operand, *, bit_width: int, shape: Shape, **_: object) -> Array:
    _check_generator(site, key, shape)
    if not site.is_padded(*shape[1:]):
        return site.bind(key.data)
    high, low = _hashed_positions(site, key, shape)
    dtype = site.avals[0].dtype
    if len(site.avals) == 2 and bit_width < 64:
        return [high.astype(dtype), low.astype(dtype)]
    if len(site.avals) > 1:
        site.refuse("draws more streams than one hash gives", *shape[1:])
    return bits_of(high, low, bit_width, dtype)


@rule("random_split", limit=_LIMIT)
def random_split(site: Site, key: Operand, *, shape: Shape, **_: object) -> Array:
    _check_generator(site, key, shape)
    if not site.is_padded(*shape[1:]):
        return site.bind(key.data)
    words = jnp.stack(_hashed_positions(site, key, shape), axis=-1)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key.data))


@rule("random_fold_in", limit=_LIMIT)
def random_fold_in(site: Site, key: Operand, message: Operand) -> Array:
    _check_generator(site, key)
    return site.bind(key.data, message.data)


@rule("random_gamma", "random_poisson", limit=_LIMIT)
def rejection_sampler(site: Site, key: Operand, parameter: Operand, **params: Any) -> list[Operand]:
    _check_generator(site, key, parameter.shape)
    return site.inline(compat.sampler(site.name, params), key, parameter)
