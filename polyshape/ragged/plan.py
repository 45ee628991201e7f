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
from polyshape.bucketing.extents import values_of
from polyshape.bucketing.rules.computed import UNBOUNDED, defined
from polyshape.frontend import replay
from polyshape.frontend.raising import checked
from polyshape.frontend.reporting import CUT_A_FIXED_ARRAY
from polyshape.frontend.symbolic.tracing import resumed
from polyshape.inputs.dim import Dim
from polyshape.inputs.ragged import Space, is_ragged
from polyshape.ir.checks import Check
from polyshape.ir.trace import Trace
from polyshape.ir.wording import shown
from polyshape.lowering.dims import Condition, Shape
from polyshape.lowering.errors import ExportError, ShapeError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.lowering.types import Array
from polyshape.ragged import op
from polyshape.ragged.batch import RENAME, Batch, are_known
from polyshape.ragged.frame import Frame, Rows, meet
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
        if any(trace.computed[name] == UNBOUNDED + 1 for name in defined(trace.written)):
            raise ExportError(
                "The function has a size that no shape bounds, so ps.vmap cannot make room for it.",
                CUT_A_FIXED_ARRAY,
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
            defined=tuple(name for name in trace.computed if name not in trace.inner),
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
        for program, consts in zip(self._programs, shared, strict=True):
            trace = program.trace
            members = left & meet((g.condition for g in trace.guards), sizes, examples)
            if len(trace.conditions) > len(trace.guards):  # The data decides too.
                fixed, data = jax.tree.map(lax.stop_gradient, (consts, block.data))
                _, frame = self._run_one(_only_counting(program), fixed, data, sizes, members)
                members &= meet(trace.conditions, sizes | frame.counts(), examples)
            memberships.append(members)
            left &= ~members
        sizes, is_valid = self._checked(block, sizes, left)
        outcomes = [
            self._run_one(program, consts, block.data, sizes, members)[0]
            for program, consts, members in zip(self._programs, shared, memberships, strict=True)
        ]
        data, counts = self.results.merged(space, sizes, outcomes)
        return data if is_valid is None else [_void_unless(is_valid, x) for x in data], counts

    def _run_one(
        self,
        program: Program,
        consts: Sequence[Array],
        data: Sequence[Array],
        sizes: Mapping[str, Array],
        members: Array,
    ) -> tuple[list[Value], Frame]:
        operands = batch_operands(members, sizes, self._space)
        frame = program.frame(operands)
        types = program.jaxpr.in_avals[len(consts) :]
        leaves = zip(data, self.batch.specs.values(), types, strict=True)
        inputs = [_taken(frame, sizes, x, spec.shape, frame.shape_of(a)) for x, spec, a in leaves]
        found = op.run(program, operands, [*consts, *inputs])
        frame.variables |= zip(program.defined, found[len(program.outputs) :], strict=True)
        made = zip(program.jaxpr.out_avals, program.outputs, found, strict=False)
        return [Value(frame, frame.shape_of(a), form, x) for a, form, x in made], frame

    def _refuse_on_host(self) -> None:
        """Where the sizes are known, an example that the function fails on is named at once."""
        sizes = {name: each.first for name, each in self.batch.dimensions.items()}
        is_by_data = any(trace.deferred for trace in self._paths.traces)
        if not self._paths.refusals or is_by_data or not are_known(sizes.values()):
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
        failing = []
        agree = ~left.any() if any(trace.conditions for trace in self._paths.traces) else None
        for name, (first, *others) in block.sizes.items():
            if not others:
                continue
            same = functools.reduce(lax.bitwise_and, ((first == x).all() for x in others))
            dimension = self.batch.dimensions[name]
            if dimension.is_of_one_stack and self.results.can_be_void:
                agree = same if agree is None else agree & same
                continue
            text = (
                f"One name is one size, but {name} differs between {' and '.join(dimension.sizes)}"
            )
            failing.append((Check(f"{text}. Fix: {RENAME.text}", self.batch.location), ~same))
        for refusal in self._paths.refusals:
            conditions = [guard.condition for guard in refusal.guards]
            where = " and ".join(str(Condition(shown(c.size, {}), c.op)) for c in conditions)
            text = f"The function fails on an example in which {where}: {refusal.reason}"
            meets = meet((c for c in conditions if c.names <= sizes.keys()), sizes, left.shape[0])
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


def _only_counting(program: Program) -> Program:
    """The program with no results but its data-dependent variables, and no output."""

    def count(*inputs: Array) -> None:
        replay.Quietly().run(program.jaxpr, inputs)

    with resumed(program.trace):
        jaxpr = jax.make_jaxpr(count)(*program.jaxpr.in_avals)
    return dataclasses.replace(program, jaxpr=jaxpr, outputs=())


def _void_unless(is_valid: Array, x: Array) -> Array:
    """NaN, which reaches a gradient too, or the lowest integer."""
    if arrays.is_differentiable(x.dtype):
        return x * jnp.where(is_valid, 1.0, np.nan).astype(x.dtype)
    if jnp.issubdtype(x.dtype, np.signedinteger):
        return lax.select(is_valid, x, jnp.full_like(x, jnp.iinfo(x.dtype).min))
    return x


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
