"""A model's call on tracers: under `jit`, `vmap`, `grad` or another `ps.export`.

It is the op of `polyshape/call_op.py`, and takes the constants, the weights and the arguments. Run
eagerly, it uses the model's own buckets. Lowered, it becomes the exact module; under the mask
transform, the padded one. Its last result is the code of the checks, if the model has any.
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

from polyshape.bucketing import arrays
from polyshape.bucketing.extents import Capacities, to_jax
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.site import Site, rule
from polyshape.call_op import Callee, Derivative, Extents, Flags, Forward, call_p, chosen
from polyshape.frontend.meshes import sharded_like
from polyshape.frontend.raising import checked
from polyshape.frontend.reporting import CUT_A_FIXED_ARRAY
from polyshape.inputs.arguments import type_of
from polyshape.inputs.trees import Tree
from polyshape.ir.checks import Check
from polyshape.ir.program import Program
from polyshape.ir.variant import Variant
from polyshape.lowering import backend, compat
from polyshape.lowering.dims import names, var
from polyshape.lowering.errors import Error, Suggestion
from polyshape.lowering.types import Array, Aval, AxisData, Extent
from polyshape.runtime.arrays.weights import Weights
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.transformed.backward import Backward
from polyshape.runtime.transformed.binding import bind

_UNUSED_RESULTS_MATTER = Check(
    "The file has no backward program for just the results that are differentiated, and zero "
    "cotangents for the others may change this gradient: a derivative is infinite here, or a "
    "custom_vjp is not linear. Export the model again. If that does not help, export a function "
    "that returns only these results.",
    None,
)


def call_on_tracers(
    runner: Runner,
    weights: Weights,
    backward: Backward | None,
    args: Sequence[Array],
    is_backward: bool = False,
) -> tuple[Tree, list[Array]]:
    runner.placement.require_running()
    package, params = runner.package, runner.placement.for_caller(weights.plain_params(), args)
    runner.check_types([*map(type_of, args, package.signature.arrays)])
    # To convert an array would be an eager op, which JAX compiles for each shape.
    args = [x if isinstance(x, jax.Array | np.ndarray) else jnp.asarray(x) for x in args]
    sizes, variant = bind(package, [x.shape for x in args])
    is_counted = any(names(*spec.shape) & variant.computed.keys() for spec in variant.outputs)
    if is_counted or variant.deferred:
        raise Error(
            f"The model {package.name!r} has a data-dependent size that is checked or returned "
            "after it runs, so it cannot be called on tracers.",
            Suggestion("call it outside jit, vmap and grad."),
        )
    constants = Weights(weights.constants).of(variant)
    inputs = *constants, *compat.varying_alike([*params, *args])
    callee = _Model(runner, variant, backward, is_backward)
    outputs = call_p.bind(*inputs, callee=callee, sizes=tuple(sizes.values()))
    if variant.checks:
        outputs = checked(variant.checks, outputs[-1], outputs[:-1])
    return variant.result_at(package.traced_sizes(sizes)), outputs


@dataclasses.dataclass(frozen=True)
class _Model(Callee):
    """Which variant of which model the op runs."""

    runner: Runner
    variant: Variant
    backward: Backward | None
    is_backward: bool = False

    def __repr__(self) -> str:
        return repr(self.runner.package.name)

    def named(self, sizes: Extents) -> dict[str, Extent]:
        return dict(zip(self.runner.package.signature.dims, sizes, strict=True))

    def values(self, sizes: Mapping[str, Extent]) -> dict[str, Extent]:
        if self.variant.lookup is not None:
            return self.variant.values(sizes)
        return {name: v.value(sizes[v.dim]) for name, v in self.variant.variables.items()}

    def split(self, inputs: Sequence[Array]) -> tuple[Sequence[Array], ...]:
        """The constants, the weights and the arguments."""
        first = len(self.variant.constants)
        second = first + len(self.runner.package.weights)
        return inputs[:first], inputs[first:second], inputs[second:]

    def run(self, arrays: Sequence[Array], sizes: Extents) -> list[Array]:
        runner, (constants, params, args) = self.runner, self.split(arrays)
        # The caller may need its arrays again, for the backward pass.
        args = [
            jax.device_put(x, may_alias=i not in runner.package.donated) for i, x in enumerate(args)
        ]
        placed = runner.placement.weights(constants, params, packs=False)
        by_position = dict(zip(self.variant.constants, placed.constants, strict=True))
        with backend.precision(runner.package.x64):
            results = runner.run(runner.find(args), Weights(by_position, placed.params), [*args])
        results = runner.placement.for_caller(results, args)
        return [*results, jax.device_put(np.int32(0))] if self.variant.checks else results

    def batched(
        self, arrays: Sequence[Array], sizes: Extents, axis: AxisData, axes: Sequence[int | None]
    ) -> tuple[list[Array], list[int | None]]:
        """One element after another: the module is compiled code, which JAX cannot vectorise."""
        mapped = {i: jnp.moveaxis(arrays[i], a, 0) for i, a in enumerate(axes) if a is not None}

        def one(elements: Mapping[int, Array]) -> Any:
            inputs = (elements.get(i, x) for i, x in enumerate(arrays))
            return call_p.bind(*inputs, callee=self, sizes=sizes)

        outputs = lax.map(one, mapped) if mapped else one({})
        return outputs, [0 if mapped else None] * len(outputs)

    def forward(self, arrays: Sequence[Array], sizes: Extents, nonzero: Flags, _: bool) -> Forward:
        if self.is_backward:
            raise _too_much(self)
        results, first = call_p.bind(*arrays, callee=self, sizes=sizes), len(self.variant.constants)
        moving = tuple(i in self.variant.float_results for i in range(len(results)))
        return Forward(results, moving, arrays[first:], _Gradient(self, sizes, nonzero[first:]))

    def inline(
        self,
        program: Program,
        capacities: Mapping[str, Extent],
        true_sizes: Sequence[Array],
        inputs: Sequence[Array],
        shapes: Sequence[Sequence[Extent]],
    ) -> list[Array]:
        vector = [jnp.stack(true_sizes).astype(np.int32)] if program.layout.padded else []
        placement, fills = self.runner.placement, self.runner.package.vouched.fills
        shardings = placement.arguments if placement.mesh is not None else ()
        if self.variant.unbounded:
            raise Error(
                f"The model {self} has a size that no shape bounds, so it cannot be part of a "
                "program that may not run again.",
                Suggestion("call it outside jit and vmap."),
                CUT_A_FIXED_ARRAY,
            )
        ranges = {name: (v.low, v.high) for name, v in self.variant.variables.items()}
        most = Capacities(ranges, program.layout.padded, self.variant.computed, {}).of
        rooms = {name: to_jax(most(var(name)), capacities) for name in self.variant.sized}
        capacities = {**capacities, **rooms}
        return program.inline(capacities, [*vector, *inputs], shapes, fills, shardings)


@dataclasses.dataclass(frozen=True, eq=False)
class _Gradient(Derivative):
    """A call's derivative by the backward programs. It holds the weights and the arguments.

    Attributes:
        nonzero: Which of those have tangents.
        selects: Whether it holds a bool for each float result before them.
    """

    model: _Model
    sizes: Extents
    nonzero: Flags
    selects: bool = False

    def selecting(self) -> Derivative:
        return dataclasses.replace(self, selects=True)

    def push(self, held: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        raise _too_much(self.model)

    def pull(
        self, held: Sequence[Array], given: Flags, cotangents: Sequence[Array]
    ) -> list[Array | None]:
        model, package = self.model, self.model.runner.package
        if (programs := model.backward) is None:
            raise Error(
                f"The model {model} has no backward program, so it has no gradient.",
                Suggestion(
                    "export it with ps.export, and save it with model.save(path, vjp=True)."
                ),
            )
        flags, inputs = (held[0], held[1:]) if self.selects else (None, held)
        params, args = inputs[: len(package.weights)], inputs[len(package.weights) :]
        floats = model.variant.float_results
        used = dict(zip(chosen(given, floats), cotangents, strict=True))
        types = _results(callee=model, sizes=self.sizes)
        is_traced = any(isinstance(x, jax.core.Tracer) for x in (*held, *cotangents))
        xp: Any = jnp if is_traced else np  # An eager op of JAX compiles for each shape.
        choose = programs.selective if self.selects else programs.choose
        part = choose(package.variants.index(model.variant), tuple(used), floats)

        def run(live: Mapping[int, Array]) -> list[Array]:
            runner, constants = programs.program(part)
            zeros = {i: xp.zeros(types[i].shape, types[i].dtype) for i in {*part.results} - {*live}}
            more = [{**zeros, **live}[i] for i in part.results]
            if model.variant.lookup is not None:  # Its program takes a free size at its largest.
                specs = list(runner.package.signature.arrays.values())[len(args) :]
                shapes = (spec.at(model.named(self.sizes)) for spec in specs)
                more = [*map(runner.store.trips.widened, more, shapes)]
            if part.selective:
                is_live = np.isin(part.results, list(live))
                wanted = np.searchsorted(floats, part.results)
                more.append(is_live if flags is None else flags[wanted] & is_live)
            return call_on_tracers(runner, Weights(constants, params), None, [*args, *more], True)[
                1
            ]

        with backend.precision(package.x64):
            found = run(used)
            if not part.selective and part.results != tuple(used):
                # The unused results add nothing if zero cotangents for all give a gradient of zero.
                strays = (xp.any(xp.asarray(x) != 0) for x in run({}))
                code = functools.reduce(operator.or_, strays, np.False_).astype(np.int32)
                found = checked([_UNUSED_RESULTS_MATTER], code, found)
        rest = iter(found)
        is_float = (arrays.is_differentiable(jax.typeof(x).dtype) for x in inputs)
        every = [sharded_like(next(rest), x) if next(is_float) else None for x in inputs]
        return chosen(self.nonzero, every)


def _too_much(model: _Model) -> Error:
    return Error(
        f"A model has first derivatives in reverse mode only, and {model} is asked for more.",
        Suggestion("take the derivative first, and export that function."),
    )


def _results(*inputs: Aval, callee: _Model, sizes: Extents) -> list[Aval]:
    package, named = callee.runner.package, callee.named(sizes)
    values = callee.values(package.traced_sizes(named))
    shapes = package.vouched.crop((s.struct(values).shape for s in callee.variant.outputs), named)
    avals = [
        jax.core.ShapedArray(tuple(shape), spec.dtype, spec.weak_type)
        for shape, spec in zip(shapes, callee.variant.outputs, strict=True)
    ]
    if callee.variant.checks:
        avals.append(jax.core.ShapedArray((), np.int32))
    return [compat.varying_like(aval, inputs) for aval in avals]


def _expand(*inputs: Array, callee: _Model, sizes: Extents) -> list[Array]:
    named, shapes = callee.named(sizes), [x.shape for x in _results(callee=callee, sizes=sizes)]
    if not all(isinstance(size, int) for size in sizes):
        (exact,) = callee.variant.programs["exact"]
        return callee.inline(exact, callee.values(named), (), inputs, shapes)
    launch = callee.runner.decide(named, unpadded=True)
    assert isinstance(launch, Launch)
    program, capacities = launch.bucket.program, launch.bucket.capacities
    return callee.inline(program, capacities, [*launch.vector], [*inputs, *launch.filled], shapes)


call_p.def_abstract_eval(_results)
compat.register_lowering(call_p, compat.lower_fun(_expand, multiple_results=True))


@rule(call_p.name, limit="a dimension that the inner model does not pad")
def _mask(site: Site, *operands: Operand, callee: _Model, sizes: Extents) -> list[Array]:
    if callee.variant.lookup is not None:
        site.refuse("has a retraced dimension", strategy="traced")
    variant, values = callee.variant, callee.values(callee.named(sizes))
    program = variant.program("padded") if not variant.main.baked else None
    padded = program.layout.padded if program else ()
    site.require_unpadded("exact dimensions", *(s for n, s in values.items() if n not in padded))
    assert program is not None
    capacities = {}
    for name, variable in variant.variables.items():
        capacity = arrays.at_least(site.capacity(values[name]), variable.low)
        bounded = callee.runner.package.signature.dims[variable.dim].bounded or variant.guards
        capacities[name] = jax.core.min_dim(capacity, variable.high) if bounded else capacity
    true_sizes = [site.value(values[name]) for name in padded]
    shapes = [site.extents.shape(shape) for shape in site.shapes]
    return callee.inline(program, capacities, true_sizes, [x.data for x in operands], shapes)
