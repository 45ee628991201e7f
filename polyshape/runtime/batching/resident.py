"""Puts a batch together and takes it apart on an accelerator, where its requests' arrays are.

A request becomes a list of lanes, and a batch is made of such lanes. So there are two small
programs for each shape of request and two for each batch, whichever requests meet in it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from polyshape.bucketing import arrays
from polyshape.lowering import compat
from polyshape.lowering.types import Array, Device, DType
from polyshape.runtime.arrays.padded import Padded
from polyshape.runtime.arrays.weights import moved
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.rows import rows_of
from polyshape.runtime.executables.instance import Instance

# The arguments or the results of one lane, at its capacities.
Lane: TypeAlias = list[Array]
# For each of them, the axis of its rows if a lane is a row.
Axes: TypeAlias = tuple[int | None, ...]
Shapes: TypeAlias = tuple[tuple[int, ...], ...]


def _split(
    given: Sequence[Array], count: int, axes: Axes, shapes: Shapes, dtypes: tuple[DType, ...]
) -> list[Lane]:
    columns = list(zip(map(jnp.asarray, given, dtypes), axes, shapes, strict=True))
    return [
        [arrays.fit(rows_of(x, axis, range(i, i + 1)), shape) for x, axis, shape in columns]
        for i in range(count)
    ]


@functools.cache
def _splitter(device: Device) -> Callable[..., Any]:
    """All lanes are committed. JAX would compile `stack` anew for each mix of the two kinds."""
    there = jax.sharding.make_single_device_sharding(device)
    return jax.jit(_split, static_argnums=(1, 2, 3, 4), out_shardings=there)


def split(
    given: Sequence[Array], count: int, axes: Axes, batch: Instance, device: Device
) -> list[Lane]:
    """A request's lanes."""
    there = jax.sharding.make_single_device_sharding(device)
    # The caller may fill a NumPy array again before XLA has read it.
    own = (
        x.data if isinstance(x, Padded) else x.copy() if isinstance(x, np.ndarray) else x
        for x in given
    )
    shapes = tuple(shape[1:] for shape in batch.targets[: len(given)])
    dtypes = tuple(spec.dtype for spec in batch.program.layout.arguments[: len(given)])
    with compat.no_mesh():
        lanes: list[Lane] = _splitter(device)(
            [moved(x, there) for x in own], count, axes, shapes, dtypes
        )
    return lanes


@jax.jit
def stack(lanes: Sequence[Lane]) -> list[Array]:
    return [jnp.stack(column) for column in zip(*lanes, strict=True)]


@functools.partial(jax.jit, static_argnums=1)
def unstack(stacks: Sequence[Array], count: int) -> list[Lane]:
    return [[x[i] for x in stacks] for i in range(count)]


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _join(lanes: Sequence[Lane], axes: Axes, shapes: Shapes, weak: tuple[bool, ...]) -> Lane:
    results = []
    for i, (axis, shape) in enumerate(zip(axes, shapes, strict=True)):
        parts = [arrays.fit(lane[i], shape) for lane in lanes]
        whole = parts[0] if axis is None else jnp.concatenate(parts, axis)
        results.append(compat.with_weak_type(whole, weak[i]))
    return results


def join(lanes: Sequence[Lane], axes: Axes, launch: Launch) -> list[Array]:
    """A request's results. `launch` is that of each of its lanes."""
    weak = tuple(spec.weak_type for spec in launch.variant.outputs)
    with compat.no_mesh():
        results: list[Array] = _join(lanes, axes, tuple(launch.shapes or ()), weak)
    return results
