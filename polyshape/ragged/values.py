"""One variable of a trace in all examples, and the forms in which it can be held."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.extents import Extents
from polyshape.bucketing.operand import Layout, Operand
from polyshape.bucketing.site import Unpaddable
from polyshape.lowering import compat
from polyshape.lowering.dims import Expr, Shape
from polyshape.lowering.types import Array, DType, Extent
from polyshape.ragged.frame import Frame, Rows, Shapes, along, pick


class Form(enum.Enum):
    SHARED = "one array, which is that of every example"
    PACKED = "the examples joined along their only ragged axis"
    LANES = "a leading axis of examples, each padded"
    SUMMED = "the sum over the examples, of a result with no ragged axis"


def ragged_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, Expr)]


def usual_form(shape: Shape) -> Form:
    """That of a value which differs between examples, where it enters or leaves a program."""
    return Form.PACKED if len(ragged_axes(shape)) == 1 else Form.LANES


def held_shape(shapes: Shapes, shape: Shape, form: Form) -> tuple[Extent, ...]:
    """That of the array which holds, in this form, examples of this shape."""
    if form is Form.PACKED:
        return shapes.packed_shape(shape)
    return shapes.lanes_shape(shape) if form is Form.LANES else shape


class Value:
    """It is made in one form, and keeps those that it is converted to. Padding holds garbage.

    Attributes:
        shape: That of one example.
        layout: For `data` in lanes, that of its `Operand`.
        is_mask: As for an `Operand`.
        is_zero: Whether it is known to be all zeros.
        summing: If set, it gives the sum over the examples without making each one's value.
    """

    def __init__(
        self,
        frame: Frame,
        shape: Shape,
        form: Form,
        data: Array,
        layout: Sequence[Layout] | None = None,
    ) -> None:
        self.frame, self.shape, self.form, self.data, self.layout = frame, shape, form, data, layout
        self.axes = ragged_axes(shape)
        self.is_mask = self.is_zero = False
        self._allow(form)
        self.summing: Callable[[], Array] | None = None
        is_merged = any(isinstance(order, tuple) for order in layout or ())
        self._forms = {} if is_merged else {form: data}

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def is_shared(self) -> bool:
        return self.form is Form.SHARED

    def has(self, form: Form) -> bool:
        return form in self._forms

    def within(self, frame: Frame) -> Value:
        """The same value for a loop's body or a branch."""
        inner = Value(frame, self.shape, self.form, self.data, self.layout)
        inner._forms, inner.is_mask = dict(self._forms), self.is_mask
        return inner

    def outside(self, frame: Frame) -> Value:
        """The same value, once it has left a scope that all live examples went through."""
        outer = self.within(frame)
        outer.summing = self.summing
        return outer

    def held(self, form: Form) -> Array:
        """The array of a form."""
        if form not in self._forms:
            self._allow(form)
            made = self._converted(form)
            self._forms[form] = compat.with_weak_type(made, jax.typeof(self.data).weak_type)
        return self._forms[form]

    def cleaned(self, form: Form) -> Array:
        """`held`, with zeros in the padding and in the examples that are not live."""
        frame, data = self.frame, self.held(form)
        if form in (Form.SHARED, Form.SUMMED) or data.dtype == jax.dtypes.float0:
            return data
        masks = [] if frame.live is None else [self.flags(frame.live, form)]
        for axis in self.axes:
            if form is Form.PACKED:
                masks.append(along(frame.rows(self.shape[axis]).is_real, data, axis))
            else:
                position = lax.broadcasted_iota(np.int32, data.shape, axis + 1)
                masks.append(position < along(frame.value(self.shape[axis]), data, 0))
        for mask in masks:
            data = lax.select(mask, data, jnp.zeros_like(data))
        return data

    def at_rows(self, axis: int, rows: Rows, position: Array) -> Array:
        """For each of `rows`, what its example has at a position along `axis`."""
        if self.is_shared:
            return arrays.take(self.data, axis, position)
        if not self.axes:
            return pick(self.held(Form.LANES), [0, axis + 1], [rows.example, position], (axis,))
        starts = self.frame.rows(self.shape[axis]).starts
        return arrays.take(self.held(Form.PACKED), axis, rows.each(starts) + position)

    def flags(self, per_example: Array, form: Form) -> Array:
        """A vector with an entry for each example, in the shape of `held`."""
        if form is Form.LANES:
            return along(per_example, self.held(form), 0)
        (axis,) = self.axes
        return along(self.frame.rows(self.shape[axis]).each(per_example), self.held(form), axis)

    def _allow(self, form: Form) -> None:
        if form is Form.LANES and self.axes and not self.frame.may_spread:
            raise Unpaddable((), "an op needs a lane for each example")

    def _converted(self, form: Form) -> Array:
        frame = self.frame
        if form is Form.SUMMED:
            return self._sum()
        if form is Form.PACKED:
            (axis,) = self.axes
            return frame.rows(self.shape[axis]).joined(self.held(Form.LANES), axis)
        if form is Form.SHARED:  # It is known to be the same in all that are live.
            first = np.int32(0) if frame.live is None else lax.argmax(frame.live, 0, np.int32)
            return lax.dynamic_index_in_dim(self.held(Form.LANES), first, keepdims=False)
        if self.is_shared:
            return lax.broadcast(self.data, (frame.examples,))
        if self.form is Form.PACKED:
            (axis,) = self.axes
            size = self.shape[axis]
            return frame.rows(size).spread(self.data, axis, frame.capacity(size))

        def leading(variables: dict[str, Array], data: Array) -> Array:
            extents = Extents(frame.capacities, frame.dims, variables)
            return Operand(extents, data, self.shape, self.layout).leading().data

        return jax.vmap(leading)(frame.variables, self.data)

    def _sum(self) -> Array:
        if self.summing is not None:
            return self.summing()
        if not self.is_shared:
            return self.cleaned(Form.LANES).sum(0).astype(self.dtype)
        count = self.frame.count()
        return arrays.where(count > 0, self.data * count.astype(self.dtype), 0)


def chosen(flags: Array, a: Value, b: Value, frame: Frame) -> Value:
    """`a` in the examples whose flag is set, and `b` in the others."""
    form = usual_form(a.shape)
    if a.dtype == jax.dtypes.float0:
        return a
    data = lax.select(a.flags(flags, form), a.held(form), b.held(form))
    return Value(frame, a.shape, form, data)
