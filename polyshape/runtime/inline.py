"""A model as an op of JAX, for calls under `jit`, `vmap`, `grad` or another `ps.export`.

The op has the unpadded meaning. Run eagerly, it uses the model's own buckets. Lowered, it becomes
the exact module; under the mask transform, the padded one.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching

from polyshape.bucketing import arrays
from polyshape.bucketing.extents import to_jax
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.site import Site, rule
from polyshape.inputs.arguments import type_of
from polyshape.inputs.signature import Signature
from polyshape.inputs.trees import label
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX, Condition, names, substitute, var
from polyshape.lowering.errors import Error, ShapeError, Suggestion
from polyshape.runtime.backward import float_results, is_differentiable
from polyshape.runtime.program import Program
from polyshape.runtime.variant import Variant

if TYPE_CHECKING:
    from polyshape.runtime.dispatch import Dispatcher


@dataclasses.dataclass(frozen=True)
class _Target:
    dispatcher: Dispatcher
    variant: Variant

    def __repr__(self) -> str:
        return repr(self.dispatcher.bundle.name)

    def named(self, sizes: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.dispatcher.bundle.signature.dims, sizes, strict=True))

    def values(self, sizes: Mapping[str, Any]) -> dict[str, Any]:
        variables = self.variant.variables.items()
        return {name: (sizes[v.dim] - v.offset) // v.step for name, v in variables}

    def split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The constants and weights, and the arguments."""
        count = len(inputs) - len(self.dispatcher.bundle.signature.arrays)
        return inputs[:count], inputs[count:]


def meets(condition: Condition, sizes: Mapping[str, Any]) -> bool:
    """During a polyshape trace, the comparison here becomes a guard of that trace."""
    size = to_jax(condition.size, sizes)
    return bool(size >= 0 if condition.op == ">=" else (size == 0) == (condition.op == "=="))


def _bind_symbolic(dispatcher: Dispatcher, shapes: Sequence[Any]) -> tuple[dict[str, Any], Variant]:
    bundle = dispatcher.bundle
    signature: Signature = bundle.signature
    axes: list[Any] = []
    for (path, spec), shape in zip(signature.arrays.items(), shapes, strict=True):
        if len(shape) != len(spec.shape):
            raise ShapeError(f"The argument {label(path)} must be {spec}; it has shape {shape}.")
        axes += zip(spec.shape, shape, strict=True)
    sizes: dict[str, Any] = {}
    for size, actual in axes * len(signature.dims):
        if len(unknown := names(size) - sizes.keys()) == 1:
            (name,) = unknown
            start = substitute(size, {name: 0})
            slope = substitute(size, {name: 1}) - start
            if isinstance(slope, int) and slope and size == start + slope * var(name):
                sizes[name] = (actual - to_jax(start, sizes)) // slope
    if len(sizes) < len(signature.dims) or bundle.vouched.dims:
        raise TypeError(f"The model {bundle.name!r} needs concrete sizes")
    for i, (size, actual) in enumerate(axes):
        if not meets(Condition.of(size, "==", var(f"#{i}")), {**sizes, f"#{i}": actual}):
            raise ShapeError(
                f"The model {bundle.name!r} takes {size} where this call has {actual}."
            )
    limits = [*signature.constraints]
    limits += [Condition.of(var(name), "==", size) for name, size in bundle.pinned.items()]
    for name, dim in signature.dims.items():
        n = var(name)
        limits += [Condition.of(n, ">=", dim.low), Condition.of(n % dim.multiple_of, "==", 0)]
        limits += [Condition.of(n, "<=", dim.high)] * (dim.high < INT32_MAX - dim.multiple_of)
        if dim.sizes and not any(meets(Condition.of(n, "==", s), sizes) for s in dim.sizes):
            raise ShapeError(f"The model {bundle.name!r} needs {dim!r}.")
    for limit in limits:
        if not meets(limit, sizes):
            raise ShapeError(f"The model {bundle.name!r} needs {limit}.")
    for variant in bundle.variants:
        if all(meets(guard.condition, sizes) for guard in variant.guards):
            if not isinstance(variant.exact, Program):
                raise TypeError(f"The model {bundle.name!r} needs concrete sizes: {variant.exact}")
            return {name: sizes[name] for name in signature.dims}, variant
    raise ShapeError(f"The function behind the model {bundle.name!r} fails at these sizes.")


