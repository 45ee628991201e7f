"""The ops that run on packed rows, so that their work follows the sum of the sizes.

A rule returns None for a case that it does not take, which then runs in lanes. Most ops need none
of their own: if rows never affect each other, all rows together are one long example.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays, custom, survey
from polyshape.bucketing import rows as independence
from polyshape.bucketing.extents import Capacities, Extents
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules import random, reductions
from polyshape.bucketing.rules.elementwise import ELEMENTWISE, ITERATIVE
from polyshape.bucketing.site import map_dims
from polyshape.frontend.replay import bind
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX, Expr, Shape, Size, product, var
from polyshape.lowering.types import Array, Equation
from polyshape.ragged.frame import Frame, Rows, along, pick
from polyshape.ragged.lanes import masked, needs_real_data
from polyshape.ragged.values import Form, Value, ragged_axes

Results: TypeAlias = list[Value] | None
_ROWS = "all rows"
# Sums of more rows go by way of partial sums of this many, to stay as accurate as XLA's.
_RUN = 128


@dataclasses.dataclass(frozen=True)
class Op:
    """One equation, none of whose arrays has more than one ragged axis."""

    frame: Frame
    eqn: Equation
    shapes: Sequence[Shape]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def result(self, data: Array, shape: Shape | None = None) -> Value:
        """From rows, or from lanes if it has no ragged axis."""
        shape = self.shape if shape is None else shape
        return Value(self.frame, shape, Form.PACKED if ragged_axes(shape) else Form.LANES, data)

    def from_rows(self, data: Array, axis: int, shape: Shape | None = None) -> Value:
        """From the rows of an axis, whose size may be a number too."""
        shape = self.shape if shape is None else shape
        if not isinstance(shape[axis], Expr):
            apart = (*shape[:axis], self.frame.examples, *shape[axis:])
            data = jnp.moveaxis(lax.reshape(data, apart), axis, 0)
        return self.result(data, shape)


RULES: dict[str, Callable[..., Results]] = {}


def rule(*primitives: str) -> Callable[[Any], Any]:
    def register(fn: Any) -> Any:
        RULES.update(dict.fromkeys(primitives, fn))
        return fn

    return register


def in_rows(frame: Frame, eqn: Equation, operands: Sequence[Value]) -> Results:
    name, shapes = eqn.primitive.name, [frame.shape_of(v.aval) for v in eqn.outvars]
    every = [*shapes, *(x.shape for x in operands)]
    if any(len(ragged_axes(shape)) > 1 or 0 in shape for shape in every) or eqn.effects:
        return None
    ragged = [x for x in operands if x.axes]
    # What is in lanes stays there until it meets other rows, or a product would waste its work.
    if ragged and not any(x.has(Form.PACKED) for x in ragged) and name not in survey.PRODUCTS:
        return None
    if custom.rule_for(eqn) or needs_real_data(frame, eqn):
        return None
    op = Op(frame, eqn, shapes)
    results = _as_one_example(op, operands)
    if results is None and name in RULES:
        params = {k: map_dims(v, frame.capacities.size) for k, v in eqn.params.items()}
        results = RULES[name](op, *operands, **params)
    return results


def _as_one_example(op: Op, operands: Sequence[Value]) -> Results:
    """Runs the op's mask rule on all rows at once, if it is proven not to read across them."""
    frame, eqn = op.frame, op.eqn
    written = survey.leaves([eqn.params, [v.aval for v in (*eqn.invars, *eqn.outvars)]])
    dims = [dim for dim in written if isinstance(dim, compat.DimExpr)]
    sizes = {size for size in map(frame.capacities.size, dims) if isinstance(size, Expr)}
    if len(sizes) != 1 or not all(map(ragged_axes, op.shapes)):
        return None
    (size,) = sizes
    aliases = {compat.size_of(dim): frame.capacities.size(dim) for dim in dims}
    aliases = {name: var(_ROWS) if same == size else same for name, same in aliases.items()}
    ranges = dict.fromkeys([_ROWS, *frame.capacities.padded], (1, INT32_MAX))
    capacities = Capacities(ranges, ranges, {}, aliases)
    if not independence.Rows(_ROWS, capacities.size).are_kept_by(eqn):
        return None
    is_per_example = [not x.is_shared and not x.axes for x in operands]
    if any(is_per_example) and eqn.primitive.name not in (*ELEMENTWISE, *ITERATIVE):
        return None
    rows, wrapped = frame.rows(size), []
    extents = Extents(capacities, {_ROWS: rows.capacity}, {_ROWS: rows.counts.sum(dtype=np.int32)})
    for x, is_repeated in zip(operands, is_per_example, strict=True):
        x = _repeated(op, x, range(len(x.shape))) if is_repeated else x
        shape = tuple(var(_ROWS) if each == size else each for each in x.shape)
        wrapped.append(Operand(extents, x.data if x.is_shared else x.held(Form.PACKED), shape))
        wrapped[-1].is_mask = x.is_mask
    found = zip(masked(extents, eqn, wrapped), op.shapes, strict=True)
    return [op.result(result.data, shape) for result, shape in found]


