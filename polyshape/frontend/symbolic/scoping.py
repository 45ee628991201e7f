"""A call whose data-dependent sizes stay inside it: the body of a loop or a branch.

JAX does not know that such a size is another one at each step. It would stack residuals that have
it, or move an array of that size out of the loop. So it sees the body as one op, whose derivative
computes the body again, sizes and all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching

from polyshape.bucketing import arrays
from polyshape.bucketing.extents import from_jax
from polyshape.bucketing.rules.computed import defined
from polyshape.call_op import chosen, merged, zero_tangents
from polyshape.frontend import frames, replay
from polyshape.lowering.dims import names
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array, AxisData, Jaxpr


def scoped(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, for pytrees of arrays."""
    closed, shapes = jax.make_jaxpr(lambda *given: fn(*given), return_shape=True)(*args)
    returned = names(*(from_jax(size) for aval in closed.out_avals for size in aval.shape))
    if not returned.isdisjoint(defined(closed)):
        raise ExportError(
            "A data-dependent size leaves the loop that computed it, and differs at each step.",
            Suggestion("join the pieces onto the carry, or reduce them inside the loop."),
            location=frames.equation_location(*closed.eqns[-1:]),
        )
    jaxpr, consts = replay.hoisted(closed)
    results = scoped_p.bind(*consts, *jax.tree.leaves(args), jaxpr=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, jaxpr: Jaxpr) -> Any:
    results = scoped_p.bind(*primals, jaxpr=jaxpr)
    nonzero = [type(x) is not ad.Zero and x.dtype != jax.dtypes.float0 for x in tangents]
    moving = [arrays.is_differentiable(aval.dtype) for aval in jaxpr.out_avals]

    def pushed(inputs: Sequence[Array], given: Sequence[Array]) -> Any:
        def varying(*varied: Array) -> list[Array]:
            return chosen(moving, core.jaxpr_as_fun(jaxpr)(*merged(nonzero, varied, inputs)))

        def push() -> Any:
            return jax.jvp(varying, chosen(nonzero, inputs), list(given))[1]

        return replay.Quietly().run(jax.make_jaxpr(push)(), ())

    found = scoped(pushed, list(primals), chosen(nonzero, tangents))
    return results, merged(moving, found, zero_tangents(results))


def _transpose(cotangents: Sequence[Array], *operands: Array, jaxpr: Jaxpr) -> list[Array]:
    is_linear = [ad.is_undefined_primal(x) for x in operands]
    is_given = [type(x) is not ad.Zero for x in cotangents]
    known = merged(is_linear, [None] * sum(is_linear), operands)

    def pulled(inputs: Sequence[Array], given: Sequence[Array]) -> Any:
        def linear(*varied: Array) -> list[Array]:
            return chosen(is_given, core.jaxpr_as_fun(jaxpr)(*merged(is_linear, varied, inputs)))

        return jax.linear_transpose(linear, *chosen(is_linear, jaxpr.in_avals))(list(given))

    found = scoped(pulled, known, chosen(is_given, cotangents))
    return merged(is_linear, found, [None] * len(operands))


def _batch(
    axis: AxisData, operands: Sequence[Array], axes: Sequence[int | None], *, jaxpr: Jaxpr
) -> tuple[list[Array], list[int | None]]:
    if all(each is None for each in axes):
        return scoped_p.bind(*operands, jaxpr=jaxpr), [None] * len(jaxpr.out_avals)
    mapped = jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(axes), axis_size=axis.size)
    return scoped(mapped, *operands), [0] * len(jaxpr.out_avals)


scoped_p = core.Primitive("scoped")
scoped_p.multiple_results = True
scoped_p.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
ad.primitive_jvps[scoped_p] = _jvp
ad.primitive_transposes[scoped_p] = _transpose
batching.fancy_primitive_batchers[scoped_p] = _batch
