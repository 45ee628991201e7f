"""`ps.stack` and `ps.unstack`: from a list of examples to a batch and back, in NumPy."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.bucketing import host
from polyshape.bucketing.arrays import is_key
from polyshape.bucketing.policies import checked_int
from polyshape.inputs import trees
from polyshape.inputs.axes import Axes
from polyshape.inputs.ragged import Declared, Ragged, Room, Space, is_ragged, ragged_axes
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.inputs.trees import Node, Path, label
from polyshape.lowering import compat
from polyshape.lowering.dims import Expr, Shape, Size, evaluate, fold, names
from polyshape.lowering.errors import ShapeError, SpecError, Suggestion
from polyshape.lowering.types import Array, DType, TreeDef
from polyshape.ragged.buckets import choose_rooms

_ROOT = "example"
_ON_VECTORS = {"floordiv": np.floor_divide, "mod": np.mod, "max": np.maximum, "min": np.minimum}


def stack(examples: Iterable[Any], dynamic_axes: Any, buckets: Any = None, shards: int = 1) -> Any:
    """Makes one batch of examples that differ in size, for `ps.vmap`. It is NumPy on the host.

    Args:
        examples: Pytrees of one structure.
        dynamic_axes: The axes that vary within such a pytree, spelled as one entry of
            `ps.export`'s: `"n"`, `{0: "n"}`, or `{"nodes": {0: "n"}, "senders": "e"}`.
        buckets: A policy or a list of sizes, or a dict of these by dimension. It rounds up both
            the longest size and the sum of the sizes, unless the key `"sum(n)"` is given too.
        shards: Packs the examples in so many equal parts, one for each device.

    Returns:
        The same structure. A leaf with a dynamic axis is a `ps.Ragged`, and any other a plain
        stacked array.
    """
    structure, paths, given = _columns(examples)
    columns = [*map(_arrays, paths, given)]
    count = len(columns[0])
    if count % checked_int(shards, "shards", 1):
        raise ShapeError(
            f"{count} examples cannot be split into {shards} equal shards.",
            Suggestion("drop the last examples, or repeat some and give them no weight."),
        )
    root = Node("dict", (_ROOT,), (trees.describe(structure.unflatten(c[0] for c in columns)),))
    first = {path: column[0].shape for path, column in zip(paths, columns, strict=True)}
    axes = Axes({_ROOT: dynamic_axes}, root, first)
    for path in axes.integers:
        raise SpecError(f"dynamic_axes names an axis of {label(path)}, which is a scalar.")
    dtypes = [*map(_dtype, paths, columns)]
    specs = {p: ArraySpec(axes.shapes[p], dtype) for p, dtype in zip(paths, dtypes, strict=True)}
    sizes = _sizes(Signature(specs, axes.dims), columns)
    dims, rooms = choose_rooms(axes.dims, sizes, buckets, shards)
    space = Space(dims, rooms, count // shards)
    declared = {
        name: Declared(dim, sum(name in names(*spec.shape) for spec in specs.values()))
        for name, dim in dims.items()
    }

    def stacked(spec: ArraySpec, column: Sequence[Array], values: Sequence[Any]) -> Any:
        data = _joined(spec.shape, spec.dtype, column, space)
        used = sorted(names(*spec.shape))
        if not used:
            is_weak = all(type(x) in (int, float, complex) for x in values)
            return compat.weakly_typed(data) if is_weak else data
        return Ragged(
            data,
            {name: sizes[name] for name in used},
            {name: rooms[name].carrier(count) for name in used},
            tuple(str(size) if isinstance(size, Expr) else None for size in spec.shape),
            tuple(declared[name] for name in used),
        )

    return structure.unflatten(map(stacked, specs.values(), columns, given))


def _columns(examples: Iterable[Any]) -> tuple[TreeDef, list[Path], list[Sequence[Array]]]:
    """The examples' structure, and each leaf's path and values."""
    if isinstance(examples, Mapping | str) or not isinstance(examples, Iterable):
        raise SpecError(f"ps.stack takes a list of examples; got a {type(examples).__name__}.")
    listed = list(examples)
    flattened: list[tuple[list[Any], TreeDef]] = [jax.tree.flatten(example) for example in listed]
    if not flattened or not flattened[0][0]:
        raise ShapeError("ps.stack needs at least one example, with at least one array.")
    structure = flattened[0][1]
    for i, (_, other) in enumerate(flattened):
        if other != structure:
            raise ShapeError(
                f"Example {i} has the structure {str(other)[:200]}, and example 0 has "
                f"{str(structure)[:200]}.",
                Suggestion("give all examples the same keys, with arrays and not lists in them."),
            )
    paths = [(_ROOT, *path) for path, _ in trees.describe(listed[0]).leaves()]
    return structure, paths, [*zip(*(leaves for leaves, _ in flattened), strict=True)]


def _arrays(path: Path, column: Sequence[Any]) -> Sequence[Array]:
    if all(type(x) is np.ndarray for x in column):
        return column
    return [_array(path, x) for x in column]


def _array(path: Path, x: Any) -> Array:
    if isinstance(x, jax.core.Tracer):
        raise ShapeError(
            f"ps.stack runs on the host, but {label(path)} is being traced.",
            Suggestion("stack the examples outside jax.jit, and pass the batch in."),
        )
    if isinstance(x, np.ma.MaskedArray) or not isinstance(x, (*trees.ARRAYS, *trees.SCALARS)):
        raise ShapeError(
            f"{label(path)} is a {type(x).__name__}, which cannot be stacked.",
            Suggestion("make it a plain array, or leave it out of the examples."),
        )
    if type(x) in trees.SCALARS:
        try:
            return np.array(x, jax.dtypes.canonicalize_dtype(type(x)))
        except OverflowError as error:
            raise ShapeError(f"{label(path)} is too large: {error}.") from None
    return x if isinstance(x, jax.Array) and is_key(x.dtype) else np.asarray(x)


def _dtype(path: Path, column: Sequence[Array]) -> DType:
    """The widest. They must be one type to JAX, since a promotion would change the answers."""
    found = {x.dtype: i for i, x in enumerate(column)}
    for dtype, i in found.items():
        if not is_key(dtype) and (dtype.kind in "OSUMm" or dtype.names):
            raise ShapeError(f"In example {i}, {label(path)} has dtype {dtype}, which JAX lacks.")
    narrow = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    if len(found) > 1 and len({*map(narrow, found)}) > 1:
        listed = " and ".join(f"{dtype} in example {i}" for dtype, i in found.items())
        raise ShapeError(
            f"The dtype of {label(path)} is {listed}.",
            Suggestion("give it one dtype. An empty np.array([]) needs a dtype= too."),
        )
    return max(found, key=lambda dtype: dtype.itemsize)


def _sizes(signature: Signature, columns: Sequence[Sequence[Array]]) -> dict[str, Array]:
    """By dimension, each example's size. Where all is well, no example is looked at by itself."""
    shapes = [[x.shape for x in column] for column in columns]
    at = {path: i for i, path in enumerate(signature.arrays)}
    specs = signature.arrays.values()
    ranks = (({*map(len, each)}, len(spec.shape)) for each, spec in zip(shapes, specs, strict=True))
    if signature.axes.keys() == signature.dims.keys() and all(a == {b} for a, b in ranks):
        tables = [np.array(each, np.int64) for each in shapes]
        sizes = {name: tables[at[path]][:, axis] for name, (path, axis) in signature.axes.items()}
        is_admitted = all(
            dim.admits(size)
            for name, dim in signature.dims.items()
            for size in {*sizes[name].tolist()}
        )
        if is_admitted and all(
            (table[:, axis] == _values(size, sizes)).all()
            for table, spec in zip(tables, specs, strict=True)
            for axis, size in enumerate(spec.shape)
        ):
            return {name: each.astype(np.int32) for name, each in sizes.items()}
    bound = [_bound(signature, i, each) for i, each in enumerate(zip(*shapes, strict=True))]
    return {name: np.array([each[name] for each in bound], np.int32) for name in signature.dims}


