"""An FFT whose length may be symbolic, which JAX's own cannot be lowered with.

StableHLO has the length as an attribute. So a module holds a custom call with the length as an
operand, and refinement makes an `fft` of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import batching

from polyshape.lowering import compat
from polyshape.lowering.types import Array, Extent, LoweringContext

TARGET = "polyshape.fft"

# It has the parameters of `lax.fft_p`.
fft_p = core.Primitive("polyshape_fft")
fft_p.def_impl(lax.fft)
fft_p.def_effectful_abstract_eval(lax.fft_p.abstract_eval)


def _batch(_: object, operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    (x,), (axis,) = operands, axes
    if axis is None:
        return fft_p.bind(x, **params), None
    return fft_p.bind(jnp.moveaxis(x, axis, 0), **params), 0


def _real_axis_last(x: Array, *, fft_type: lax.FftType, fft_lengths: Sequence[Extent]) -> Array:
    """On several axes at once, cuFFT's inverse assumes more symmetry than JAX's does."""
    x = jnp.moveaxis(x, -1, 0)
    x = fft_p.bind(x, fft_type=lax.FftType.IFFT, fft_lengths=fft_lengths[:-1])
    return fft_p.bind(jnp.moveaxis(x, 0, -1), fft_type=fft_type, fft_lengths=fft_lengths[-1:])


def _lower(
    ctx: LoweringContext, x: Array, *, fft_type: lax.FftType, fft_lengths: Sequence[Extent]
) -> Any:
    if not any(map(jax.export.is_symbolic_dim, fft_lengths)):
        fn: Any = lax.fft
    elif fft_type == lax.FftType.IRFFT and len(fft_lengths) > 1:
        fn = _real_axis_last
    else:
        return compat.call_with_sizes(ctx, TARGET, x, fft_lengths, fft_type.name)
    lowered = compat.lower_fun(lambda x: fn(x, fft_type=fft_type, fft_lengths=fft_lengths), False)
    return lowered(ctx, x)


batching.fancy_primitive_batchers[fft_p] = _batch
compat.register_lowering(fft_p, _lower)
