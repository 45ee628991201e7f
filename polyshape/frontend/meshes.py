"""Functions on a mesh with explicit axes, which put shardings into JAX's types.

Such a function is traced with those types, so it means what it does under `jax.jit`. The trace is
then replayed with every axis left to XLA, since the mask rules write ops without shardings.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh

from polyshape.bucketing import arrays, survey
from polyshape.frontend.function import Function
from polyshape.frontend.replay import Replay, bind
from polyshape.inputs.trees import Tree
from polyshape.ir.package import pieces, shard_counts
from polyshape.ir.variant import spec_of
from polyshape.lowering import compat
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array, Equation, Jaxpr, Sharding

AnyMesh: TypeAlias = Mesh | AbstractMesh


class NeedsPlainJit(ExportError):
    """The call cannot be padded, whatever its sizes. `ps.jit` hands it to `jax.jit`."""


def is_explicit(mesh: AnyMesh) -> bool:
    return AxisType.Explicit in mesh.axis_types


def automatic(mesh: AnyMesh) -> Any:
    """The mesh, with its explicit axes left to XLA."""
    if not is_explicit(mesh):
        return mesh
    kinds = tuple(AxisType.Auto if kind == AxisType.Explicit else kind for kind in mesh.axis_types)
    return mesh.update(axis_types=kinds)


def sharded_like(x: Array, other: Array) -> Array:
    """`x`, with the sharding that is in the type of `other`."""
    sharding = jax.typeof(other).sharding
    return jax.sharding.reshard(x, sharding) if is_explicit(sharding.mesh) else x


def _constrained(x: Array, sharding: Sharding) -> Array:
    # The size may be one that the mesh does not divide, once it is padded. A constraint allows it.
    spec = sharding.spec
    if sharding.mesh.auto_axes:  # A type says nothing of those.
        spec = jax.P(*(jax.P.UNCONSTRAINED if axes is None else axes for axes in spec))
    return lax.with_sharding_constraint(x, jax.NamedSharding(automatic(sharding.mesh), spec))


class _Untyped(Replay):
    """Takes the shardings out of the types. Those that the code asks for become constraints."""

    def __init__(self, mesh: AnyMesh) -> None:
        self._mesh = automatic(mesh)

    def step(self, eqn: Equation, operands: Sequence[Array]) -> Sequence[Array]:
        name, params = eqn.primitive.name, dict(eqn.params)
        with jax.sharding.use_abstract_mesh(self._mesh):
            if name == "reshard":
                return [_constrained(operands[0], params["dst_sharding"])]
            if name == "shard_map":  # Its body sees manual axes only.
                return bind(eqn, operands, params | {"mesh": automatic(params["mesh"])})
            asked = params.get("out_sharding")
            for key in {"sharding", "out_sharding"} & params.keys():
                params[key] = params[key] if name == "sharding_constraint" else None
            results = super().step(eqn.replace(params=params), operands)
            return results if asked is None else [_constrained(x, asked) for x in results]

    def constant(self, value: Array) -> Array:
        if not isinstance(value, jax.Array) or not is_explicit(jax.typeof(value).sharding.mesh):
            return value
        with compat.top_level(), compat.no_mesh():
            return jax.device_put(value, self.parameter(value.sharding))

    def parameter(self, value: Any) -> Any:
        if isinstance(value, Mesh | AbstractMesh):
            return automatic(value)
        if isinstance(value, jax.NamedSharding):
            return value.update(mesh=automatic(value.mesh))
        if isinstance(value, jax.core.ShapedArray) and not value.sharding.mesh.empty:
            return value.update(sharding=jax.NamedSharding(self._mesh, jax.P()))
        return super().parameter(value)


def untyped(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with its explicit axes left to XLA; itself, if it has none."""
    made = (v.aval for eqn in jaxpr.eqns for v in eqn.outvars)
    found = (a.sharding.mesh for a in (*jaxpr.in_avals, *made) if hasattr(a, "sharding"))
    mesh = next(filter(is_explicit, found), None)
    if mesh is None:
        return jaxpr
    with jax.sharding.use_abstract_mesh(automatic(mesh)):
        return _Untyped(mesh).parameter(jaxpr)