def _bound(signature: Signature, i: int, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    try:
        return signature.bind(shapes)
    except ShapeError as error:
        fixes = (Suggestion(s.text.replace("export with", "use")) for s in error.suggestions)
        raise ShapeError(f"In example {i}: {error.reason}", *fixes) from None


def _values(size: Size, sizes: Mapping[str, Array]) -> Array:
    return fold(size, sizes, lambda op, a, b: _ON_VECTORS[op](a, b))


def _joined(shape: Shape, dtype: DType, column: Sequence[Array], space: Space) -> Array:
    if is_key(dtype):
        words = [np.asarray(jax.random.key_data(x)) for x in column]
        data = _joined((*shape, *words[0].shape[len(shape) :]), words[0].dtype, words, space)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(column[0]))
    ragged = [axis for axis, size in enumerate(shape) if isinstance(size, Expr)]
    if not ragged:
        return np.array(column, dtype)
    if len(ragged) > 1:
        data = np.zeros((len(column), *map(space.longest, shape)), dtype)
        for lane, x in zip(data, column, strict=True):
            lane[host.corner(x.shape)] = x
        return data
    (axis,) = ragged
    rows = [np.moveaxis(x, axis, 0) for x in column] if axis else column
    blocks = len(rows) // space.block
    data = np.zeros((blocks, space.rows(shape[axis]), *rows[0].shape[1:]), dtype)
    for i, block in enumerate(data):
        own = rows[i * space.block : (i + 1) * space.block]
        np.concatenate(own, out=block[: sum(map(len, own))])
    return data.reshape(blocks * data.shape[1], *data.shape[2:])


