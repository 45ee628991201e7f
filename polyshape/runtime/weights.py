"""Weights and closed-over constants, on the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from polyshape.ir.variant import Variant
from polyshape.lowering import compat


class Weights(NamedTuple):
    """The arrays that a model holds, placed where its executables take them.

    Attributes:
        constants: The large arrays that the function closes over.
        params: The arrays of `params`.
        traced: Whether some of those are tracers.
    """

    constants: Sequence[Any] | Mapping[int, Any] = ()
    params: Sequence[Any] = ()
    traced: bool = False

    def of(self, variant: Variant) -> Sequence[Any]:
        """Those that a variant's programs take, in order."""
        if not variant.constants:
            return self.params
        return [*(self.constants[i] for i in variant.constants), *self.params]


def on_device(x: Any, sharding: Any = None) -> jax.Array:
    """A device array that later changes to `x` do not reach."""
    if isinstance(x, jax.core.Tracer):
        return x  # type: ignore[return-value]
    return moved(np.array(x) if isinstance(x, np.ndarray) else x, sharding)


def moved(x: Any, sharding: Any) -> jax.Array:
    """`x` with a sharding, or, given None, on the default device. It may share `x`'s memory."""
    if isinstance(x, jax.Array):
        if sharding is None and x.committed:
            sharding = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        if sharding is None or x.sharding == sharding:
            return x
    elif sharding is not None and not sharding.is_fully_addressable:
        values = np.asarray(x, jax.typeof(x).dtype)
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
    with compat.no_mesh():
        array: jax.Array = jax.device_put(x, sharding)
    return array
