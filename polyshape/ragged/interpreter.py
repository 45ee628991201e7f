"""Runs a jaxpr of one example on all examples, and picks the form of each value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jax
from jax import lax
from jax.extend import core

from polyshape.bucketing import custom, survey
from polyshape.bucketing.extents import Extents
from polyshape.bucketing.interpreter import Interpreter, gives_mask
from polyshape.bucketing.rules import computed
from polyshape.bucketing.rules.loops import NEED_REAL_DATA
from polyshape.bucketing.site import Unpaddable
from polyshape.frontend import replay
from polyshape.lowering import compat
from polyshape.lowering.dims import var
from polyshape.lowering.types import Array, Aval, Equation, Jaxpr, Var
from polyshape.ragged import control, moving, sums  # noqa: F401  (`moving` registers its rules.)
from polyshape.ragged.frame import Frame
from polyshape.ragged.lanes import in_lanes
from polyshape.ragged.packed import in_rows
from polyshape.ragged.values import Form, Value


class BatchInterpreter:
    """Runs each op on shared arrays, on packed rows or in lanes: the first of these that it can.

    Args:
        has_sums: Whether a result is summed over the examples, as a shared array's gradient is.
        constants: Replacements for the jaxpr's constants, by id.
    """

    def __init__(self, frame: Frame, has_sums: bool, constants: Mapping[int, Array]) -> None:
        self.has_sums = has_sums
        self._plain = Interpreter(Extents(frame.capacities, frame.dims, {}), constants)
        self._survey = survey.Survey(frozenset(), frozenset())
        self._known = frozenset(frame.variables)
        self._recomputing = False

    def run(self, frame: Frame, closed: Jaxpr, operands: Sequence[Value]) -> list[Value]:
        jaxpr, consts = compat.open_jaxpr(closed)
        env = dict(zip(jaxpr.invars, operands, strict=True))

        def constant(x: Array, aval: Aval) -> Value:
            data = self._plain.constant(x, aval).data
            made = Value(frame, frame.shape_of(aval), Form.SHARED, data)
            made.is_zero = not made.shape and not isinstance(x, jax.Array) and bool(x == 0)
            return made

        def read(atom: Var) -> Value:
            return env[atom] if isinstance(atom, core.Var) else constant(atom.val, atom.aval)

        env |= {v: constant(x, v.aval) for v, x in zip(jaxpr.constvars, consts, strict=True)}
        for eqn in jaxpr.eqns:
            try:
                with self._plain.attributed_to(eqn), eqn.ctx.manager:
                    results = self._equation(frame, eqn, [*map(read, eqn.invars)])
            except Unpaddable as error:
                error.eqns.append(eqn)
                raise
            env.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def is_per_example(self, frame: Frame, eqn: Equation) -> bool:
        """Whether an equation has to run for each example, though its operands are all shared."""
        if eqn.effects or self._survey.uses(eqn).variables:
            return True
        return frame.live is not None and survey.runs_any(eqn, NEED_REAL_DATA)

    def _equation(self, frame: Frame, eqn: Equation, operands: list[Value]) -> Sequence[Value]:
        name = eqn.primitive.name
        if not all(isinstance(v.aval, jax.core.ShapedArray) for v in (*eqn.invars, *eqn.outvars)):
            raise Unpaddable((), f"{name} works on mutable state")
        if all(x.is_shared for x in operands) and not self.is_per_example(frame, eqn):
            found = replay.as_written(eqn, [x.data for x in operands])
            pairs = zip(eqn.outvars, found, strict=True)
            results = [Value(frame, frame.shape_of(v.aval), Form.SHARED, x) for v, x in pairs]
        elif name == "define_size":
            return self._define(frame, str(eqn.params["variable"]), operands[0])
        elif name in replay.CALLS and not custom.rule_for(eqn):
            return self._call(frame, eqn, operands)
        elif name == "cond":
            return control.cond(self, frame, eqn, operands)
        elif name == "scan":
            return control.scan(self, frame, eqn, operands)
        else:
            found = in_rows(frame, eqn, operands) or in_lanes(frame, eqn, operands)
            results = [*map(_typed, found, eqn.outvars)]
            sums.attach(self.run, eqn, operands, results)
        if name in ("broadcast_in_dim", "convert_element_type"):
            results[0].is_zero = operands[0].is_zero
        if gives_mask(eqn, operands):
            results[0].is_mask = True
        return results

    def _call(self, frame: Frame, eqn: Equation, operands: Sequence[Value]) -> list[Value]:
        jaxpr, given = replay.called(eqn, operands)
        if eqn.primitive.name == "scoped":
            inner = frame.within()
            results = self.run(inner, jaxpr, [x.within(inner) for x in given])
            return [x.outside(frame) for x in results]
        outer, is_again = self._recomputing, eqn.params.get("differentiated", False)
        if is_again and eqn.params["prevent_cse"]:  # Else XLA would undo the recomputation.
            fenced = zip(given, lax.optimization_barrier([x.data for x in given]), strict=True)
            given = [Value(frame, x.shape, x.form, data, x.layout) for x, data in fenced]
        self._recomputing = outer or is_again
        results = self.run(frame, jaxpr, given)
        self._recomputing = outer
        return results

    def _define(self, frame: Frame, name: str, value: Value) -> list[Value]:
        may_repeat = self._recomputing or name in self._known
        lanes, capacity = value.held(Form.LANES), frame.capacity(var(name))
        size = computed.define(frame.variables, name, lanes, capacity, may_repeat)
        return [Value(frame, (), Form.LANES, size)]


def _typed(x: Value, v: Var) -> Value:
    return Value(
        x.frame, x.shape, x.form, compat.with_weak_type(x.data, v.aval.weak_type), x.layout
    )
