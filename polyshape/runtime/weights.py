"""A model's weights and closed-over constants, on the device."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from polyshape.runtime.variant import Variant


def on_device(x: Any) -> jax.Array:
    """A device array that later changes to `x` do not reach."""
    if isinstance(x, jax.Array):
        return x
    array: jax.Array = jax.device_put(np.array(x) if isinstance(x, np.ndarray) else x)
    return array


@dataclasses.dataclass(frozen=True)
class Weights:
    params: Sequence[jax.Array] = ()
    constants: Sequence[jax.Array] = ()

    @staticmethod
    def of(params: Sequence[Any], constants: Sequence[Any]) -> Weights:
        return Weights([*map(on_device, params)], [*map(on_device, constants)])

    def for_variant(self, variant: Variant) -> list[jax.Array]:
        return [*(self.constants[i] for i in variant.constants), *self.params]
