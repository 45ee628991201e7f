"""Convolutions whose kernel is padded along a spatial axis, as in the gradient of any weights.

The padded taps are zeros. They would make NaN of a real infinity or NaN in the input, also in
outputs that have no such term. So those elements are taken out before, and put back after.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.lowering.types import Array, Extent


class Sweep(NamedTuple):
    """How the kernel moves along one spatial axis.

    Attributes:
        positions: Where each element of the input is, after the convolution's padding and dilation.
        taps: How many are real.
    """

    positions: Array
    stride: Extent
    dilation: Extent
    taps: Array
    is_padded: bool

    def terms(self, count: Extent) -> Array:
        """For each output and each element of the input, whether a real tap joins them."""
        offsets = self.positions - self.stride * lax.iota(np.int32, count)[:, None]
        tap, rest = jnp.divmod(offsets, self.dilation)
        return (rest == 0) & (tap >= 0) & (tap < self.taps)


def with_counts(convolve: Callable[..., Array], x: Array, kernel: Array, real: Array) -> Array:
    """The finite part is convolved alone. Only if there is another part, two more convolutions
    count each output's non-finite terms and their signs.
    """

    def count(a: Array, b: Array) -> Array:
        highest = (lax.Precision.HIGHEST,) * 2
        a, b = a.astype(np.float32), b.astype(np.float32)
        return jnp.round(convolve(a, b, preferred_element_type=None, precision=highest))

    def tame(a: Array) -> Array:
        """An infinity leaves its sign, since a zero would make NaN of an infinite tap."""
        return lax.select(jnp.isfinite(a), a, lax.sign(arrays.where(a == a, a, 0)))

    def wild(a: Array, b: Array) -> Array:
        """The sum of the terms in which `a` is not finite, or zero."""
        terms = count(~jnp.isfinite(a), real)
        signs = count(arrays.where(jnp.isinf(a), lax.sign(a), 0), lax.sign(b))
        return jnp.where(terms > 0, jnp.where(abs(signs) == terms, signs * np.inf, np.nan), 0)

    def restore(out: Array) -> Array:
        if x.dtype.kind == "c":
            extra = lax.complex(
                wild(x.real, kernel.real) - wild(x.imag, kernel.imag),
                wild(x.real, kernel.imag) + wild(x.imag, kernel.real),
            )
        else:
            extra = wild(x, kernel)
        return lax.select(extra == 0, out, out + extra.astype(out.dtype))

    tamed = lax.complex(tame(x.real), tame(x.imag)) if x.dtype.kind == "c" else tame(x)
    return lax.cond(jnp.isfinite(x).all(), lambda out: out, restore, convolve(tamed, kernel))


def with_marks(
    convolve: Callable[..., Array],
    x: Array,
    kernel: Array,
    sweeps: Sequence[Sweep],
    numbers: lax.ConvDimensionNumbers,
    groups: tuple[Extent, Extent],
) -> Array:
    """One convolution and no branch, which on a GPU would wait for the host. It is for few outputs.

    Only the elements that padded taps can reach are taken out: in a gradient, the last rows. An
    output that has one of them as a term is NaN, though the sum might have been an infinity.

    Args:
        groups: The number of them among the features, and in the batch.
    """
    is_reached = lax.full(x.shape, False)
    for axis, sweep in zip(numbers.lhs_spec[2:], sweeps, strict=True):
        if sweep.is_padded:
            is_past = sweep.positions >= sweep.taps * sweep.dilation
            is_reached |= lax.broadcast_in_dim(is_past, x.shape, (axis,))
    taken = is_reached & ~jnp.isfinite(x)
    out = convolve(arrays.where(~taken, x, 0), kernel)

    batch, features, *counts = (out.shape[axis] for axis in numbers.out_spec)
    marks = taken.transpose(numbers.lhs_spec)
    width, spatial = kernel.shape[numbers.rhs_spec[1]], marks.shape[2:]
    marks = marks.reshape(groups[1], batch, groups[0], width, *spatial).any(3)
    for sweep, count in zip(sweeps, counts, strict=True):  # The axis comes back as the last.
        marks = (jnp.moveaxis(marks, 3, -1)[..., None, :] & sweep.terms(count)).any(-1)
    # At most one of the two kinds of groups has several.
    group_count = groups[0] * groups[1]
    marks = marks.swapaxes(0, 1).reshape(batch, group_count, 1, *counts)
    marks = jnp.broadcast_to(marks, (batch, group_count, features // group_count, *counts))
    marks = marks.reshape(batch, features, *counts).transpose(np.argsort(numbers.out_spec))
    return arrays.where(~marks, out, np.nan)
