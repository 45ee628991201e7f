"""`ps.capabilities`."""

from __future__ import annotations

from typing import Any

import jax

from polyshape.kernels import library
from polyshape.lowering.backend import PLATFORMS


def capabilities() -> dict[str, dict[str, Any]]:
    """What each platform supports.

    Returns:
        Per platform: `available` (a device is present), `dynamic_shapes` (polyshape serves
        variable shapes on it), `native_dynamic_shapes` (XLA itself takes dynamic inputs, which
        it does nowhere), `dim_dtype`, and `kernels`: the instruction set of the kernels that
        compute only true sizes, or None, in which case `why_no_kernels` says why.
    """

    def available(name: str) -> bool:
        try:
            return bool(jax.devices(name))
        except RuntimeError:
            return False

    return {
        name: {
            "available": available(name),
            "dynamic_shapes": True,
            "native_dynamic_shapes": False,
            "dim_dtype": "int32",
            "kernels": library.instruction_set() if name == "cpu" else None,
            "why_no_kernels": library.why_missing() if name == "cpu" else "they are for the CPU",
        }
        for name in PLATFORMS
    }
