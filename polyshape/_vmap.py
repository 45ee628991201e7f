"""`ps.vmap`: a function of one example, as a function of a ragged batch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from polyshape import tracebacks
from polyshape.frontend import frames
from polyshape.frontend.function import call_unchanged
from polyshape.inputs import trees
from polyshape.inputs.ragged import is_ragged
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.lowering.types import Array, TreeDef
from polyshape.ragged import shards, tracing
from polyshape.ragged.batch import Batch
from polyshape.ragged.plan import Plan
from polyshape.runtime.arrays.padded import cropped


def vmap(fn: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
    """Like `jax.vmap`, for a batch from `ps.stack`, whose examples each have their own sizes.

    A result with an axis that varies is a `ps.Ragged`, and any other a plain stacked array.

    Args:
        fn: Unmodified JAX code for one example.
        in_axes: For each positional argument, 0 if it is a batch, or None if all examples share
            it. Keyword arguments are batches.
    """
    if not callable(fn):
        raise SpecError(f"ps.vmap takes a function; got {fn!r}.")
    structure: TreeDef
    axes, structure = jax.tree.flatten(
        (tuple(in_axes) if isinstance(in_axes, list) else in_axes, 0), lambda x: x is None
    )
    if not all(axis is None or (type(axis) is int and axis == 0) for axis in axes):
        raise SpecError(
            f"in_axes must be 0 or None for each argument; got {in_axes!r}.",
            Suggestion("put the examples on the first axis, as ps.stack does."),
        )

    @functools.wraps(fn, updated=())
    @tracebacks.shortening
    def mapped(*args: Any, **kwargs: Any) -> Any:
        location = frames.frame_location(sys._getframe())
        try:
            parts = structure.flatten_up_to((args, kwargs))
        except ValueError:
            raise SpecError(
                f"in_axes={in_axes!r} does not match the {len(args)} positional arguments.",
                Suggestion("give 0 or None for each."),
                location=location,
            ) from None
        shared = [
            _shared(part) if axis is None else None for axis, part in zip(axes, parts, strict=True)
        ]
        batches = [None if axis is None else part for axis, part in zip(axes, parts, strict=True)]
        tree: TreeDef
        paths, tree = jax.tree.flatten_with_path(structure.unflatten(batches), is_ragged)
        labels = [_label(path) if _is_mapped(x) else None for path, x in paths]
        statics = [None if label else x for label, (_, x) in zip(labels, paths, strict=True)]

        @functools.wraps(fn, updated=())
        def on_one_example(*arrays: Array) -> Any:
            given = iter(arrays)
            leaves = (next(given) if label else x for label, x in zip(labels, statics, strict=True))
            own = structure.flatten_up_to(tree.unflatten(leaves))
            chosen = (
                b if axis is None else a for axis, a, b in zip(axes, own, shared, strict=True)
            )
            return call_unchanged(fn, *structure.unflatten(chosen))

        leaves = {label: cropped(x) for label, (_, x) in zip(labels, paths, strict=True) if label}
        batch = Batch(leaves, location)
        dims = batch.dims()
        return shards.run(Plan(batch, dims, tracing.paths(on_one_example, batch.specs, dims)))

    return mapped


def _is_mapped(x: Any) -> bool:
    """A leaf such as a module's activation function is the same for all examples."""
    return is_ragged(x) or trees.describe(x).kind == "array"


def _label(path: Sequence[Any]) -> str:
    return ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(tuple(path[1:]))


def _shared(tree: Any) -> Any:
    """With JAX's arrays for NumPy's, as the function would see them under `jax.jit`."""
    if not any(isinstance(x, np.ndarray) for x in jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, tree)
