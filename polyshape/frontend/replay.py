"""Runs a jaxpr again under the current trace, with some of its equations changed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
from jax import lax
from jax.extend import core, source_info_util

from polyshape.bucketing import survey
from polyshape.bucketing.rewriting import JAXPRS, map_parts
from polyshape.lowering import compat
from polyshape.lowering.types import Array, Equation, Jaxpr, Var

T = TypeVar("T")
Parameters: TypeAlias = Mapping[str, Any]
# The primitives that only call a jaxpr, once derivatives are taken and `vmap` is done.
CALLS = """
    jit call closed_call eval_jaxpr composite remat2 custom_jvp_call custom_vjp_call
    custom_vmap_call linear_call custom_linear_solve scoped
    """.split()


def evaluate(
    closed: Jaxpr,
    args: Sequence[Array],
    step: Callable[[Equation, Sequence[Array]], Sequence[Array]],
    constant: Callable[[Array], Array] = lambda value: value,
) -> list[Array]:
    """The results, if `step` gives each equation's. The ops that it adds get that one's line."""
    jaxpr, consts = compat.open_jaxpr(closed)
    env = dict(zip(jaxpr.constvars, map(constant, consts), strict=True))
    env |= zip(jaxpr.invars, args, strict=True)

    def read(atom: Var) -> Array:
        return constant(atom.val) if isinstance(atom, core.Literal) else env[atom]

    for eqn in jaxpr.eqns:
        stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        source = source_info_util.user_context(eqn.source_info.traceback, name_stack=stack)
        operands = [*map(read, eqn.invars)]
        with source, eqn.ctx.manager:
            env |= zip(eqn.outvars, step(eqn, operands), strict=True)
    return [*map(read, jaxpr.outvars)]


def hoisted(closed: Jaxpr) -> tuple[Jaxpr, list[Array]]:
    """A jaxpr that takes the constants of this one before its arguments, and those constants."""
    jaxpr, consts = compat.open_jaxpr(closed)

    def taking(given: Sequence[Array], args: Sequence[Array]) -> list[Array]:
        by_id = dict(zip(map(id, consts), given, strict=True))
        return evaluate(closed, args, as_written, lambda x: by_id.get(id(x), x))

    types = ([v.aval for v in listed] for listed in (jaxpr.constvars, jaxpr.invars))
    return jax.make_jaxpr(taking)(*types) if consts else closed, list(consts)


def without_high_level_ops(closed: Jaxpr) -> Jaxpr:
    """As `compat.plain_jaxpr`, for a jaxpr whose constants may be tracers."""
    if not closed.is_high:
        return closed
    taking, consts = hoisted(closed)
    plain = compat.plain_jaxpr(jax.jit(core.jaxpr_as_fun(taking)).trace(*taking.in_avals))
    return jax.make_jaxpr(lambda *args: core.jaxpr_as_fun(plain)(*consts, *args))(*closed.in_avals)


class Replay:
    """Traces inner jaxprs again too. A subclass overrides `step`, `parameter` or `constant`."""

    def run(self, closed: Jaxpr, args: Sequence[Array]) -> list[Array]:
        return evaluate(closed, args, self.step, self.constant)

    def step(self, eqn: Equation, operands: Sequence[Array]) -> Sequence[Array]:
        """The results of one equation."""
        return bind(eqn, operands, {k: map_parts(self.parameter, v) for k, v in eqn.params.items()})

    def constant(self, value: Array) -> Array:
        return value

    def parameter(self, value: Any) -> Any:
        """A part of an equation's parameter, or the type of an inner jaxpr's input."""
        if not isinstance(value, JAXPRS):
            return value
        types = (self.parameter(v.aval) for v in compat.open_jaxpr(value)[0].invars)
        made = jax.make_jaxpr(lambda *args: self.run(value, args))(*types)
        return made if hasattr(value, "consts") else made.jaxpr


class Quietly(Replay):
    """Leaves out `jax.debug`'s output, for code that has run once already."""

    def step(self, eqn: Equation, operands: Sequence[Array]) -> Sequence[Array]:
        if eqn.primitive.name in survey.DEBUG_EFFECTS:
            return []
        return super().step(eqn, operands) if eqn.effects else as_written(eqn, operands)


def bind(eqn: Equation, operands: Sequence[Array], params: Parameters) -> Sequence[Array]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]  # type: ignore[no-any-return]


def as_written(eqn: Equation, operands: Sequence[Array]) -> Sequence[Array]:
    return bind(eqn, operands, eqn.params)


def called(eqn: Equation, operands: Sequence[T]) -> tuple[Jaxpr, Sequence[T]]:
    """The jaxpr that one of the `CALLS` calls, and the operands that it gets."""
    if eqn.primitive.name == "custom_linear_solve":
        counts = eqn.params["const_lengths"]
        own = operands[counts.matvec + counts.vecmat :][: counts.solve]
        return eqn.params["jaxprs"].solve, [*own, *operands[sum(counts) :]]
    if eqn.primitive.name == "linear_call":
        return eqn.params["callee"], operands
    (jaxpr,) = survey.subjaxprs(eqn)
    return jaxpr, operands


def scan(
    params: Parameters,
    operands: Sequence[Array],
    body: Callable[[T, list[Array]], tuple[T, list[Array]]],
    state: T,
) -> tuple[T, list[Array]]:
    """A `scan` with these parameters and another body, which carries `state` besides."""
    fixed, carried = compat.scan_counts(params, operands)

    def step(carry: tuple[T, list[Array]], row: list[Array]) -> Any:
        after, results = body(carry[0], [*operands[:fixed], *carry[1], *row])
        return (after, results[:carried]), results[carried:]

    initial, xs = list(operands[fixed : fixed + carried]), list(operands[fixed + carried :])
    options = (params[key] for key in ("length", "reverse", "unroll"))
    (state, carry), ys = lax.scan(step, (state, initial), xs, *options)
    return state, [*carry, *ys]
