"""Reads `in_shardings`, `out_shardings` and the weights' own shardings into a `Partition`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from polyshape.bucketing import survey
from polyshape.frontend.function import Function
from polyshape.frontend.meshes import OnMesh, is_explicit
from polyshape.inputs import shardings
from polyshape.inputs.options import Options
from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.trees import label
from polyshape.ir.package import Package, Partition, pieces
from polyshape.ir.trace import Trace
from polyshape.ir.variant import spec_of
from polyshape.lowering import compat
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.lowering.types import Array, Mesh, Sharding


def automatic(mesh: Mesh) -> contextlib.AbstractContextManager[object]:
    """Makes `mesh` the context, with all its axes left to XLA.

    Explicit axes put shardings into JAX's types, which then demand sizes that the mesh divides.
    """
    if mesh is None:
        return contextlib.nullcontext()
    auto = jax.sharding.Mesh(mesh.devices, mesh.axis_names)
    if compat.is_tracing():
        return jax.sharding.use_abstract_mesh(auto.abstract_mesh)
    return jax.set_mesh(auto)


def context_mesh() -> Mesh:
    """The mesh of `jax.set_mesh`, or None. JAX does not tell during a trace."""
    mesh = None if compat.is_tracing() else jax.sharding.get_mesh()
    return None if mesh is None or mesh.empty else mesh


def explicit_mesh(given: Any) -> Mesh:
    """The mesh with explicit axes that is the context's, or that of some arrays or shardings."""
    leaves = (x if isinstance(x, jax.NamedSharding) else _own(x) for x in jax.tree.leaves(given))
    found = (context_mesh(), *(getattr(sharding, "mesh", None) for sharding in leaves))
    return next((m for m in found if isinstance(m, jax.sharding.Mesh) and is_explicit(m)), None)


def on_mesh(
    function: Function, mesh: Mesh, wrapped: Any, arrays: Sequence[Array], in_shardings: Any
) -> OnMesh:
    """The function, with the types that `jax.jit` would give its arguments on an explicit mesh."""
    abstract = mesh.abstract_mesh
    given = _inputs(function, wrapped, arrays, in_shardings)
    specs = (jax.P() if s is None else getattr(s, "spec", s) for s in given)
    return OnMesh.of(function, abstract, [jax.NamedSharding(abstract, s) for s in specs], abstract)


def _inputs(
    function: Function, wrapped: Any, arrays: Sequence[Array], in_shardings: Any
) -> list[Any]:
    """For each weight and argument, the sharding that was asked for, or its own, or None."""
    count = len(function.weights)
    given: list[Sharding] = [None] * len(arrays)
    if in_shardings is not None:
        positional = sum(node.kind != "static" for node in function.call.children)
        listed = isinstance(in_shardings, tuple | list)
        if function.params is not None and listed and len(in_shardings) == positional + 1:
            first, *in_shardings = in_shardings
            given[:count] = shardings.of_tree("in_shardings", first, function.params, count)
        given[count:] = shardings.of_arguments(in_shardings, function.call, wrapped[0])
    return [_own(x) if asked is None else asked for asked, x in zip(given, arrays, strict=True)]


def _own(x: Array) -> Sharding:
    """An array's sharding, if it spans devices."""
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return sharding if sharding is not None and sharding.num_devices > 1 else None


def _not_on_device(what: str) -> SpecError:
    return SpecError(
        f"A model keeps its arrays in device memory, but {what} is to be in the host's.",
        Suggestion("move it outside the function, or use ps.jit, which keeps memory kinds."),
    )


