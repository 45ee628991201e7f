"""The results of `ps.vmap`: their ragged axes, and each example's from its own trace."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.extents import values_of
from polyshape.inputs.dim import Dim
from polyshape.inputs.ragged import Declared, Ragged, Room, Space
from polyshape.ir.sizes import in_dimensions
from polyshape.ir.trace import Trace
from polyshape.lowering.dims import Expr, Shape, Size, names, substitute, var
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array
from polyshape.ragged.batch import Batch
from polyshape.ragged.frame import Rows, Shapes, along
from polyshape.ragged.values import Form, Value, ragged_axes, usual_form


class Results:
    """What all traces of a function return.

    Attributes:
        shapes: Those of one example. A size that follows no one formula is a dimension of its own.
        can_be_void: Whether each has a value that no one would take for an answer.
    """

    def __init__(self, batch: Batch, dims: Mapping[str, Dim], traces: Sequence[Trace]) -> None:
        self._batch, self._dims, self._traces = batch, dims, traces
        self._require_alike()
        # For the sizes that an axis has in each trace, the dimension made up for it.
        self._unnamed: dict[Shape, str] = {}
        each = ([t.capacities(()).shape(a.shape) for a in t.jaxpr.out_avals] for t in traces)
        self.shapes = [
            tuple(map(self._size, zip(*shapes, strict=True))) for shapes in zip(*each, strict=True)
        ]
        kinds = (np.inexact, np.signedinteger)
        dtypes = (aval.dtype for aval in traces[0].jaxpr.out_avals)
        self.can_be_void = all(any(jnp.issubdtype(d, kind) for kind in kinds) for d in dtypes)

    def _require_alike(self) -> None:
        def kind(trace: Trace) -> Any:
            nodes = [(path, n.kind, n.name, n.snapshot) for path, n in trace.result.root.walk()]
            return nodes, [(a.dtype, a.ndim) for a in trace.jaxpr.out_avals]

        first = self._traces[0]
        for trace in self._traces:
            if trace.result.is_sized:
                raise ExportError(
                    "A result has a size in its static data, which cannot differ between examples.",
                    Suggestion("return its arrays."),
                    location=self._batch.location,
                )
            if kind(trace) != kind(first):
                guards = trace.guards or first.guards
                raise ExportError(
                    "The results have another structure, rank or dtype where "
                    f"{' and '.join(str(g.condition) for g in guards)}, so they cannot be stacked.",
                    Suggestion("return the same on both sides of the branch."),
                    location=next((g.location for g in guards if g.location), self._batch.location),
                )

    def _size(self, sizes: Shape) -> Size:
        """One that is each of these in its own trace."""
        pairs = [*zip(sizes, self._traces, strict=True)]
        formulas = [in_dimensions(size, trace.variables) for size, trace in pairs]
        numbers = [size for size in formulas if not isinstance(size, Expr)]
        for formula in (*numbers, *map(var, self._dims), *formulas):
            if names(formula) <= self._dims.keys() and all(
                trace.aliases.get(own := substitute(formula, trace.symbols.sizes), own) == size
                for size, trace in pairs
            ):
                return formula
        if sizes not in self._unnamed:
            self._unnamed[sizes] = self._batch.unnamed()
        return var(self._unnamed[sizes])

    def space(self, given: Space) -> Space:
        """With the dimensions that are made up."""
        dims, rooms = dict(given.dims), dict(given.rooms)
        each = [Shapes(trace, given, len(self._traces) > 1) for trace in self._traces]
        for sizes, name in self._unnamed.items():
            pairs = [*zip(each, sizes, strict=True)]
            longest = functools.reduce(arrays.at_least, (x.capacity(size) for x, size in pairs), 1)
            rows = arrays.at_least(sum(x.total(size) for x, size in pairs), 1)
            dims[name], rooms[name] = Dim(name, min=0), Room(given.block, longest, rows)
        return Space(dims, rooms, given.block)

    def merged(
        self, given: Space, sizes: Mapping[str, Array], outcomes: Sequence[Sequence[Value]]
    ) -> tuple[list[Array], dict[str, Array]]:
        """Each result's data, and the sizes of the dimensions that are made up."""
        space = self.space(given)
        made: dict[str, Array] = {}
        for each, name in self._unnamed.items():
            for size, (x, *_) in zip(each, outcomes, strict=True):
                own = x.frame.value(size)
                made[name] = lax.select(x.frame.members, own, made[name]) if name in made else own
        pairs = zip(self.shapes, zip(*outcomes, strict=True), strict=True)
        return [_merged(space, {**sizes, **made}, *pair) for pair in pairs], made

    def build(self, space: Space, data: Sequence[Array], made: Mapping[str, Array]) -> Any:
        """The result's pytree, from the arrays of all blocks."""
        space, known = self.space(space), self._batch.dimensions
        sizes = {name: each.first for name, each in known.items()} | dict(made)
        declared = {name: Declared(dim, 1) for name, dim in space.dims.items()}
        declared |= {name: each.declared for name, each in known.items()}

        def result(shape: Shape, x: Array) -> Any:
            used = sorted(names(*shape))
            if not used:
                return x
            return Ragged(
                x,
                {name: sizes[name] for name in used},
                {
                    n: space.rooms[n]
                    ._replace(block=space.block)
                    .carrier(sizes[n].shape[0], jnp.zeros)
                    for n in used
                },
                tuple(str(size) if isinstance(size, Expr) else None for size in shape),
                tuple(declared[name] for name in used),
            )

        return self._traces[0].result.unflatten([*map(result, self.shapes, data)])


def _merged(space: Space, sizes: Mapping[str, Array], shape: Shape, each: Sequence[Value]) -> Array:
    """One result, in a `Ragged`'s layout. Each value is zero but for its own members."""
    form, data = usual_form(shape), None
    if form is Form.LANES:
        for x in each:
            own = arrays.fit(
                x.data if x.form is Form.LANES else x.cleaned(form),
                (space.block, *map(space.longest, shape)),
            )
            data = own if data is None else lax.select(along(x.frame.members, own, 0), own, data)
        return data
    (axis,) = ragged_axes(shape)
    if len(each) == 1 and each[0].form is Form.PACKED:
        return arrays.fit_axis(jnp.moveaxis(each[0].data, axis, 0), 0, space.rows(shape[axis]))
    rows = Rows(values_of(shape[axis], sizes), space.rows(shape[axis]))
    for x in each:
        if x.shape[axis] != 0:
            own = jnp.moveaxis(x.at_rows(axis, rows, rows.position), axis, 0)
            is_own = rows.is_real & rows.each(x.frame.members)
            data = lax.select(
                along(is_own, own, 0), own, jnp.zeros_like(own) if data is None else data
            )
    return data
