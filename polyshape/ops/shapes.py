"""The few helpers for shape-polymorphic layers that `jnp` lacks."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from polyshape.frontend.symbolic.observer import observer_of
from polyshape.frontend.symbolic.twins import is_symbolic
from polyshape.lowering.types import Array


def dimension_size(x: Array, axis: int) -> jax.Array:
    """The true size of an axis, as an int32 scalar."""
    return jnp.asarray(jnp.shape(x)[axis], np.int32)


def dynamic_shape(x: Array) -> jax.Array:
    """The true shape, as an int32 vector."""
    return jnp.array([dimension_size(x, axis) for axis in range(jnp.ndim(x))], np.int32)


def is_dynamic(x: Array, axis: int | None = None) -> bool:
    """Whether a size, an array's axis, or any axis of an array is symbolic in this trace."""
    sizes = [x] if is_symbolic(x) else jnp.shape(x) if axis is None else [jnp.shape(x)[axis]]
    for size in sizes:
        if observer := observer_of(size):
            observer.tell_apart(size)
    return is_symbolic(*sizes)


def top_k_mask(x: Array, k: Array, axis: int = -1) -> jax.Array:
    """True at the `k` largest elements along `axis`; of equal ones, at the first.

    Unlike `lax.top_k`'s, this `k` may be traced, and may exceed the size of the axis.
    """
    order = jnp.argsort(x, axis=axis, descending=True, stable=True)
    mask: jax.Array = jnp.argsort(order, axis=axis) < jnp.asarray(k)
    return mask