def _named(sharding: Sharding, what: str, array: ArraySpec) -> Sharding:
    if isinstance(sharding, jax.P):
        mesh = context_mesh()
        sharding = sharding if mesh is None else jax.NamedSharding(mesh, sharding)
    if not isinstance(sharding, jax.NamedSharding):
        raise SpecError(
            f"The sharding of {what} must be a NamedSharding; got {sharding!r}.",
            Suggestion("write jax.NamedSharding(mesh, jax.P(...))."),
        )
    if sharding.memory_kind not in (None, "device"):
        raise _not_on_device(what)
    counts = pieces(spec_of(sharding), sharding.mesh.shape)
    if len(counts) > len(array.shape):
        raise SpecError(f"The sharding {sharding.spec} has more axes than {what}, {array}.")
    for axis, (size, count) in enumerate(zip(array.shape, counts, strict=False)):
        if isinstance(size, int) and size % count:
            raise SpecError(
                f"Axis {axis} of {what} has the static size {size}, which {count} devices do not "
                "divide.",
                Suggestion("name that axis in dynamic_axes, or shard another."),
            )
    return sharding


def _meshes(traces: Sequence[Trace]) -> Iterator[Mesh]:
    """Those that the function's own ops name."""
    for eqn in (eqn for trace in traces for eqn in survey.equations(trace.jaxpr)):
        for value in jax.tree.leaves(eqn.params):
            mesh = value.mesh if isinstance(value, jax.NamedSharding) else value
            if isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh):
                yield mesh


def partition(
    function: Function,
    wrapped: tuple[Any, Any],
    arrays: Sequence[Array],
    package: Package,
    traces: Sequence[Trace],
    options: Options,
) -> tuple[Package, Mesh]:
    """The package with its partition and its results' shardings, and the mesh, if there is one.

    `wrapped` is the example call, and `arrays` the weights followed by its arrays.
    """
    spaces = {aval.memory_space for trace in traces for aval in trace.jaxpr.out_avals}
    if jax.memory.Space.Host in spaces:
        raise _not_on_device("a result")
    count = len(function.weights)
    given = _inputs(function, wrapped, arrays, options.jit_options.get("in_shardings"))
    out_shardings = options.jit_options.get("out_shardings")
    labels = [*("params" for _ in function.weights), *map(label, function.signature.arrays)]
    found = []

    def read(sharding: Sharding, what: str, array: ArraySpec) -> Any:
        if sharding is None:
            return None
        found.append(_named(sharding, what, array))
        return spec_of(found[-1])

    inputs = [
        read(sharding, what, array) or ()
        for sharding, what, array in zip(given, labels, function.specs, strict=True)
    ]
    variants = []
    for variant in package.variants:
        results = []
        if out_shardings is not None:
            outputs = variant.outputs
            asked = shardings.of_tree("out_shardings", out_shardings, variant.result, len(outputs))
            results = [read(s, "a result", a) for s, a in zip(asked, outputs, strict=True)]
        # `map` runs a sharded model's requests one by one.
        alone = variant.with_programs("batched").with_programs("joined").with_programs("stepping")
        variants.append(dataclasses.replace(alone, shardings=results, rows=None))

    def split_over(axes: Mapping[str, int]) -> Package:
        layout = Partition(dict(axes), inputs[:count], inputs[count:])
        return dataclasses.replace(package, variants=variants, partition=layout)

    devices = max(module.devices for module in package.modules())
    if not found and devices > 1:
        found = [jax.NamedSharding(m, jax.P()) for m in _meshes(traces) if m.size == devices][:1]
    if not found:
        return split_over({"devices": devices}) if devices > 1 else package, None
    mesh = found[0].mesh
    others = [dict(s.mesh.shape) for s in found if s.mesh.shape_tuple != mesh.shape_tuple]
    if others or devices not in (1, mesh.size):
        other = f"the mesh {others[0]}" if others else f"{devices} devices inside the function"
        raise SpecError(
            f"A model has one mesh, but the shardings use {dict(mesh.shape)} and {other}.",
            Suggestion("put all of them on one mesh."),
        )
    if not all(isinstance(name, str) for name in mesh.axis_names):
        raise SpecError(f"Mesh axes must be named by strings; got {mesh.axis_names}.")
    concrete = mesh if isinstance(mesh, jax.sharding.Mesh) else None
    return split_over(mesh.shape), concrete
