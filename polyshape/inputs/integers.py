"""Python ints that `dynamic_axes` names as sizes.

From `Signature` down, the int `k` is a *carrier*: an array of shape `(k, 0)`. It has no elements,
and is bound, padded and batched like any other argument. Only the function gets the size back.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from polyshape.inputs.axes import Axes
from polyshape.inputs.trees import Node, Path, label
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.types import Array


def find(
    entries: Mapping[str, Any], call: Node, arrays: Sequence[Array], *, allow_absent: bool = False
) -> dict[Path, int]:
    """The scalars that `dynamic_axes` names as sizes, and the position of each among `arrays`."""
    paths = call.array_paths()
    shapes = {path: tuple(getattr(x, "shape", ())) for path, x in zip(paths, arrays, strict=True)}
    named = Axes(entries, call, shapes, allow_absent=allow_absent).integers
    return {path: i for i, path in enumerate(paths) if path in named}


def carried(positions: Mapping[Path, int], arrays: Sequence[Array]) -> list[Array]:
    """`arrays`, with a carrier in place of each int."""
    changed = list(arrays)
    for path, i in positions.items():
        changed[i] = carrier(arrays[i], label(path))
    return changed


def carrier(value: Any, name: str) -> Array:
    if type(value) is compat.DimExpr:  # A model is being called in another trace.
        return jnp.zeros((value, 0), bool)
    size = value if type(value) is int else _as_int(value, name)
    if not 0 <= size <= INT32_MAX:
        raise ShapeError(f"The argument {name} is a size, from 0 to {INT32_MAX}; it is {size}.")
    return np.empty((size, 0), bool)


def _as_int(value: Any, name: str) -> int:
    if isinstance(value, jax.core.Tracer):
        raise ShapeError(
            f"The argument {name} is a size, so it cannot be traced; it is {jax.typeof(value)}.",
            Suggestion("close over it, or list it in the static_argnames of the outer jax.jit."),
            Suggestion("name it in the dynamic_axes of the outer ps.jit or ps.export."),
        )
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value)
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    if is_array and not value.shape and jnp.issubdtype(value.dtype, jnp.integer):
        return int(value)
    found = f"{value.dtype}{list(value.shape)}" if is_array else f"a {type(value).__name__}"
    raise ShapeError(
        f"dynamic_axes makes the argument {name} a size, so it must be an int; it is {found}.",
        Suggestion("pass a Python int or a NumPy integer."),
    )