def _apply(
    dispatcher: Dispatcher,
    params: Sequence[Any],
    args: Sequence[Any],
    only: Mapping[str, int] | None = None,
) -> tuple[Variant, list[Any]]:
    bundle = dispatcher.bundle
    shapes = [jnp.shape(x) for x in args]
    if all(isinstance(size, int) for shape in shapes for size in shape):
        sizes = dispatcher.check_pinned(bundle.signature.bind(shapes), only)
        variant = bundle.variant(bundle.traced_sizes(sizes))
    else:
        sizes, variant = _bind_symbolic(dispatcher, shapes)
        dispatcher.check_pinned(sizes, only)
    if (
        any(names(*spec.shape) & variant.computed.keys() for spec in variant.outputs)
        or variant.deferred
    ):
        raise Error(
            f"The model {bundle.name!r} has a data-dependent size that is checked or returned "
            "after it runs, so it cannot be called on tracers.",
            Suggestion("call it outside jit, vmap and grad."),
        )
    inputs = (*dispatcher.weights(variant, params), *args)
    target = _Target(dispatcher, variant)
    return variant, _model_p.bind(*inputs, target=target, sizes=tuple(sizes.values()))


def call(
    dispatcher: Dispatcher,
    params: Sequence[Any],
    args: Sequence[Any],
    only: Mapping[str, int] | None,
) -> tuple[Variant, list[Any]]:
    bundle = dispatcher.bundle
    dispatcher.check_types([*map(type_of, args, bundle.signature.arrays)])
    chosen: list[Variant] = []

    @jax.custom_vjp
    def model(params: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        variant, outputs = _apply(dispatcher, params, args, only)
        chosen.append(variant)
        return outputs

    def backward(inputs: Any, cotangents: Sequence[Any]) -> Any:
        if dispatcher.backward is None:
            raise Error(
                f"The model {bundle.name!r} has no backward program, so it has no gradient.",
                Suggestion(
                    "export it with ps.export, and save it with model.save(path, vjp=True)."
                ),
            )
        params, args = inputs
        index, floats = bundle.variants.index(chosen[0]), float_results(chosen[0])
        used = tuple(i for i in floats if not isinstance(cotangents[i], SymbolicZero))
        parts = []
        with dispatcher.precision():
            for group in dispatcher.backward.groups(index, used, floats) if used else ():
                given = [
                    cotangents[i] if i in used else ad.zeros_like_aval(cotangents[i].aval)
                    for i in group
                ]
                program = dispatcher.backward.program(index, group)
                parts.append(_apply(program, params, [*args, *given])[1])
            found = iter([functools.reduce(jnp.add, each) for each in zip(*parts, strict=True)])
        return tuple(
            [next(found, None) if is_differentiable(x) else None for x in xs] for xs in inputs
        )

    def forward(*marked: Any) -> Any:
        inputs = jax.custom_derivatives.custom_vjp_primal_tree_values(marked)
        return model(*inputs), inputs

    model.defvjp(forward, backward, symbolic_zeros=True)
    inputs = compat.varying_alike([*params, *map(jnp.asarray, args)])
    outputs = model(inputs[: len(params)], inputs[len(params) :])
    return chosen[0], outputs


_model_p = core.Primitive("polyshape_model")
_model_p.multiple_results = True


def _run(*inputs: Any, target: _Target, sizes: Any) -> list[Any]:
    dispatcher = target.dispatcher
    weights, args = target.split(inputs)
    # The caller may need its arrays again, for the backward pass.
    donated = dispatcher.bundle.donated
    args = [jnp.copy(x) if i in donated else jnp.asarray(x) for i, x in enumerate(args)]
    params = dispatcher.placed(weights[len(target.variant.constants) :])
    with dispatcher.precision():
        return dispatcher.run(params, args)[1]


def _results(*inputs: Any, target: _Target, sizes: Any) -> list[Any]:
    dispatcher, named = target.dispatcher, target.named(sizes)
    values = target.values(dispatcher.bundle.traced_sizes(named))
    shapes = [[to_jax(size, values) for size in spec.shape] for spec in target.variant.outputs]
    for i, crop in dispatcher.router.crops(named).items():
        shapes[i] = [d if cut is None else cut for d, cut in zip(shapes[i], crop, strict=True)]
    return [
        compat.varying_like(jax.core.ShapedArray(tuple(shape), spec.dtype, spec.weak_type), inputs)
        for shape, spec in zip(shapes, target.variant.outputs, strict=True)
    ]


def _call(
    target: _Target,
    program: Program,
    capacities: Mapping[str, Any],
    true_sizes: Sequence[Any],
    inputs: Sequence[Any],
) -> list[Any]:
    placement, fills = target.dispatcher.placement, target.dispatcher.bundle.vouched.fills
    fills = [*[None] * (len(inputs) - len(fills)), *fills]
    inputs = [
        arrays.fit(x, [to_jax(size, capacities) for size in spec.shape], fill)
        for x, spec, fill in zip(inputs, program.layout.inputs, fills, strict=True)
    ]
    if placement.mesh is not None:
        weights, args = target.split(inputs)
        inputs = [*weights, *map(lax.with_sharding_constraint, args, placement.arguments)]
    leading = [jnp.stack(true_sizes).astype(np.int32)] if program.layout.padded else []
    return program(capacities, *leading, *inputs)[: len(target.variant.outputs)]


def _expand(*inputs: Any, target: _Target, sizes: Any) -> list[Any]:
    named = target.named(sizes)
    if all(isinstance(size, int) for size in sizes):
        plan = target.dispatcher.router.route(named, unpadded=True).plan
        assert plan is not None
        outputs = _call(target, plan.key.program, plan.capacities, list(plan.vector), inputs)
    else:
        assert isinstance(target.variant.exact, Program)
        outputs = _call(target, target.variant.exact, target.values(named), (), inputs)
    avals = _results(target=target, sizes=sizes)
    return [arrays.fit(x, aval.shape) for x, aval in zip(outputs, avals, strict=True)]


_model_p.def_impl(_run)
_model_p.def_abstract_eval(_results)
compat.register_lowering(_model_p, compat.lower_fun(_expand, multiple_results=True))


def _batch(_: Any, inputs: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    """One element after another: the module is compiled code, which JAX cannot vectorise."""
    mapped = {i: jnp.moveaxis(inputs[i], a, 0) for i, a in enumerate(axes) if a is not None}

    def one(elements: Mapping[int, Any]) -> Any:
        return _model_p.bind(*(elements.get(i, x) for i, x in enumerate(inputs)), **params)

    outputs = lax.map(one, mapped) if mapped else one({})
    return outputs, [0 if mapped else None] * len(outputs)


def _no_tangents(*_: Any, target: _Target, **__: Any) -> Any:
    raise Error(
        f"A model has first derivatives in reverse mode only, and {target} is asked for more.",
        Suggestion("take the derivative first, and export that function."),
    )


batching.fancy_primitive_batchers[_model_p] = _batch
ad.primitive_jvps[_model_p] = _no_tangents


@rule(_model_p.name, limit="a dimension that the inner model does not pad")
def _mask(site: Site, *operands: Operand, target: _Target, sizes: Any) -> list[Any]:
    variant, values = target.variant, target.values(target.named(sizes))
    program = variant.padded[0] if variant.padded and not variant.padded[0].baked else None
    padded = program.layout.padded if program else ()
    site.require_unpadded("exact dimensions", *(s for n, s in values.items() if n not in padded))
    assert program is not None
    capacities = {}
    for name, variable in variant.variables.items():
        capacity = arrays.at_least(site.capacity(values[name]), variable.low)
        bounded = target.dispatcher.bundle.signature.dims[variable.dim].bounded or variant.guards
        capacities[name] = jax.core.min_dim(capacity, variable.high) if bounded else capacity
    true_sizes = [site.value(values[name]) for name in padded]
    return _call(target, program, capacities, true_sizes, [x.data for x in operands])
