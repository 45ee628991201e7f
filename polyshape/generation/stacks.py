"""Copies one sequence's array into and out of a stack, and touches no other lane.

On a CPU, NumPy writes straight into the stack's memory, which takes no compile. That is safe
because nobody else holds a stack. Elsewhere it is a small program for each pair of shapes.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from polyshape.bucketing import arrays, host
from polyshape.ir.steps import state_positions
from polyshape.lowering import compat
from polyshape.lowering.types import Array, Device, DType
from polyshape.runtime.arrays.padded import Padded
from polyshape.runtime.batching.steps import StepInstance
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.executables.instance import Instance


def is_in_reach(device: Device, dtype: DType) -> bool:
    """Whether NumPy can write to such an array. XLA packs the types that are under a byte."""
    return bool(device.platform == "cpu") and jax.dtypes.itemsize_bits(dtype) % 8 == 0


@functools.lru_cache(maxsize=256)
def _zeros(kind: jax.ShapeDtypeStruct) -> jax.stages.Compiled:
    def zeros() -> Array:
        return compat.with_weak_type(arrays.zeros(kind.shape, kind.dtype), kind.weak_type)

    with compat.no_mesh():
        return jax.jit(zeros, out_shardings=kind.sharding).lower().compile()


def blank(kind: jax.ShapeDtypeStruct, device: Device) -> jax.Array:
    if not is_in_reach(device, kind.dtype):
        return _zeros(kind)()  # type: ignore[no-any-return]
    with compat.no_mesh():
        stack: jax.Array = jax.device_put(host.blank(kind.shape, kind.dtype), kind.sharding)
    return compat.to_device(np.asarray(stack), True, stack) if kind.weak_type else stack


def placed(values: Array, weak_type: bool, device: Device) -> Padded:
    """An array of a state that no step has made."""
    with compat.no_mesh():
        x = jax.device_put(np.array(values), device)
    return Padded(compat.to_device(np.array(values), True, x) if weak_type else x, x.shape)


def _memory(stack: jax.Array) -> Any:
    address = stack.block_until_ready().unsafe_buffer_pointer()
    data: Any = (ctypes.c_char * stack.nbytes).from_address(address)
    return np.frombuffer(data, stack.dtype).reshape(stack.shape)


@functools.partial(jax.jit, donate_argnums=0)
def _put(stack: jax.Array, lane: Array, x: jax.Array) -> jax.Array:
    x = arrays.fit(x, [*map(min, x.shape, stack.shape[1:])])[None]
    updated = jax.lax.dynamic_update_slice(stack, x, (lane, *[jnp.int32(0)] * (x.ndim - 1)))
    return compat.with_weak_type(updated, jax.typeof(stack).weak_type)  # type: ignore[no-any-return]


@jax.jit
def _take(stack: jax.Array, lane: Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, lane, keepdims=False)  # type: ignore[no-any-return]


def put(stack: jax.Array, lane: int, x: Padded) -> jax.Array:
    """The stack with `x` in one lane. The one that was given must not be used again."""
    if 0 in x.shape:
        return stack
    if not is_in_reach(stack.device, stack.dtype):
        return _put(stack, np.int32(lane), x.data)  # type: ignore[no-any-return]
    corner = host.corner(x.shape)
    _memory(stack)[lane, ...][corner] = np.asarray(x.data)[corner]
    return stack


def take(stack: jax.Array, lane: int, shape: Sequence[int]) -> Padded:
    """A copy of one lane, whose true shape is given."""
    if not is_in_reach(stack.device, stack.dtype):
        return Padded(_take(stack, np.int32(lane)), shape)
    values = _memory(stack)[lane, ...][host.corner(tuple(shape))] if stack.size else None
    values = np.empty(shape, stack.dtype) if values is None else values.copy()
    return Padded(compat.to_device(values, stack.weak_type, stack), shape)


def compile_copies(decode: Runner, listed: Sequence[Instance], initial: Sequence[Padded]) -> None:
    """Compiles what `put` and `take` need for the states that these instances return."""
    signature, placement = decode.package.signature, decode.placement

    def state(instance: Instance) -> list[jax.ShapeDtypeStruct]:
        _, outputs = placement.types(instance.variant, instance.program.layout, instance.capacities)
        return [outputs[i] for i in state_positions(signature, instance.variant.result)]

    pooled = [instance.stacks for instance in listed if isinstance(instance, StepInstance)]
    sources = [state(instance) for instance in listed if not isinstance(instance, StepInstance)]
    sources += [[stack.update(shape=stack.shape[1:]) for stack in each] for each in pooled]
    lane = jax.ShapeDtypeStruct((), np.int32)
    sources += [[jax.ShapeDtypeStruct(x.capacity, x.dtype) for x in initial]] if initial else []
    for i, stack in dict.fromkeys(item for each in pooled for item in enumerate(each)):
        if not is_in_reach(placement.devices[0], stack.dtype):
            _zeros(stack)
            _take.lower(stack, lane).compile()
            for source in dict.fromkeys(each[i] for each in sources):
                _put.lower(stack, lane, source).compile()