def _check(jaxpr: Jaxpr) -> None:
    for eqn in survey.equations(jaxpr):
        for out in eqn.outvars:
            sharding: Sharding = getattr(out.aval, "sharding", None)
            if sharding is None or not is_explicit(sharding.mesh):
                continue
            if sharding.spec.unreduced or sharding.spec.reduced or sharding.mesh.manual_axes:
                raise NeedsPlainJit(
                    f"{eqn.primitive.name} is unreduced, reduced or partly manual on explicit "
                    "mesh axes, which has no padded form.",
                    Suggestion("use a mesh whose axes are automatic."),
                )


@dataclasses.dataclass(frozen=True)
class OnMesh(Function):
    """A function whose arrays have shardings in their types. Trace it under `automatic(mesh)`.

    Attributes:
        mesh: The abstract mesh.
        context: That of `jax.set_mesh`, which may be empty.
        shardings: The one in each array's type. Arrays beyond them are replicated.
    """

    mesh: Any = None
    context: Any = None
    shardings: Sequence[Sharding] = ()

    @staticmethod
    def of(
        function: Function, mesh: AnyMesh, shardings: Sequence[Sharding], context: AnyMesh
    ) -> OnMesh:
        fields = {f.name: getattr(function, f.name) for f in dataclasses.fields(function)}
        signature = function.signature
        split = (pieces(spec_of(s), mesh.shape) for s in shardings[len(function.weights) :])
        # JAX must be able to tell that the mesh divides each axis whose type is sharded.
        dims = {
            name: dataclasses.replace(dim, multiple_of=math.lcm(dim.multiple_of, count))
            for name, count in shard_counts(signature, split).items()
            if not (dim := signature.dims[name]).sizes and count > 1
        }
        fields["signature"] = dataclasses.replace(signature, dims={**signature.dims, **dims})
        fields["stand_in"] = function.stand_in and OnMesh.of(
            function.stand_in, mesh, shardings, context
        )
        return OnMesh(**fields, mesh=mesh, context=context, shardings=shardings)

    def __call__(self, arrays: Sequence[Array]) -> tuple[Tree, list[Array]]:
        found = []

        def typed(*inputs: Array) -> list[Array]:
            tree, outputs = Function.__call__(self, inputs)
            found.append(tree)
            return outputs

        with jax.sharding.use_abstract_mesh(self.context):
            whole = jax.NamedSharding(self.mesh, jax.P())
            pairs = itertools.zip_longest(map(jax.typeof, arrays), self.shardings, fillvalue=whole)
            jaxpr = jax.make_jaxpr(typed)(*(aval.update(sharding=s) for aval, s in pairs))
        _check(jaxpr)
        outputs = _Untyped(self.mesh).run(jaxpr, arrays)
        specs = (aval.sharding.spec for aval in jaxpr.out_avals)
        shardings = (jax.NamedSharding(self.mesh, spec) for spec in specs)
        return found[-1], [*map(_constrained, outputs, shardings)]


def result_specs(jaxpr: Jaxpr) -> list[jax.P]:
    """The shardings that were in the results' types, given the trace of an `OnMesh`."""
    made = {eqn.outvars[0]: eqn for eqn in jaxpr.eqns if eqn.outvars}
    specs = (made[out].params["sharding"].spec for out in compat.open_jaxpr(jaxpr)[0].outvars)
    return [jax.P(*(None if axes is jax.P.UNCONSTRAINED else axes for axes in s)) for s in specs]


def typed(fn: Callable[..., list[Array]], mesh: Any, specs: Sequence[jax.P]) -> Callable[..., Any]:
    """`fn`, written for automatic axes, between arrays with explicit ones.

    A result gains padding where the mesh does not divide it. Any beyond `specs` is replicated.
    """

    def even(x: Array, spec: jax.P) -> Array:
        counts = pieces(spec_of(jax.NamedSharding(mesh, spec)), mesh.shape)
        shape = np.array(x.shape, int)
        shape[: len(counts)] += -shape[: len(counts)] % np.array(counts, int)
        return arrays.fit(x, shape.tolist())

    def evened(*inputs: Array) -> Any:
        outputs = fn(*inputs)
        return [*map(even, outputs, specs)], outputs[len(specs) :]

    def explicit(*inputs: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            call = jax.sharding.auto_axes(evened, out_sharding=([*specs], jax.P()))
            results, rest = call(*inputs)
        return [*results, *rest]

    explicit.__name__ = explicit.__qualname__ = fn.__name__
    return explicit
