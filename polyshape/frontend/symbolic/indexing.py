"""Indexing with a mask that depends on data, and with a size among arrays of positions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from polyshape.frontend.symbolic import observer, selection
from polyshape.lowering import compat

Original = Callable[..., Any]


def _is_data(x: Any) -> bool:
    """Whether its values are unknown, in a trace that can have data-dependent sizes."""
    is_traced = isinstance(x, jax.core.Tracer) and observer.current.get() is not None
    return is_traced and x.to_concrete_value() is None


def _is_mask(x: Any) -> bool:
    return _is_data(x) and x.dtype == np.bool_ and x.ndim > 0


def _axes_taken(index: Any) -> int:
    if index is None or index is Ellipsis or isinstance(index, bool):
        return 0
    return int(index.ndim) if getattr(index, "dtype", None) == np.bool_ else 1


def parse_indices(original: Original, indices: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
    """JAX's own takes neither a size nor a traced mask. Both become arrays of positions."""
    if not any(isinstance(x, compat.DimExpr) or _is_mask(x) for x in indices):
        return original(indices, shape, *args, **kwargs)
    axis = 0
    changed: list[Any] = []
    for index in indices:
        if _is_mask(index):
            if index.shape != shape[axis : axis + index.ndim]:
                raise IndexError(
                    f"A mask of shape {index.shape} does not fit axis {axis} of {shape}."
                )
            changed += selection.nonzero(index)
        else:
            changed.append(jnp.asarray(index) if isinstance(index, compat.DimExpr) else index)
        skipped = len(shape) - sum(map(_axes_taken, indices)) if index is Ellipsis else 0
        axis += _axes_taken(index) + skipped
    return original(tuple(changed), shape, *args, **kwargs)


def nonzero(original: Original, a: Any, **options: Any) -> Any:
    return (
        selection.nonzero(a)
        if _is_data(a) and options.get("size") is None
        else original(a, **options)
    )


def unique(original: Original, ar: Any, *args: Any, **options: Any) -> Any:
    flags = {
        name: value for name, value in options.items() if name.startswith(("return_", "equal_"))
    }
    others = [value for name, value in options.items() if name not in flags and name != "sorted"]
    is_plain = len(args) <= 3 and all(value is None or value is True for value in others)
    return (
        selection.unique(ar, *args, **flags)
        if _is_data(ar) and is_plain
        else original(ar, *args, **options)
    )