def _repeated(op: Op, x: Value, axes: Sequence[int]) -> Value:
    """Broadcasts a value with no ragged axis to the result's shape, in which it has `axes`."""
    (axis,) = ragged_axes(op.shape)
    others = [each for each in axes if each != axis]
    lanes = x.held(Form.LANES)
    if axis in axes:
        lanes = lax.squeeze(lanes, (1 + list(axes).index(axis),))
    data = pick(
        lanes, [0], [op.frame.rows(op.shape[axis]).example], (sum(a < axis for a in others),)
    )
    shape = op.frame.packed_shape(op.shape)
    return op.result(lax.broadcast_in_dim(data, shape, sorted([*others, axis])))


@rule("broadcast_in_dim")
def broadcast(op: Op, x: Value, *, broadcast_dimensions: Sequence[int], **_: object) -> Results:
    if (
        x.axes
        or not ragged_axes(op.shape)
        or sorted(broadcast_dimensions) != [*broadcast_dimensions]
    ):
        return None
    return [_repeated(op, x, broadcast_dimensions)]


@rule("reshape")
def reshape(op: Op, x: Value, *, dimensions: Sequence[int] | None, **_: object) -> Results:
    """Where the ragged axis is outermost in both shapes, the examples stay one after another."""
    axes = x.axes, ragged_axes(op.shape)
    if dimensions is not None or not all(axes):
        return None
    if product(x.shape[: axes[0][0]]) != 1 or product(op.shape[: axes[1][0]]) != 1:
        return None
    data, shape = x.held(Form.PACKED), op.frame.packed_shape(op.shape)
    flat = arrays.fit(lax.reshape(data, (data.size,)), (math.prod(shape),))
    return [op.result(lax.reshape(flat, shape))]


@rule("iota")
def iota(op: Op, *, dimension: int, dtype: Any, **_: object) -> Results:
    position = lax.convert_element_type(op.frame.rows(op.shape[dimension]).position, dtype)
    return [
        op.result(lax.broadcast_in_dim(position, op.frame.packed_shape(op.shape), (dimension,)))
    ]


@rule("random_bits")
def random_bits(op: Op, key: Value, *, bit_width: int, shape: Shape, **_: object) -> Results:
    if key.shape or len(op.shapes) > 1 or not ragged_axes(shape):
        return None
    if not random.hashes_positions(key.data):
        return None
    (axis,) = ragged_axes(shape)
    rows, grid = op.frame.rows(shape[axis]), op.frame.packed_shape(shape)

    def per_row(vector: Array) -> Array:
        return lax.broadcast_in_dim(vector.astype(np.uint32), grid, (axis,))

    flat = lax.full(grid, 0, np.uint32)
    for i, size in enumerate(grid):
        if i == axis:
            flat = flat * per_row(rows.each(rows.counts)) + per_row(rows.position)
        else:
            flat = flat * np.uint32(size) + lax.broadcasted_iota(np.uint32, grid, i)
    words = jnp.unstack(rows.each(jax.random.key_data(key.held(Form.LANES))), axis=-1)
    high, low = random.hashed([*map(per_row, words)], flat)
    return [op.result(random.bits_of(high, low, bit_width, op.eqn.outvars[0].aval.dtype))]


