"""The pass `join`: for `map`, a program that takes the rows of many requests joined.

It is `ps.vmap`'s interpreter, kept only where no op needs lanes. Then one executable serves
requests of any mix of sizes. Elsewhere it is faster to group requests by their buckets.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from polyshape.bucketing import survey
from polyshape.compiler.job import Job
from polyshape.compiler.masking import Masked
from polyshape.frontend.symbolic.observer import make_scope
from polyshape.frontend.symbolic.tracing import resumed
from polyshape.inputs.ragged import Room, Space
from polyshape.inputs.signature import ArraySpec
from polyshape.ir.program import Program
from polyshape.ir.variant import Variant
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.types import Array, Aval, Extent
from polyshape.ragged.frame import Frame, Shapes
from polyshape.ragged.interpreter import BatchInterpreter
from polyshape.ragged.values import Form, Value, held_shape, ragged_axes, usual_form


class Joined(Masked):
    """A variable's capacity bounds the sum of its dimension over all lanes."""

    def __init__(self, job: Job, lanes: str) -> None:
        super().__init__(job, job.padded, {}, lanes=lanes)
        self._lanes, self._ranges = lanes, dict.fromkeys(job.padded, (2, INT32_MAX))
        dims = make_scope({**self._ranges, lanes: (1, INT32_MAX)})
        shapes, jaxpr = Shapes(job.trace, self._space(dims), False), job.trace.jaxpr

        def joined(aval: Aval) -> ArraySpec:
            shape = shapes.shape_of(aval)
            extents = held_shape(shapes, shape, usual_form(shape))
            return ArraySpec(tuple(map(compat.size_of, extents)), aval.dtype, aval.weak_type)

        self.layout = dataclasses.replace(
            self.layout,
            arguments=tuple(map(joined, jaxpr.in_avals[-len(job.signature.arrays) :])),
            outputs=tuple(map(joined, jaxpr.out_avals)),
        )

    def _space(self, dims: Mapping[str, Extent]) -> Space:
        rows = {v.dim: v.size(dims[name]) for name, v in self.trace.variables.items()}
        rooms = {dim: Room(dims[self._lanes], most, most) for dim, most in rows.items()}
        return Space({dim: self._job.signature.dims[dim] for dim in rows}, rooms, dims[self._lanes])

    def __call__(self, capacities: Mapping[str, Extent], *inputs: Array) -> list[Array]:
        trace, count = self.trace, len(self.constants)
        (vector,), weights, arguments = self.layout.split(inputs)
        variables = (trace.variables[name] for name in self.layout.padded)
        sizes = {v.dim: v.size(vector[:, i]) for i, v in enumerate(variables)}
        frame = Frame(trace, self._space(capacities), sizes, None, may_spread=False)
        shapes = [*map(frame.shape_of, trace.jaxpr.in_avals)]
        shared = len(weights) - count
        forms = [*[Form.SHARED] * shared, *map(usual_form, shapes[shared:])]
        given = zip(shapes, forms, (*weights[count:], *arguments), strict=True)
        constants = dict(zip(map(id, self.constants), weights, strict=False))
        with resumed(trace):
            interpreter = BatchInterpreter(frame, False, constants)
            results = interpreter.run(frame, trace.jaxpr, [Value(frame, *x) for x in given])
            return [x.held(usual_form(x.shape)) for x in results]


def join(job: Job, variant: Variant) -> Variant:
    trace, batched = job.trace, variant.program("batched")
    if batched is None or batched.baked or job.schedule or not job.padded:
        return variant
    is_plain = not (trace.generalised or trace.computed or trace.checks or trace.jaxpr.effects)
    if not is_plain or len(job.padded) < len(trace.variables):
        return variant
    eqns, shape = [*survey.equations(trace.jaxpr)], trace.capacities(()).shape
    made = (v.aval for eqn in eqns for v in eqn.outvars)
    if any(
        len(ragged_axes(shape(getattr(a, "shape", ())))) > 1 for a in (*trace.jaxpr.in_avals, *made)
    ):
        return variant
    # Without products there is too little work to be worth a longer export.
    if all(eqn.primitive.name != "dot_general" for eqn in eqns):
        return variant
    body = Joined(job, str(batched.layout.lanes))
    return variant.with_programs("joined", Program(body, body.layout))