def unstack(batch: Any) -> list[Any]:
    """The examples of a batch that `ps.stack` or `ps.vmap` has made, as NumPy arrays."""
    structure: TreeDef
    leaves, structure = jax.tree.flatten_with_path(batch, is_ragged)
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(batch)):
        raise ShapeError(
            "ps.unstack needs the sizes, which are not known while JAX traces.",
            Suggestion("return the batch and unstack it outside, or use ps.vmap on it."),
        )
    counts = {
        f"batch{jax.tree_util.keystr(path)}": len(x) if is_ragged(x) or np.ndim(x) else None
        for path, x in leaves
    }
    if len({*counts.values()}) != 1 or None in counts.values():
        raise ShapeError(
            f"ps.unstack needs one number of examples in all leaves; got {counts}.",
            Suggestion("leave out what is not per example, such as a mean."),
        )
    columns = [_split(x) if is_ragged(x) else _on_host(x) for _, x in leaves]
    return [structure.unflatten(example) for example in zip(*columns, strict=True)]


def _on_host(x: Array) -> Array:
    return x if is_key(x.dtype) else np.array(x)


def _split(x: Ragged) -> list[Array]:
    if any(each.dtype != np.int32 for each in x.sizes.values()):
        raise ShapeError(
            "This ps.Ragged has lost its sizes, as a gradient for a whole batch does.",
            Suggestion("unstack batch.with_data(gradient.data)."),
        )
    if is_key(x.dtype):
        words = jax.random.key_data(x.data)
        formulas = (*x.formulas, *[None] * (words.ndim - x.data.ndim))
        parts = _split(dataclasses.replace(x, data=words, formulas=formulas))
        return [jax.random.wrap_key_data(part, impl=jax.random.key_impl(x.data)) for part in parts]
    data, axes, count = _on_host(x.data), ragged_axes(x), len(x)
    block = Room.of(next(iter(x.carriers.values()))).block
    if count % block:
        raise cut_apart(count, block)
    for name, sizes in x.sizes.items():
        require_room(np.asarray(sizes), Room.of(x.carriers[name]), "a ps.Ragged")
    columns = zip(*(np.asarray(each).tolist() for each in x.sizes.values()), strict=True)
    points = [dict(zip(x.sizes, values, strict=True)) for values in columns]
    shapes = [{axis: evaluate(size, point) for axis, size in axes.items()} for point in points]
    if len(axes) > 1:
        corners = ([slice(each.get(axis)) for axis in range(len(x.formulas))] for each in shapes)
        return [lane[tuple(corner)] for lane, corner in zip(data, corners, strict=True)]
    (axis,) = axes
    lengths = np.reshape([each[axis] for each in shapes], (-1, block))
    return [
        np.moveaxis(part, 0, axis)
        for rows, own in zip(np.split(data, len(lengths)), lengths, strict=True)
        for part in np.split(rows, np.cumsum(own))[:-1]
    ]


def require_room(sizes: Array, room: Room, label: str) -> None:
    totals = sizes.reshape(-1, room.block).sum(1)
    if sizes.min() < 0 or sizes.max() > room.longest or totals.max() > room.rows:
        raise ShapeError(
            f"The sizes of {label} no longer fit its data. jax.tree.map changes them too.",
            Suggestion("change only the data, as x.with_data(...) does, or use ps.vmap."),
        )


def cut_apart(examples: int, block: int) -> ShapeError:
    return ShapeError(
        f"A ps.Ragged that packs {block} examples together has been cut to {examples}.",
        Suggestion("slice the list of examples and stack each part, or stack with shards=."),
    )
