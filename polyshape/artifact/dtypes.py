"""The names of dtypes in a file."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from polyshape.bucketing.arrays import is_key
from polyshape.lowering import compat
from polyshape.lowering.types import DType


def write_dtype(dtype: DType) -> str:
    if dtype == jax.dtypes.float0:
        return "float0"
    return f"key:{compat.generator_name(dtype)}" if is_key(dtype) else str(dtype.name)


@functools.cache
def read_dtype(name: str) -> DType:
    if name.startswith("key:"):
        return jax.eval_shape(lambda: jax.random.key(0, impl=name[4:])).dtype
    if name == "float0":
        return jax.dtypes.float0
    dtype = jnp.dtype(name)
    if not jnp.issubdtype(dtype, jnp.number) and dtype != jnp.bool_:
        raise ValueError(f"{name!r} is not a dtype of JAX")
    return dtype
