"""A jaxpr of one example, run on a batch, as one op of JAX.

Its derivative is the same op with another jaxpr: that which JAX makes for one example, at the true
shapes. So nothing that is padded is ever differentiated, and garbage never meets a cotangent.

The operands are the batch, as `Batch.flat` lists it, and then an array for each input of the jaxpr.
The results are one for each output, and then the data-dependent variables that it defines.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from polyshape.bucketing import arrays
from polyshape.call_op import Flags, chosen, merged, zero_tangents
from polyshape.frontend import replay
from polyshape.ir.content import Keys
from polyshape.lowering import compat
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array, Aval, AxisData, Jaxpr
from polyshape.ragged.deriving import Unsettled, by_cases, deriving
from polyshape.ragged.program import Program
from polyshape.ragged.values import Form
from polyshape.tables import Table

# The programs of eager calls, by what they compute, so that an equal one is not compiled again.
_eager: Table[Hashable, Any] = Table(64)


def run(program: Program, batch: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
    return list(vmap_p.bind(*compat.varying_alike([*batch, *inputs]), program=program))


def _eagerly(*operands: Array, program: Program) -> list[Array]:
    key = Keys().of(program), compat.is_debugging()
    _eager.put(key, jitted := _eager.get(key) or jax.jit(program.__call__))
    return jitted(*operands)  # type: ignore[no-any-return]


def _types(*operands: Aval, program: Program) -> tuple[list[Aval], Any]:
    types = [compat.varying_like(aval, operands) for aval in program.result_types(operands)]
    return types, program.effects


def _batch(
    axis: AxisData, operands: Sequence[Array], axes: Sequence[int | None], *, program: Program
) -> tuple[list[Array], list[int | None]]:
    if any(getattr(effect, "name", None) == axis.name for effect in program.effects):
        raise ExportError(
            f"Inside ps.vmap, a collective cannot use the axis {axis.name!r} of an outer jax.vmap.",
            Suggestion("return the value, and apply the collective outside ps.vmap."),
        )
    if all(each is None for each in axes):
        results = vmap_p.bind(*operands, program=program)
        return results, [None] * len(results)
    leading = [
        lax.broadcast(x, (axis.size,)) if each is None else jnp.moveaxis(x, each, 0)
        for x, each in zip(operands, axes, strict=True)
    ]
    results = vmap_p.bind(*leading, program=dataclasses.replace(program, outer=program.outer + 1))
    return results, [0] * len(results)


def _linearized(program: Program, nonzero: Flags) -> tuple[Jaxpr, Jaxpr, Flags]:
    """The jaxpr with residuals after its results; the linear one; and the results that move."""
    found: list[Any] = []

    def linearizing(*inputs: Array) -> list[Array]:
        def varying(*varied: Array) -> Any:
            given = merged(nonzero, varied, inputs)
            outputs = [*map(jnp.asarray, replay.evaluate(program.jaxpr, given, replay.as_written))]
            found[:] = [flags := tuple(map(compat.is_transformed, outputs))]
            return chosen(flags, outputs), merged(flags, [None] * len(flags), outputs)

        varied = chosen(nonzero, inputs)
        moved, linear, others = jax.linearize(varying, *varied, has_aux=True)
        types = (jax.typeof(x).to_tangent_aval() for x in varied)
        jaxpr, residuals = replay.hoisted(jax.make_jaxpr(linear)(*types))
        found.append(jaxpr)
        return [*merged(found[0], moved, others), *residuals]

    with deriving(program):
        forward = jax.make_jaxpr(linearizing)(*program.jaxpr.in_avals)
    return forward, found[1], found[0]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, program: Program
) -> tuple[list[Array], list[Array]]:
    (batch, inputs), (_, tangents) = program.split(primals), program.split(tangents)
    nonzero = tuple(type(x) is not ad.Zero and x.dtype != jax.dtypes.float0 for x in tangents)
    try:
        jaxpr, linear, moving = _linearized(program, nonzero)
    except Unsettled as question:
        cases = by_cases(run, program, question)

        def varying(*varied: Array) -> list[Array]:
            return cases(*batch, *merged(nonzero, varied, inputs))

        results, found = jax.jvp(varying, chosen(nonzero, inputs), chosen(nonzero, tangents))
        moving = tuple(arrays.is_differentiable(x.dtype) for x in results)
        return results, merged(moving, chosen(moving, found), zero_tangents(results))
    # A residual that is an input, as a weight is, need not go through the op.
    body, consts = compat.open_jaxpr(jaxpr)
    count, at = len(moving), {id(v): i for i, v in enumerate(body.invars)}
    held = [at.get(id(atom)) for atom in body.outvars[count:]]
    is_new = [i is None for i in held]
    kept = [*body.outvars[:count], *chosen(is_new, body.outvars[count:])]
    forward = dataclasses.replace(
        program,
        jaxpr=compat.rebuild_jaxpr(jaxpr, consts, body.eqns, kept),
        outputs=(*program.outputs, *[None] * sum(is_new)),
    ).resolved([*map(jax.typeof, primals)])
    results = run(forward, batch, inputs)
    counts = results[len(kept) :]
    residuals = merged(is_new, results[count : len(kept)], [inputs[i or 0] for i in held])
    forms = merged(is_new, forward.outputs[count:], [program.inputs[i or 0] for i in held])
    results = [*results[:count], *counts]
    if not any(moving):
        return results, zero_tangents(results)
    second_half = dataclasses.replace(
        program,
        jaxpr=linear,
        inputs=(*forms, *chosen(nonzero, program.inputs)),
        outputs=tuple(chosen(moving, program.outputs)),
        known=(*program.known, *program.defined),
        defined=(),
    )
    found = run(second_half, [*batch, *counts], [*residuals, *chosen(nonzero, tangents)])
    return results, merged((*moving, *[False] * len(counts)), found, zero_tangents(results))


def _transpose(cotangents: Sequence[Array], *operands: Array, program: Program) -> list[Array]:
    batch, inputs = program.split(operands)
    given = [type(x) is not ad.Zero for x in cotangents]
    body, _ = compat.open_jaxpr(program.jaxpr)
    is_known = [not ad.is_undefined_primal(x) for x in inputs]
    used = partial_eval.dce_jaxpr(body, given)[1]
    reached = [is_used and not known for is_used, known in zip(used, is_known, strict=True)]
    if not any(reached):
        return [None] * len(operands)
    types = program.jaxpr.in_avals

    def transposing(known: Sequence[Array], pulling: Sequence[Array]) -> Sequence[Array]:
        others = merged(is_known, known, [arrays.zeros(a.shape, a.dtype) for a in types])

        def linear(*varied: Array) -> list[Array]:
            given_inputs = merged(reached, varied, others)
            return chosen(given, replay.evaluate(program.jaxpr, given_inputs, replay.as_written))

        return jax.linear_transpose(linear, *chosen(reached, types))(list(pulling))  # type: ignore[no-any-return]

    forms, pulling = chosen(given, program.outputs), chosen(given, cotangents)
    try:
        with deriving(program):
            made = chosen(given, program.jaxpr.out_avals)
            jaxpr = jax.make_jaxpr(transposing)(chosen(is_known, types), made)
    except Unsettled as question:
        cases = by_cases(run, program, question)
        blank = [
            arrays.zeros(x.aval.shape, x.aval.dtype) if ad.is_undefined_primal(x) else x
            for x in inputs
        ]

        def linear(*varied: Array) -> list[Array]:
            return chosen(given, cases(*batch, *merged(reached, varied, blank)))

        found = jax.linear_transpose(linear, *chosen(reached, blank))(pulling)
        return [*[None] * len(batch), *merged(reached, found, [None] * len(inputs))]
    # Each example has the whole of a shared result, and so takes its part of the cotangent.
    members = jnp.maximum(batch[0].sum(-1), 1)
    for i in (i for i, form in enumerate(forms) if form is Form.SHARED):
        x = pulling[i]
        pulling[i] = x / lax.broadcast_in_dim(
            members.astype(x.dtype), x.shape, range(program.outer)
        )
    backward = dataclasses.replace(
        program,
        jaxpr=jaxpr,
        inputs=(
            *chosen(is_known, program.inputs),
            *(Form.SHARED if f is Form.SUMMED else f for f in forms),
        ),
        outputs=tuple(
            Form.SUMMED if f is Form.SHARED else f for f in chosen(reached, program.inputs)
        ),
    )
    found = run(backward, batch, [*chosen(is_known, inputs), *pulling])
    return [*[None] * len(batch), *merged(reached, found, [None] * len(inputs))]


vmap_p = core.Primitive("polyshape_vmap")
vmap_p.multiple_results = True
vmap_p.def_impl(_eagerly)
vmap_p.def_effectful_abstract_eval(_types)
compat.register_lowering(
    vmap_p, compat.lower_fun(lambda *operands, program: program(*operands), multiple_results=True)
)
compat.needs_devices(vmap_p)  # As `custom_partitioning` does, and so cuDNN's attention.
batching.fancy_primitive_batchers[vmap_p] = _batch
ad.primitive_jvps[vmap_p] = _jvp
ad.primitive_transposes[vmap_p] = _transpose
