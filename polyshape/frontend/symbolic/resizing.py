"""`jax.image.resize` with one trace for all sizes.

JAX leaves an axis alone if its size does not change. As a guard, that would double the variants
with each axis of each call. Here the program makes that choice.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from polyshape.bucketing import arrays
from polyshape.bucketing.extents import from_jax
from polyshape.frontend.symbolic.twins import is_symbolic, stands_in
from polyshape.lowering import compat
from polyshape.lowering.dims import Condition
from polyshape.lowering.types import Array, Extent

_Method = jax.image.ResizeMethod


def _is_open(before: Extent, after: Extent) -> bool:
    """Whether the sizes are never 0, and may be equal or not."""
    if not is_symbolic(before, after):
        return False
    decide = (before if is_symbolic(before) else after).scope.bounds.decide
    a, b = from_jax(before), from_jax(after)
    is_filled = decide(Condition.of(a, ">", 0)) and decide(Condition.of(b, ">", 0))
    return bool(is_filled) and decide(Condition.of(a, "==", b)) is None


def resize(
    original: Callable[..., Array],
    image: Array,
    shape: Sequence[Extent],
    method: Any,
    antialias: bool,
    precision: Any,
) -> Array:
    kind = _Method.from_string(method) if isinstance(method, str) else method
    sizes: tuple[Extent, ...] = (*jnp.shape(image), *shape)
    is_ours = all(isinstance(x.scope, compat.Scope) for x in sizes if is_symbolic(x))
    is_plain = kind is _Method.NEAREST or (
        kind in compat.RESIZE_KERNELS and kind.name != "CUBIC_PYTORCH"
    )
    if not (is_ours and is_plain and len(sizes) == 2 * len(shape)):
        return original(image, shape, method, antialias, precision)

    def open_axes(dims: Sequence[Extent]) -> list[int]:
        return [i for i in range(len(shape)) if _is_open(dims[i], dims[len(shape) + i])]

    symbolic = stands_in("resize", *sizes, if_symbolic=bool(open_axes(sizes)))
    axes = open_axes(symbolic) if symbolic else []
    rest = tuple(sizes[axis] if axis in axes else size for axis, size in enumerate(shape))
    image = original(image, rest, method, antialias, precision)
    for axis in axes:
        before, after = sizes[axis], shape[axis]
        wanted = (*image.shape[:axis], after, *image.shape[axis + 1 :])
        if kind is _Method.NEAREST:  # JAX's own takes symbolic sizes to differ, with no guard.
            resampled = original(image, wanted, method, antialias, precision)
        else:
            _, kernel = compat.RESIZE_KERNELS[kind]
            resampled = compat.resample(
                image, wanted, [axis], [after / before], [0.0], kernel, antialias, precision
            )
        padding = [(0, after - before if i == axis else 0, 0) for i in range(image.ndim)]
        kept = jax.lax.pad(image, arrays.zeros((), image.dtype), padding)
        image = jax.lax.select(jnp.equal(before, after), kept, resampled)
    return image
