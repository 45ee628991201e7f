"""Versions of JAX functions for symbolic sizes. Each takes the original, to use on static ones."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.frontend import frames
from polyshape.frontend.symbolic import floats, observer
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.types import Array, DType, Extent

Original = Callable[..., Any]
# The size that JAX assumes for a symbolic one when it orders an `einsum`.
_PLANNED_SIZE = 8


def is_symbolic(*dims: Extent) -> bool:
    return any(isinstance(dim, compat.DimExpr) for dim in dims)


def stands_in(name: str, *dims: Extent, if_symbolic: bool = True) -> tuple[Extent, ...] | None:
    """The symbolic sizes for which a twin is to be used, or None if the original is.

    In a trace at real ints that mirrors a symbolic one, they are those of the same call there.
    """
    watching = observer.current.get()
    if watching is None or not all(type(dim) is int or is_symbolic(dim) for dim in dims):
        return dims if if_symbolic and is_symbolic(*dims) else None
    if not is_symbolic(*dims) and not watching.mirrored:
        return None
    caller, _ = frames.outside_jax(sys._getframe(1))
    call = f"{name} in {caller.f_code.co_qualname} at {caller.f_lasti}"
    if is_symbolic(*dims):
        watching.twins.append((call, dims, if_symbolic))
        return dims if if_symbolic else None
    # Calls at one place whose symbolic sizes differ may have the same ints. They take turns.
    turns = watching.mirrored.get((call, dims), [None])
    return turns.pop(0) if len(turns) > 1 else turns[0]


def searchsorted(
    original: Original,
    a: Array,
    v: Array,
    side: str = "left",
    sorter: Array = None,
    *,
    method: str = "scan",
) -> Array:
    """A binary search whose number of steps is computed at run time."""
    shape = getattr(a, "shape", ())
    if len(shape) != 1 or side not in ("left", "right") or not stands_in("searchsorted", *shape):
        # The other methods sort or compare whole arrays, and need the queries' count.
        general = (
            "scan"
            if method != "scan" and stands_in("queries", *getattr(v, "shape", ()))
            else method
        )
        return original(a, v, side, sorter, method=general)
    dtype = jnp.result_type(a, v)
    a, v = (
        lax.stop_gradient(jnp.asarray(x, dtype)) for x in (a if sorter is None else a[sorter], v)
    )

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = low + (high - low) // 2
        pivot = jnp.take(a, middle, mode="clip")
        # NaN sorts last, and equals itself.
        left = (
            (v <= pivot) | jnp.isnan(pivot)
            if side == "left"
            else (v < pivot) | (jnp.isnan(pivot) & ~jnp.isnan(v))
        )
        return jnp.where(left, low, middle), jnp.where(left, middle, high)

    count = jnp.asarray(a.shape[0], np.int32)
    ends = jnp.zeros(v.shape, np.int32), jnp.full(v.shape, count)
    return lax.fori_loop(np.int32(0), 32 - lax.clz(count), halve, ends)[1]


def associative_scan(
    original: Original,
    fn: Callable[[Any, Any], Any],
    elems: Any,
    reverse: bool = False,
    axis: int = 0,
) -> Any:
    """JAX's tree of combinations, level by level in place.

    It must be the same tree: another would split the gradient differently where a maximum is tied.
    """
    leaves = jax.tree.leaves(elems)
    if not leaves or not stands_in("associative_scan", *jnp.shape(leaves[0])[axis:][:1]):
        return original(fn, elems, reverse, axis)
    axis %= leaves[0].ndim
    size = leaves[0].shape[axis]
    # At least log2(size), as a dimension, so that the loop can be differentiated in reverse.
    # It has few steps because JAX's reasoning takes time exponential in their number.
    depth = 8 + 8 * jax.core.min_dim(size // 2**9, 1) + 15 * jax.core.min_dim(size // 2**17, 1)
    position = lax.iota(np.uint32, size) + 1

    def flip(tree: Any) -> Any:
        return jax.tree.map(lambda x: lax.rev(x, (axis,)) if reverse else x, tree)

    def level(tree: Any, step: Array) -> tuple[Any, None]:
        rising = step < depth
        reach = np.uint32(1) << jnp.where(rising, step, 2 * depth - 1 - step).astype(np.uint32)
        active = ((position & (2 * reach - 1)) == jnp.where(rising, 0, reach)) & (position > reach)
        source = jnp.where(active, position - reach - 1, 0)

        def where_active(a: Array, b: Array) -> Array:
            return jnp.where(lax.broadcast_in_dim(active, a.shape, (axis,)), a, b)

        # Idle positions combine inputs, not partial results, which could overflow and leak NaN.
        left = jax.tree.map(lambda x: arrays.take(x, axis, source), tree)
        both = fn(*(jax.tree.map(where_active, side, idle) for side in (left, tree)))
        return jax.tree.map(
            where_active, jax.tree.unflatten(structure, jax.tree.leaves(both)), tree
        ), None

    start, structure = flip(elems), jax.tree.structure(elems)
    idle = lax.stop_gradient(start)
    return flip(lax.scan(level, start, jnp.arange(2 * depth))[0])


def permutation(original: Original, key: Array, x: Any, *args: Any, **kwargs: Any) -> Array:
    return original(key, jnp.arange(x) if is_symbolic(x) else x, *args, **kwargs)


def shuffle(
    original: Original, key: Array, x: Array, axis: int, *args: Any, **kwargs: Any
) -> Array:
    """JAX's shuffle, bit for bit: `ceil(3 * log(size) / log(2**32 - 1))` sorts by random keys."""
    if not stands_in("shuffle", *x.shape):
        return original(key, x, axis, *args, **kwargs)

    def sort(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, subkey = jax.random.split(state[0])
        return key, lax.sort_key_val(jax.random.bits(subkey, x.shape, np.uint32), state[1], axis)[1]

    size = jnp.asarray(x.size, np.int32)
    rounds = sum((size > last).astype(np.int32) for last in (1, 1625, 2642245))
    order = lax.broadcasted_iota(np.int32, x.shape, axis)
    return jnp.take_along_axis(x, lax.fori_loop(np.int32(0), rounds, sort, (key, order))[1], axis)


def ragged_dot_general(
    original: Original,
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    ragged_dot_dimension_numbers: Any,
    *args: Any,
    **options: Any,
) -> Array:
    """The primitive insists on a static number of groups; its dense form does not."""
    if args or not stands_in("ragged_dot", *group_sizes.shape[-1:]):
        return original(lhs, rhs, group_sizes, ragged_dot_dimension_numbers, *args, **options)
    return compat.dense_ragged_dot(lhs, rhs, group_sizes, ragged_dot_dimension_numbers, **options)


def scan(
    original: Original,
    f: Any,
    init: Any,
    xs: Any = None,
    length: Extent = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`lax.scan` reads a symbolic length off its inputs, but refuses one as `length=`."""
    if not stands_in("scan", length):
        return original(f, init, xs, length, *args, **kwargs)
    rows = xs, jnp.zeros((length, 0))
    return original(lambda carry, row: f(carry, row[0]), init, rows, None, *args, **kwargs)


def fori_loop(
    original: Original, lower: Any, upper: Any, body_fun: Any, init_val: Any, **options: Any
) -> Any:
    """Bounds that are sizes make a `scan`, as plain ints do, and so a loop with a gradient."""
    sized = all(type(end) is int or is_symbolic(end) for end in (lower, upper))
    if not (sized and stands_in("fori_loop", lower, upper)):
        return original(lower, upper, body_fun, init_val, **options)

    def step(state: tuple[Any, Any], _: object) -> tuple[tuple[Any, Any], None]:
        return (state[0] + 1, body_fun(*state)), None

    rows = jnp.zeros((jax.core.max_dim(upper - lower, 0), 0))
    return lax.scan(step, (jnp.asarray(lower), init_val), rows)[0][1]


def reduce_jvp(
    original: Original, reducer: Any, initial: Any, primals: Any, tangents: Any, axes: Any
) -> Any:
    """The derivative of `prod` and `lax.reduce`. JAX's own halves the axes in a Python loop."""
    shape = primals[0].shape
    if not stands_in("reduce_jvp", *(shape[axis] for axis in axes)):
        return original(reducer, initial, primals, tangents, axes)
    kept = [size for axis, size in enumerate(shape) if axis not in axes]

    def rows(x: Array, first: Array) -> Array:
        moved = jnp.moveaxis(x, axes, range(len(axes)))
        flat = moved.reshape(math.prod(moved.shape[: len(axes)]), *kept)
        return jnp.concatenate([jnp.full((1, *kept), first, x.dtype), flat])

    def combine(left: list[Array], right: list[Array]) -> list[Array]:
        scalars: Any = reducer
        for _ in range(left[0].ndim):
            scalars = jax.vmap(scalars)
        return list(scalars(*left, *right))

    def reduce(*operands: Any) -> list[Array]:
        return [x[-1] for x in lax.associative_scan(combine, [*map(rows, operands, initial)])]

    return jax.jvp(reduce, tuple(primals), tuple(tangents))


def window_mask(original: Original, queries: Extent, keys: Extent, window: Any) -> Array:
    """The `local_window_size` of `jax.nn.dot_product_attention`. JAX's own calls `range`."""
    if not stands_in("window_mask", queries, keys):
        return original(queries, keys, window)
    ahead = jnp.arange(keys) - jnp.arange(queries)[:, None]
    return ((-window[0] <= ahead) & (ahead <= window[1]))[None, None]


def pad_wrap(original: Original, x: Array, widths: Any) -> Array:
    """JAX's own builds a Python list with one entry for each time around."""
    if not stands_in("pad_wrap", *x.shape):
        return original(x, widths)
    for axis, (low, high) in enumerate(widths):
        if is_symbolic(low, high) or low or high:
            size = x.shape[axis]
            x = jnp.take(x, (jnp.arange(low + size + high) - low) % size, axis, mode="clip")
    return x


def diag_indices(original: Original, n: Extent, ndim: int = 2) -> Any:
    return (jnp.arange(n),) * len(original(0, ndim)) if is_symbolic(n) else original(n, ndim)


def roll(original: Original, a: Array, shift: Any, axis: Any = None) -> Array:
    """JAX takes a symbolic shift as an array, and then rolls in another way."""
    shifts = shift if isinstance(shift, tuple | list) else [shift]
    return original(a, jnp.asarray(shift) + 0 if stands_in("roll", *shifts) else shift, axis)


def split(original: Original, op: str, x: Array, sections: Any, axis: Any = 0) -> Any:
    """`array_split`. JAX's own makes a list with one entry for each of the longer parts."""
    is_uneven = op == "array_split" and type(sections) is int and sections > 0
    if not is_uneven or not stands_in("array_split", *jnp.shape(x)[axis:][:1]):
        return original(op, x, sections, axis=axis)
    size = x.shape[axis]
    counts = [(size + sections - 1 - i) // sections for i in range(sections)]
    starts = [
        i * (size // sections) + jax.core.min_dim(size % sections, i) for i in range(sections)
    ]
    return [lax.dynamic_slice_in_dim(x, *part, axis) for part in zip(starts, counts, strict=True)]


def arange(
    original: Original, start: Any, stop: Any = None, step: Any = None, **options: Any
) -> Array:
    """With an end such as `n / 2`, as in the times of `stft`."""
    first, last = (0, start) if stop is None else (start, stop)
    stride = 1 if step is None else step
    if floats.is_size_float(last) and {type(first), type(stride)} <= {int, float} and stride > 0:
        span = (last - first) / stride
        formula = floats.formula_of(span)
        if formula is not None and formula.ratio() is not None:
            dtype = options.get("dtype") or jax.dtypes.canonicalize_dtype(np.float64)
            if jnp.issubdtype(dtype, jnp.floating):
                return first + stride * lax.iota(dtype, jax.core.max_dim(math.ceil(span), 0))
    return original(start, stop=stop, step=step, **options)


def contract_path(original: Original, *operands: Any, **options: Any) -> Any:
    """The order of an `einsum` of three or more arrays, which JAX chooses by their sizes."""
    arrays = {i: x for i, x in enumerate(operands) if hasattr(x, "dtype")}
    dims = [dim for x in arrays.values() for dim in np.shape(x)]
    symbolic = stands_in("einsum", *dims) if len(arrays) > 2 else is_symbolic(*dims) and dims
    if not symbolic:
        return original(*operands, **options)
    sizes = iter(_PLANNED_SIZE if is_symbolic(dim) else dim for dim in symbolic)
    planned = [
        jax.ShapeDtypeStruct([next(sizes) for _ in np.shape(x)], x.dtype) if i in arrays else x
        for i, x in enumerate(operands)
    ]
    return [*arrays.values()], original(*planned, **options)[1]


def dimension_as_value(original: Original, dim: Extent) -> Any:
    """`jax.image.resize` computes with sizes. With ints it does so in double precision."""
    caller = sys._getframe(2).f_code.co_qualname.partition(".")[0]
    return (
        dim if caller in ("_resize", "compute_weight_mat") and is_symbolic(dim) else original(dim)
    )


def int_dtype_for_dim(original: Original, dim: Extent, **options: Any) -> DType:
    """In x64 mode JAX takes int64 indices for a symbolic size. Ours fit in an int32."""
    return original(INT32_MAX if is_symbolic(dim) else dim, **options)


def int_dtype_for_shape(original: Original, shape: Any, **options: Any) -> DType:
    return original([INT32_MAX if is_symbolic(dim) else dim for dim in shape], **options)


def normalize_index(original: Original, index: Array, axis_size: Extent) -> Array:
    """JAX widens a narrow index for a symbolic size, but for an int only where it has to."""
    is_narrow = isinstance(index, jax.Array) and index.dtype in (jnp.int8, jnp.int16)
    if is_narrow and stands_in("normalize_index", axis_size):
        index = index.astype(np.int32)
    return original(index, axis_size)


def next_code(original: Original) -> int:
    """`checkify` numbers its checks from a global counter, so no two runs would be alike."""
    watching = observer.current.get()
    if watching is None:
        return original()  # type: ignore[no-any-return]
    if watching.codes_used == len(watching.codes):
        watching.codes.append(original())
    watching.codes_used += 1
    return watching.codes[watching.codes_used - 1]


def concrete_or_error(original: Original, force: Any, value: Any, context: str = "") -> Any:
    """`polyfit` insists on a number for `rcond`, though it only passes it to a jitted function.

    So do sparse matrices for `nse`, their number of entries, which they use only as a shape.
    """
    if floats.is_size_float(value) and context.startswith("rcond"):
        return value
    if isinstance(value, compat.DimExpr) and "nse argument" in " ".join(context.split()):
        return value
    return original(force, value, context)
