"""Arrays, keys and Refs: their types, and where they are."""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from polyshape.lowering.compat.names import private
from polyshape.lowering.types import Array, Aval, DType, Sharding


def _public_convert(x: Array, dtype: DType, weak_type: bool) -> Array:
    return lax.convert_element_type_p.bind(x, new_dtype=dtype, weak_type=weak_type, sharding=None)


def _public_put(
    aval: Aval, sharding: Sharding, arrays: list[Array], _: object, committed: bool
) -> Array:
    with jax.core.eval_context(), jax.default_device(next(iter(sharding.device_set))):
        array = jax.device_put(arrays[0], sharding if committed else None)
        return with_weak_type(array, aval.weak_type)


# The class of every `jax.Array` that is neither a tracer nor a PRNG key.
ArrayImpl: Any = private("array:ArrayImpl", "jaxlib.xla_client:ArrayImpl")
_convert_element_type = private("lax.lax:_convert_element_type", otherwise=_public_convert)
_put = private("interpreters.pxla:batched_device_put", otherwise=_public_put)
_Typed = private(
    "literals:TypedNdArray", otherwise=False, check=lambda c: issubclass(c, np.ndarray)
)
_auto_insert_reshard = private("core:auto_insert_reshard")


def _holder(ref: Any) -> Any:
    holder = getattr(ref, "_refs", None)
    return holder if hasattr(holder, "_buf") else None


def ref_buffer(ref: Any) -> Array:
    """The array that a `jax.Ref` holds now. Unlike `ref[...]`, it is no copy."""
    holder = _holder(ref)
    return ref[...] if holder is None else holder._buf


def set_ref_buffer(ref: Any, array: Array) -> None:
    holder = _holder(ref)
    if holder is None:
        ref[...] = array
    else:
        holder._buf = array


def with_weak_type(x: Array, weak: bool) -> Array:
    if jax.typeof(x).weak_type == weak:
        return x
    return _convert_element_type(x, jax.typeof(x).dtype, weak_type=weak)


def weakly_typed(x: Array) -> Array:
    """A NumPy array that JAX promotes as it does Python's scalars, also after pickling."""
    return _Typed(x, jax.core.ShapedArray(x.shape, x.dtype, weak_type=True)) if _Typed else x


if _Typed:
    copyreg.pickle(
        _Typed, lambda x: (weakly_typed if x.weak_type else np.asarray, (np.asarray(x),))
    )


def varying_alike(arrays: Sequence[Array]) -> list[Array]:
    """Under `shard_map`, the arrays typed to differ between shards wherever one of them does."""
    varies = any(jax.typeof(x).mat.varying for x in arrays)
    return list(_auto_insert_reshard(*arrays) if varies else arrays)


def varying_like(aval: Aval, operands: Sequence[Aval]) -> Aval:
    """Under `shard_map`, a result differs between shards wherever an operand does."""
    found = max(operands, key=lambda operand: len(operand.mat.varying), default=None)
    if found is None or not found.mat.varying:
        return aval
    sharding = jax.NamedSharding(found.sharding.mesh, jax.P())
    return aval.update(sharding=sharding, manual_axis_type=found.mat)


def to_device(x: Array, weak: bool, like: jax.Array) -> jax.Array:
    """`jax.device_put` onto the device of `like`: faster, and it can keep a weak type."""
    return putting(x.shape, x.dtype, weak, like)(x)


def putting(
    shape: Sequence[int], dtype: DType, weak: bool, like: jax.Array
) -> Callable[[Array], jax.Array]:
    """`to_device`, for many NumPy arrays of one type."""
    aval = jax.core.ShapedArray(shape, dtype, weak_type=weak)
    sharding, devices, committed = like.sharding, list(like.devices()), like.committed
    return lambda x: _put(aval, sharding, [x], devices, committed)


def to_default_device(x: Array) -> jax.Array:
    """A NumPy array, uncommitted on the first device, whatever is being traced or guarded."""
    device, aval = jax.local_devices()[0], jax.core.ShapedArray(x.shape, x.dtype)
    sharding = jax.sharding.make_single_device_sharding(device)
    with jax.transfer_guard_host_to_device("allow"):
        array: jax.Array = _put(aval, sharding, [x], [device], False)
    return array


@functools.cache
def _generator(dtype: DType) -> tuple[str, tuple[int, ...]]:
    names = []

    def words(key: Array) -> Array:
        names.append(str(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    shape = jax.eval_shape(words, jax.ShapeDtypeStruct((), dtype)).shape
    return names[0], shape


def generator_name(dtype: DType) -> str:
    """The name of the generator behind a PRNG key dtype."""
    return _generator(dtype)[0]


def key_words(dtype: DType) -> tuple[int, ...]:
    """The shape of the uint32 words of one PRNG key."""
    return _generator(dtype)[1]
