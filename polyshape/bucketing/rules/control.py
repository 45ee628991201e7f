"""Calls and control flow.

Derivatives are taken before masking, so custom derivative rules are never needed here, and a
`scan` over a padded axis can become a loop that is not differentiable.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules import loops
from polyshape.bucketing.site import Site, rule
from polyshape.bucketing.survey import subjaxprs
from polyshape.lowering import compat
from polyshape.lowering.types import Array, Jaxpr, Sharding


@rule(
    *"call closed_call eval_jaxpr composite custom_jvp_call custom_vjp_call".split(),
    "custom_vmap_call",
    merged=True,
)
def call(site: Site, *operands: Operand, **_: object) -> list[Operand]:
    (jaxpr,) = subjaxprs(site.eqn)
    return site.interpreter.run(jaxpr, operands)


def _constrained(x: Operand, sharding: Sharding) -> Operand:
    has_types = jax.sharding.get_abstract_mesh().explicit_axes  # Then they decide.
    if has_types or not isinstance(sharding, jax.sharding.Sharding):
        return x
    if isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes:
        # A constraint takes only automatic axes. Like `jit`'s shardings, it changes no type.
        types = (jax.sharding.AxisType.Auto,) * len(sharding.mesh.axis_names)
        sharding = sharding.update(mesh=sharding.mesh.update(axis_types=types))
    return Operand(x.extents, lax.with_sharding_constraint(x.data, sharding), x.shape, x.layout)


@rule("jit", merged=True)
def jit(
    site: Site,
    *operands: Operand,
    in_shardings: Sequence[Sharding],
    out_shardings: Sequence[Sharding],
    **_: object,
) -> list[Operand]:
    results = call(site, *map(_constrained, operands, in_shardings))
    return list(map(_constrained, results, out_shardings))


@rule("call_hi_primitive", merged=True)
def high_level(site: Site, *operands: Operand, **_: object) -> list[Operand]:
    """JAX expands these itself, except inside `custom_linear_solve`."""
    return site.inline(functools.partial(site.eqn.primitive.to_lojax, **site.eqn.params), *operands)


@rule("linear_call", merged=True)
def linear_call(site: Site, *operands: Operand, callee: Jaxpr, **_: object) -> list[Operand]:
    return site.interpreter.run(callee, operands)


@rule("remat2", merged=True)
def remat(
    site: Site,
    *operands: Operand,
    jaxpr: Jaxpr,
    prevent_cse: Any,
    differentiated: bool,
    **_: object,
) -> list[Operand]:
    if differentiated and prevent_cse:  # Without the barrier, XLA would undo the recomputation.
        fenced = lax.optimization_barrier([x.data for x in operands])
        operands = tuple(
            Operand(site.extents, data, x.shape, x.layout)
            for x, data in zip(operands, fenced, strict=True)
        )
    interpreter = site.interpreter
    outer = interpreter.recomputing
    interpreter.recomputing = outer or differentiated
    results = interpreter.run(jaxpr, operands)
    interpreter.recomputing = outer
    return results


@rule("custom_linear_solve")
def linear_solve(site: Site, *operands: Operand, const_lengths: Any, jaxprs: Any) -> list[Operand]:
    start = const_lengths.matvec + const_lengths.vecmat
    own = operands[start : start + const_lengths.solve]
    return site.interpreter.run(jaxprs.solve, [*own, *operands[sum(const_lengths) :]])


def switch(
    params: Mapping[str, Any], index: Array, branches: Sequence[Callable[..., Any]], *args: Array
) -> Any:
    """A `cond` with these parameters, and other branches."""
    platforms = params.get("branches_platforms")
    if platforms is None:
        return lax.switch(index, branches, *args)
    pairs = zip(platforms, branches, strict=True)
    by_platform = {name: fn for names, fn in pairs for name in names or ["default"]}
    return lax.platform_dependent(*args, **by_platform)


@rule("cond")
def cond(
    site: Site, index: Operand, *operands: Operand, branches: Sequence[Jaxpr], **params: Any
) -> Any:
    functions = [functools.partial(site.interpreter.call_nested, jaxpr) for jaxpr in branches]
    return switch(params, index.data, functions, *(x.data for x in operands))


@rule("while")
def while_(
    site: Site,
    *operands: Operand,
    cond_jaxpr: Jaxpr,
    body_jaxpr: Jaxpr,
    cond_nconsts: int,
    body_nconsts: int,
) -> Any:
    data = [x.data for x in operands]
    split = cond_nconsts + body_nconsts
    run = site.interpreter.call_nested
    lanes = site.interpreter.shape_of(cond_jaxpr.out_avals[0])

    def active(carry: Sequence[Array]) -> Array:
        # Under `vmap` there is a predicate per lane. Padded lanes are done from the start, in every
        # nested loop too, so garbage never decides whether a loop goes on.
        with site.extents.nested():
            (going,) = run(cond_jaxpr, *data[:cond_nconsts], *carry)
            going = Operand(site.extents, going, lanes).masked(False)
            return going if site.extents.live is None else going & site.extents.live

    def step(carry: Sequence[Array]) -> list[Array]:
        after = run(body_jaxpr, *data[cond_nconsts:split], *carry)
        if not lanes:
            return after
        going = active(carry)
        return [
            lax.select(lax.broadcast_in_dim(going, new.shape, range(len(lanes))), new, old)
            for new, old in zip(after, carry, strict=True)
        ]

    return lax.while_loop(lambda c: active(c).any() if lanes else active(c), step, data[split:])


@rule("scan")
def scan(site: Site, *operands: Operand, jaxpr: Jaxpr, **params: Any) -> list[Array]:
    fixed, carried = compat.scan_counts(params, operands)
    data = [x.data for x in operands]
    run = functools.partial(site.interpreter.call_nested, jaxpr, *data[:fixed])
    return scan_with(site, run, data[fixed : fixed + carried], data[fixed + carried :], params)


def scan_with(
    site: Site,
    run: Callable[..., list[Array]],
    initial: list[Array],
    xs: list[Array],
    params: Mapping[str, Any],
) -> list[Array]:
    """The site's `scan`, with `run(*carry, *row)` as its body."""
    length, reverse, unroll = params["length"], params["reverse"], params["unroll"]
    carried = len(initial)

    def body(carry: Sequence[Array], row: Sequence[Array]) -> loops.State:
        results = run(*carry, *row)
        return results[:carried], results[carried:]

    if site.is_padded(length):
        outputs = zip(site.shapes[carried:], site.avals[carried:], strict=True)
        blank = [arrays.zeros(site.extents.shape(shape), aval.dtype) for shape, aval in outputs]
        carry, ys = loops.padded_scan(site, body, initial, xs, blank, length, reverse, unroll)
    else:
        carry, ys = lax.scan(body, initial, xs, site.capacity(length), reverse, unroll)  # type: ignore[arg-type]
    return [*carry, *ys]