_SEGMENTS = {
    "reduce_sum": lax.scatter_add,
    "reduce_max": lax.scatter_max,
    "reduce_min": lax.scatter_min,
    "reduce_or": lax.scatter_max,
    "reduce_and": lax.scatter_min,
}


@rule(*_SEGMENTS)
def reduction(op: Op, x: Value, *, axes: Sequence[int], **_: object) -> Results:
    name = op.eqn.primitive.name
    is_logical = name in ("reduce_or", "reduce_and")
    is_taken = x.dtype == np.bool_ if is_logical else _is_plain_number(x.dtype)
    if not x.axes or x.axes[0] not in axes or not is_taken:
        return None
    data = x.held(Form.PACKED)
    if name == "reduce_sum" and jnp.issubdtype(x.dtype, jnp.floating):
        data = data.astype(np.float64 if x.dtype == np.float64 else np.float32)
    (axis,) = x.axes
    others = tuple(each for each in axes if each != axis)
    (data,) = bind(op.eqn, [data], op.eqn.params | {"axes": others}) if others else [data]
    data = jnp.moveaxis(data, axis - sum(each < axis for each in others), 0)
    return [op.result(_by_example(op.frame, x.shape[axis], data, name).astype(x.dtype))]


def _is_plain_number(dtype: Any) -> bool:
    return bool(dtype == jnp.bfloat16 or (dtype.kind in "iuf" and dtype.isbuiltin == 1))


def _by_example(frame: Frame, size: Size, data: Array, name: str) -> Array:
    """Reduces each example's rows, which are along the first axis."""

    def segments(data: Array, index: Array, is_real: Array, count: Any) -> Array:
        numbers = lax.ScatterDimensionNumbers(tuple(range(1, data.ndim)), (0,), (0,))
        blank = lax.full((count, *data.shape[1:]), reductions.neutral(name, data.dtype), data.dtype)
        index = lax.expand_dims(arrays.where(is_real, index, INT32_MAX), (1,))
        return _SEGMENTS[name](blank, index, data, numbers, indices_are_sorted=True, mode="drop")

    rows, longest = frame.rows(size), frame.capacity(size)
    is_short = isinstance(longest, int) and longest <= _RUN
    if name == "reduce_sum" and jnp.issubdtype(data.dtype, jnp.floating) and not is_short:
        runs = Rows((rows.counts + (_RUN - 1)) // _RUN, rows.capacity // _RUN + frame.examples)
        index = rows.each(runs.starts) + rows.position // _RUN
        data, rows = segments(data, index, rows.is_real, runs.capacity), runs
    return segments(data, rows.example, rows.is_real, frame.examples)


@rule("dot_general")
def with_a_vector(
    op: Op, a: Value, b: Value, *, dimension_numbers: lax.DotDimensionNumbers, **_: object
) -> Results:
    """Rows times their example's own vector, or their sum with a weight for each."""
    (sum_a, sum_b), (batch, _none) = dimension_numbers
    if len(b.shape) != 1:
        a, b, sum_a = b, a, sum_b
    dtype = op.eqn.outvars[0].aval.dtype
    is_plain = {a.dtype, b.dtype} == {dtype} <= {np.dtype(np.float32), np.dtype(np.float64)}
    is_plain = is_plain and not a.is_mask and not b.is_mask
    if len(b.shape) != 1 or len(sum_a) != 1 or batch or not a.axes or not is_plain:
        return None
    (axis,), data = a.axes, a.held(Form.PACKED)
    if b.axes:
        terms = jnp.moveaxis(data * along(b.held(Form.PACKED), data, axis), axis, 0)
        return [op.result(_by_example(op.frame, a.shape[axis], terms, "reduce_sum"))]
    vectors = op.frame.rows(a.shape[axis]).each(b.held(Form.LANES))
    vectors = vectors if axis < sum_a[0] else vectors.T
    return [
        op.result(
            (data * lax.broadcast_in_dim(vectors, data.shape, sorted([axis, *sum_a]))).sum(sum_a)
        )
    ]
