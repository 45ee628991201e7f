"""A model as an op of JAX, for calls under `jit`, `vmap`, `grad` or another `ps.export`.

The op has the unpadded meaning. Run eagerly, it uses the model's own buckets. Lowered, it becomes
the exact module; under the mask transform, the padded one. Its last result is the code of the
checks, if the model has any.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching

from polyshape.bucketing import arrays, host
from polyshape.bucketing.extents import to_jax
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.site import Site, rule
from polyshape.frontend.meshes import sharded_like
from polyshape.inputs.arguments import type_of
from polyshape.inputs.trees import Tree, label
from polyshape.ir.checks import Check
from polyshape.ir.nesting import MODEL_SCOPE, used_results
from polyshape.ir.package import Package
from polyshape.ir.program import Program
from polyshape.ir.variant import Group, Variant
from polyshape.lowering import backend, compat
from polyshape.lowering.dims import INT32_MAX, Condition, names, substitute, var
from polyshape.lowering.errors import Error, ShapeError, Suggestion
from polyshape.runtime.arrays.weights import Weights
from polyshape.runtime.backward import Backward, Part, Pullback
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.raising import checked


@dataclasses.dataclass(frozen=True)
class _Target:
    """The op's parameter: which variant of which model it runs."""

    runner: Runner
    variant: Variant

    def __repr__(self) -> str:
        return repr(self.runner.package.name)

    def named(self, sizes: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.runner.package.signature.dims, sizes, strict=True))

    def values(self, sizes: Mapping[str, Any]) -> dict[str, Any]:
        if self.variant.lookup is not None:
            return self.variant.values(sizes)
        return {name: v.value(sizes[v.dim]) for name, v in self.variant.variables.items()}

    def split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The constants and weights, and the arguments."""
        count = len(self.variant.constants) + len(self.runner.package.weights)
        return inputs[:count], inputs[count:]


def meets(condition: Condition, sizes: Mapping[str, Any]) -> bool:
    """During a polyshape trace, the comparison here becomes a guard of that trace."""
    size = to_jax(condition.size, sizes)
    return bool(size >= 0 if condition.op == ">=" else (size == 0) == (condition.op == "=="))


def _bind_symbolic(package: Package, shapes: Sequence[Any]) -> tuple[dict[str, Any], Variant]:
    signature = package.signature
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
    if (
        len(sizes) < len(signature.dims)
        or package.vouched.dims
        or any(v.lookup for v in package.variants)
    ):
        raise TypeError(f"The model {package.name!r} needs concrete sizes")
    for i, (size, actual) in enumerate(axes):
        if not meets(Condition.of(size, "==", var(f"#{i}")), {**sizes, f"#{i}": actual}):
            raise ShapeError(
                f"The model {package.name!r} takes {size} where this call has {actual}."
            )
    limits = [*signature.constraints]
    limits += [Condition.of(var(name), "==", size) for name, size in package.pinned.items()]
    for name, dim in signature.dims.items():
        n = var(name)
        limits += [Condition.of(n, ">=", dim.low), Condition.of(n % dim.multiple_of, "==", 0)]
        if dim.high < INT32_MAX - dim.multiple_of:
            limits.append(Condition.of(n, "<=", dim.high))
        if dim.sizes and not any(meets(Condition.of(n, "==", s), sizes) for s in dim.sizes):
            raise ShapeError(f"The model {package.name!r} needs {dim!r}.")
    for limit in limits:
        if not meets(limit, sizes):
            raise ShapeError(f"The model {package.name!r} needs {limit}.")
    for variant in package.variants:
        if all(meets(guard.condition, sizes) for guard in variant.guards):
            if variant.exact is None:
                reason = variant.why_no_exact
                raise TypeError(f"The model {package.name!r} needs concrete sizes: {reason}")
            return {name: sizes[name] for name in signature.dims}, variant
    raise ShapeError(f"The function behind the model {package.name!r} fails at these sizes.")


def _apply(
    runner: Runner, weights: Weights, args: Sequence[Any]
) -> tuple[Variant, dict[str, Any], list[Any]]:
    package = runner.package
    shapes = [jnp.shape(x) for x in args]
    if all(isinstance(size, int) for shape in shapes for size in shape):
        sizes = package.check_pinned(package.signature.bind(shapes))
        variant = package.variant(sizes)
    else:
        sizes, variant = _bind_symbolic(package, shapes)
    if (
        any(names(*spec.shape) & variant.computed.keys() for spec in variant.outputs)
        or variant.deferred
    ):
        raise Error(
            f"The model {package.name!r} has a data-dependent size that is checked or returned "
            "after it runs, so it cannot be called on tracers.",
            Suggestion("call it outside jit, vmap and grad."),
        )
    inputs, target = (*weights.of(variant), *args), _Target(runner, variant)
    outputs = _model_p.bind(*inputs, target=target, sizes=tuple(sizes.values()))
    if variant.checks:
        outputs = checked(variant.checks, outputs[-1], outputs[:-1])
    return variant, sizes, outputs


_UNUSED_RESULTS_MATTER = Check(
    "The file has no backward program for just the results that are differentiated, and zero "
    "cotangents for the others may change this gradient: a derivative is infinite here, or a "
    "custom_vjp is not linear. Export the model again. If that does not help, export a function "
    "that returns only these results.",
    None,
)


def _gradients(
    pullback: Pullback,
    part: Part,
    used: Group,
    largest: Mapping[str, Any] | None,
    inputs: tuple[Sequence[Any], Sequence[Any]],
    cotangents: Sequence[Any],
) -> list[Any]:
    """The cotangents of the float weights and arguments, from those of the `used` results.

    A template's program takes a free size at its largest. `largest` then has the call's sizes.
    """
    params, args = inputs
    specs = list(pullback.runner.package.signature.arrays.values())[len(args) :]
    is_traced = any(isinstance(x, jax.core.Tracer) for x in (*params, *args, *cotangents))
    zeros = jnp.zeros if is_traced else np.zeros  # An eager op compiles for each shape.

    def run(live: Group) -> list[Any]:
        given = [
            cotangents[i] if i in live else zeros(cotangents[i].shape, cotangents[i].dtype)
            for i in part.results
        ]
        if largest is not None:
            given = [*map(host.widened, given, (spec.at(largest) for spec in specs))]
        if (flags := used_results.get()) is not None:
            given.append(jnp.stack([flags[i] & (i in live) for i in part.results]))
        elif part.selective:
            given.append(np.isin(part.results, live))
        return _apply(pullback.runner, Weights(pullback.constants, params), [*args, *given])[2]

    if part.selective or part.results == used:
        return run(used)
    # The unused results add nothing if zero cotangents for all give a gradient of zero.
    strays = functools.reduce(operator.or_, (jnp.any(x != 0) for x in run(())), np.False_)
    return checked([_UNUSED_RESULTS_MATTER], strays.astype(np.int32), run(used))


def call(
    runner: Runner, weights: Weights, programs: Backward | None, args: Sequence[Any]
) -> tuple[Tree, list[Any]]:
    """A call with tracers among its weights or arguments."""
    package, params = runner.package, runner.placement.for_caller(weights.plain_params(), args)
    runner.check_types([*map(type_of, args, package.signature.arrays)])
    chosen: list[tuple[Variant, dict[str, Any]]] = []

    @jax.custom_vjp
    def model(params: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        variant, sizes, outputs = _apply(runner, Weights(weights.constants, params), args)
        chosen.append((variant, sizes))
        return outputs

    def backward(inputs: Any, cotangents: Sequence[Any]) -> Any:
        if programs is None:
            raise Error(
                f"The model {package.name!r} has no backward program, so it has no gradient.",
                Suggestion(
                    "export it with ps.export, and save it with model.save(path, vjp=True)."
                ),
            )
        variant, sizes = chosen[0]
        index, floats = package.variants.index(variant), variant.float_results
        used = tuple(i for i in floats if not isinstance(cotangents[i], SymbolicZero))
        if not used:
            return tuple([None] * len(xs) for xs in inputs)
        choose = programs.choose if used_results.get() is None else programs.selective
        part = choose(index, used, floats)
        with backend.precision(package.x64):
            pullback, largest = programs.program(part), None if variant.lookup is None else sizes
            found = iter(_gradients(pullback, part, used, largest, inputs, cotangents))
        return tuple(
            [
                sharded_like(next(found), x) if arrays.is_differentiable(x.dtype) else None
                for x in xs
            ]
            for xs in inputs
        )

    def forward(*marked: Any) -> Any:
        inputs = jax.custom_derivatives.custom_vjp_primal_tree_values(marked)
        return model(*inputs), inputs

    model.defvjp(forward, backward, symbolic_zeros=True)
    inputs = compat.varying_alike([*params, *map(jnp.asarray, args)])
    with jax.named_scope(MODEL_SCOPE):
        outputs = model(inputs[: len(params)], inputs[len(params) :])
    variant, sizes = chosen[0]
    return variant.result_at(package.traced_sizes(sizes)), outputs


_model_p = core.Primitive("polyshape_model")
_model_p.multiple_results = True


def _run(*inputs: Any, target: _Target, sizes: Any) -> list[Any]:
    runner, count = target.runner, len(target.variant.constants)
    given, args = target.split(inputs)
    # The caller may need its arrays again, for the backward pass.
    donated = runner.package.donated
    args = [jnp.copy(x) if i in donated else jnp.asarray(x) for i, x in enumerate(args)]
    placed = runner.placement.weights(given[:count], given[count:], packs=False)
    constants = dict(zip(target.variant.constants, placed.constants, strict=True))
    with backend.precision(runner.package.x64):
        results = runner.run(runner.find(args), Weights(constants, placed.params), [*args])
    results = runner.placement.for_caller(results, args)
    return [*results, jax.device_put(np.int32(0))] if target.variant.checks else results


def _results(*inputs: Any, target: _Target, sizes: Any) -> list[Any]:
    package, named = target.runner.package, target.named(sizes)
    values = target.values(package.traced_sizes(named))
    shapes = package.vouched.crop((s.struct(values).shape for s in target.variant.outputs), named)
    avals = [
        jax.core.ShapedArray(tuple(shape), spec.dtype, spec.weak_type)
        for shape, spec in zip(shapes, target.variant.outputs, strict=True)
    ]
    if target.variant.checks:
        avals.append(jax.core.ShapedArray((), np.int32))
    return [compat.varying_like(aval, inputs) for aval in avals]


def _call(
    target: _Target,
    program: Program,
    capacities: Mapping[str, Any],
    true_sizes: Sequence[Any],
    inputs: Sequence[Any],
    filled: Sequence[Any] = (),
) -> list[Any]:
    placement, fills = target.runner.placement, target.runner.package.vouched.fills
    fills = [*[None] * (len(inputs) - len(fills)), *fills]
    specs, count = (*program.layout.weights, *program.layout.arguments), len(inputs)
    inputs = [
        arrays.fit(x, [to_jax(size, capacities) for size in spec.shape], fill)
        for x, spec, fill in zip(
            [*inputs, *filled], specs, [*fills, *(None for _ in filled)], strict=True
        )
    ]
    if placement.mesh is not None:
        weights, args = target.split(inputs[:count])
        inputs[:count] = [*weights, *map(lax.with_sharding_constraint, args, placement.arguments)]
    leading = [jnp.stack(true_sizes).astype(np.int32)] if program.layout.padded else []
    outputs: list[Any] = program.body(capacities, *leading, *inputs)
    return outputs[: len(outputs) - len(target.variant.computed)]


def _expand(*inputs: Any, target: _Target, sizes: Any) -> list[Any]:
    named = target.named(sizes)
    if all(isinstance(size, int) for size in sizes):
        launch = target.runner.decide(named, unpadded=True)
        assert isinstance(launch, Launch)
        instance, vector = launch.instance, list(launch.vector)
        outputs = _call(
            target, instance.program, instance.capacities, vector, inputs, launch.filled
        )
    else:
        assert target.variant.exact is not None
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
    if target.variant.lookup is not None:
        site.refuse("has a retraced dimension", strategy="traced")
    variant, values = target.variant, target.values(target.named(sizes))
    program = variant.padded[0] if variant.padded and not variant.padded[0].baked else None
    padded = program.layout.padded if program else ()
    site.require_unpadded("exact dimensions", *(s for n, s in values.items() if n not in padded))
    assert program is not None
    capacities = {}
    for name, variable in variant.variables.items():
        capacity = arrays.at_least(site.capacity(values[name]), variable.low)
        bounded = target.runner.package.signature.dims[variable.dim].bounded or variant.guards
        capacities[name] = jax.core.min_dim(capacity, variable.high) if bounded else capacity
    true_sizes = [site.value(values[name]) for name in padded]
    return _call(target, program, capacities, true_sizes, [x.data for x in operands])
