"""From the traces of a function to its results on one block of examples.

Each trace runs on its own members, and each example gets the results of its own. What is done here
to bring arrays in and out only moves them, so JAX may differentiate it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.frontend import replay
from polyshape.frontend.raising import checked
from polyshape.frontend.symbolic.tracing import resumed
from polyshape.inputs.dim import Dim
from polyshape.inputs.ragged import Space, is_ragged
from polyshape.ir.checks import Check
from polyshape.ir.trace import Trace
from polyshape.lowering.dims import Shape
from polyshape.lowering.errors import ExportError, ShapeError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.lowering.types import Array
from polyshape.ragged import op
from polyshape.ragged.batch import RENAME, Batch, are_known
from polyshape.ragged.frame import Frame, Rows, holds, values_of
from polyshape.ragged.program import Program, batch_operands
from polyshape.ragged.results import Results
from polyshape.ragged.tracing import Paths
from polyshape.ragged.values import Form, Value, ragged_axes, usual_form


class Block(NamedTuple):
    """The arrays of the examples that are packed together.

    Attributes:
        data: That of each mapped leaf.
        sizes: By dimension, the vector of each leaf that has one of its own.
    """

    data: list[Array]
    sizes: dict[str, list[Array]]


class Plan:
    """One call of `ps.vmap`.

    Attributes:
        shared: For each trace, the arrays that it closes over.
    """

    def __init__(self, batch: Batch, dims: Mapping[str, Dim], paths: Paths) -> None:
        self.batch, self._dims, self._paths = batch, dims, paths
        rooms = {name: each.room for name, each in batch.dimensions.items()}
        self._space = Space(dims, rooms, jax.core.min_dim(batch.block, batch.examples))
        self._is_partial = len(paths.traces) > 1
        self._programs, self.shared = zip(*map(self._program, paths.traces), strict=True)
        self.results = Results(batch, dims, paths.traces)
        self._refuse_on_host()

    def whole(self) -> Block:
        data = [x.data if is_ragged(x) else x for x in self.batch.leaves.values()]
        return Block(data, {n: [*each.sizes.values()] for n, each in self.batch.dimensions.items()})

    def _program(self, trace: Trace) -> tuple[Program, list[Array]]:
        if any(isinstance(x, jax.Ref) for x in trace.jaxpr.consts):
            raise ExportError(
                "The function uses a jax.Ref from outside, which its examples would all share.",
                Suggestion("return the values, and update the Ref outside ps.vmap."),
                location=self.batch.location,
            )
        with resumed(trace):
            jaxpr, consts = replay.hoisted(trace.jaxpr)
        shape = trace.capacities(()).shape
        forms = (
            [usual_form(shape(a.shape)) for a in avals]
            for avals in (trace.jaxpr.in_avals, jaxpr.out_avals)
        )
        program = Program(
            trace=dataclasses.replace(trace, jaxpr=None, written=None),
            dims=self._dims,
            jaxpr=jaxpr,
            inputs=(*[Form.SHARED] * len(consts), *next(forms)),
            outputs=tuple(next(forms)),
            is_partial=self._is_partial,
            defined=tuple(name for name in trace.computed if name in _defined(trace.written)),
            mesh=jax.sharding.get_abstract_mesh(),
        )
        return program, consts

    def build(self, data: Sequence[Array], sizes: Mapping[str, Array]) -> Any:
        """The result, from what `run` has given for all blocks."""
        return self.results.build(self._space, data, sizes)

    def run(self, shared: Sequence[Sequence[Array]], block: Block) -> Any:
        space, examples = self._space, self._space.block
        sizes = {name: jnp.asarray(each[0]) for name, each in block.sizes.items()}
        left, memberships = lax.full((examples,), True), []
        for trace in self._paths.traces:
            memberships.append(left & holds((g.condition for g in trace.guards), sizes, examples))
            left &= ~memberships[-1]
        sizes, agree = self._checked(block, sizes, left)
        outcomes = []
        for program, consts, members in zip(self._programs, shared, memberships, strict=True):
            operands = batch_operands(members, sizes, space)
            frame = program.frame(operands)
            leaves = zip(
                block.data,
                self.batch.specs.values(),
                program.jaxpr.in_avals[len(consts) :],
                strict=True,
            )
            inputs = [
                _taken(frame, sizes, x, spec.shape, frame.shape_of(a)) for x, spec, a in leaves
            ]
            found = op.run(program, operands, [*consts, *inputs])
            frame.variables |= zip(program.defined, found[len(program.outputs) :], strict=True)
            made = zip(program.jaxpr.out_avals, program.outputs, found, strict=False)
            outcomes.append([Value(frame, frame.shape_of(a), form, x) for a, form, x in made])
        data, counts = self.results.merged(space, sizes, outcomes)
        if agree is not None:
            scale = jnp.where(agree, 1.0, np.nan)
            data = [
                x * scale.astype(x.dtype) if arrays.is_differentiable(x.dtype) else x for x in data
            ]
        return data, counts

    def _refuse_on_host(self) -> None:
        """Where the sizes are known, an example that the function fails on is named at once."""
        sizes = {name: each.first for name, each in self.batch.dimensions.items()}
        if not self._paths.refusals or not are_known(sizes.values()):
            return
        for i, values in enumerate(
            zip(*(np.asarray(x).tolist() for x in sizes.values()), strict=True)
        ):
            point = dict(zip(sizes, values, strict=True))
            if any(all(g.condition.holds(point) for g in t.guards) for t in self._paths.traces):
                continue
            fitting = (
                r for r in self._paths.refusals if all(g.condition.holds(point) for g in r.guards)
            )
            refusal = next(fitting, self._paths.refusals[0])
            raise ShapeError(
                f"The function fails on example {i}, at {format_sizes(point)}: {refusal.reason}",
                location=refusal.location,
            )
        self._paths = self._paths._replace(refusals=[])

    def _checked(
        self, block: Block, sizes: dict[str, Array], left: Array
    ) -> tuple[dict[str, Array], Array | None]:
        """The sizes, which raise when they are used unless all is well. `left` have no trace.

        Raising takes a callback, which keeps a program from being saved or cached. So the leaves of
        what looks like one `ps.stack` only get a flag, which says whether their sizes do agree.
        """
        failing, agree = [], None
        for name, (first, *others) in block.sizes.items():
            if not others:
                continue
            same = functools.reduce(lax.bitwise_and, ((first == x).all() for x in others))
            dimension = self.batch.dimensions[name]
            if dimension.is_of_one_stack and self.results.has_floats:
                agree = same if agree is None else agree & same
                continue
            text = (
                f"One name is one size, but {name} differs between {' and '.join(dimension.sizes)}"
            )
            failing.append((Check(f"{text}. Fix: {RENAME.text}", self.batch.location), ~same))
        for refusal in self._paths.refusals:
            conditions = [guard.condition for guard in refusal.guards]
            where = " and ".join(map(str, conditions))
            text = f"The function fails on an example in which {where}: {refusal.reason}"
            meets = holds(conditions, sizes, left.shape[0])
            failing.append((Check(text, refusal.location), (left & meets).any()))
        if self._paths.refusals:
            check = Check("The function has no trace for an example's sizes.", self.batch.location)
            failing.append((check, left.any()))
        if failing:
            code: Array = np.int32(0)
            for number, (_, fails) in reversed([*enumerate(failing, 1)]):
                code = lax.select(fails, np.int32(number), code)
            found = checked([check for check, _ in failing], code, [*sizes.values()])
            sizes = dict(zip(sizes, found, strict=True))
        return sizes, agree


def _defined(jaxpr: Any) -> set[str]:
    """The data-dependent variables that are defined outside any loop or branch."""
    found = set()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "define_size":
            found.add(str(eqn.params["variable"]))
        elif eqn.primitive.name in replay.CALLS:
            found |= _defined(replay.called(eqn, eqn.invars)[0])
    return found


def _taken(
    frame: Frame, sizes: Mapping[str, Array], data: Array, given: Shape, shape: Shape
) -> Array:
    """A leaf whose examples have the shape `given`, as a trace's input of `shape`."""
    form, data = usual_form(shape), jnp.asarray(data)
    if usual_form(given) is Form.PACKED:
        (axis,) = ragged_axes(given)
        data = jnp.moveaxis(data, 0, axis)
        if form is Form.PACKED and frame.members is None:
            return arrays.fit_axis(data, axis, frame.total(shape[axis]))
        rows = Rows(values_of(given[axis], sizes), data.shape[axis])
        if form is Form.PACKED:
            own = frame.rows(shape[axis])
            return arrays.take(data, axis, own.each(rows.starts) + own.position)
        return rows.spread(data, axis, frame.capacity(shape[axis]))
    return Value(frame, shape, Form.LANES, arrays.fit(data, frame.lanes_shape(shape))).held(form)
