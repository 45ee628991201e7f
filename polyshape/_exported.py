"""`ps.from_exported`: a `jax.export` artifact as a model."""

from __future__ import annotations

import jax
import numpy as np
from jax import lax

from polyshape._model import Model
from polyshape.bucketing.arrays import is_differentiable
from polyshape.bucketing.extents import from_jax
from polyshape.bucketing.policies import exact
from polyshape.call_op import chosen, merged
from polyshape.inputs import trees
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.dim import Dim
from polyshape.inputs.options import Options
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.ir.layout import Layout
from polyshape.ir.module import Module
from polyshape.ir.package import Package, Partition
from polyshape.ir.program import Program
from polyshape.ir.sizes import Report, Variable
from polyshape.ir.variant import Variant
from polyshape.lowering import backend, compat, portable
from polyshape.lowering.dims import names, parse_condition
from polyshape.lowering.errors import ArtifactError, Suggestion
from polyshape.lowering.types import Array, Aval
from polyshape.runtime.arrays.placement import Placement
from polyshape.runtime.arrays.weights import Weights
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.executables.store import Store
from polyshape.runtime.method import Method
from polyshape.runtime.transformed.backward import Backward, Part, Pullback, runner_beside

_X64_DTYPES = ("int64", "uint64", "float64", "complex128")


def _spec(aval: Aval) -> ArraySpec:
    return ArraySpec(tuple(map(from_jax, aval.shape)), aval.dtype, aval.weak_type)


def from_exported(exported: jax.export.Exported | bytes | bytearray) -> Model:
    """Serves a `jax.export` artifact, or its serialised bytes, by refinement.

    The artifact has no jaxpr to mask, so each dimension is "exact": one compile per size. If it has
    a gradient, as after `serialize(vjp_order=1)`, so has the model.
    """
    if isinstance(exported, bytes | bytearray | memoryview):
        try:
            exported = jax.export.deserialize(bytearray(exported))
        except Exception as error:  # JAX checks nothing, so bad bytes may raise anything.
            raise ArtifactError(
                f"The bytes are not a jax.export artifact that this JAX can read: {error!r}",
                Suggestion(
                    "pass the result of Exported.serialize(), or use ps.load for a polyshape file."
                ),
            ) from error
    if not isinstance(exported, jax.export.Exported):
        raise ArtifactError(
            f"Expected a jax.export.Exported or its bytes; got a {type(exported).__name__}."
        )
    package = _package(exported)
    runner = Runner(package, Placement(package), Store(Options()))

    def pullback(_: Part) -> Pullback:
        return Pullback(runner_beside(runner, _package(_vjp(exported))), ())

    has_gradient = exported.has_vjp() and exported.nr_devices == 1
    backward = Backward(pullback, is_whole=True) if has_gradient else None
    return Model(Method.of(runner, Weights(), backward))


def _vjp(exported: jax.export.Exported) -> jax.export.Exported:
    """From the arguments and the float results' cotangents, to those of the float arguments."""
    vjp, count = exported.vjp(), len(exported.in_avals)
    taken, made = (
        [is_differentiable(a.dtype) for a in x] for x in (exported.in_avals, exported.out_avals)
    )

    def pulled(*given: Array) -> list[Array]:
        blank = [
            lax.full(aval.shape, np.zeros((), jax.dtypes.float0)) for aval in exported.out_avals
        ]
        return chosen(taken, vjp.call(*given[:count], *merged(made, given[count:], blank)))

    types = (*exported.in_avals, *chosen(made, exported.out_avals))
    checks = exported.disabled_safety_checks
    again = jax.export.export(jax.jit(pulled), platforms=exported.platforms, disabled_checks=checks)
    with backend.precision(_is_x64(exported)):
        return again(*(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in types))


def _is_x64(exported: jax.export.Exported) -> bool:
    return any(str(a.dtype) in _X64_DTYPES for a in (*exported.in_avals, *exported.out_avals))


def _package(exported: jax.export.Exported) -> Package:
    args, kwargs = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    parameters = Parameters((), empty_defaults={})
    call = parameters.describe((args, kwargs))
    inputs, outputs = [*map(_spec, exported.in_avals)], [*map(_spec, exported.out_avals)]
    arrays = dict(zip((path for path, _ in call.leaves()), inputs, strict=True))
    dims = {
        name: Dim(name) for spec in inputs for size in spec.shape for name in sorted(names(size))
    }
    # Serialised bytes keep constraints only as assertions, which refinement checks.
    constraints = tuple(
        condition
        for condition in map(parse_condition, compat.constraints_of(exported.in_avals))
        if condition.names <= dims.keys()
    )
    variables = {name: Variable(name, 1, 0, dim.low, dim.high) for name, dim in dims.items()}
    layout = Layout((), (), tuple(inputs), tuple(outputs))
    module = Module(
        portable.oldest(bytes(exported.mlir_module_serialized)),
        tuple(exported.platforms),
        layout,
        {name: (dim.low, dim.high) for name, dim in dims.items()},
        kept=tuple(exported.module_kept_var_idx),
        devices=exported.nr_devices,
    ).with_custom_calls()
    program = Program(module, layout)
    result, _ = trees.split(jax.tree.unflatten(exported.out_tree, exported.out_avals))
    report = Report("exact", "a jax.export artifact has no jaxpr to mask")
    variant = Variant(
        (),
        variables,
        result,
        outputs,
        reports=dict.fromkeys(dims, report),
        programs={"exact": [program]},
    )
    return Package(
        name=exported.fun_name,
        parameters=parameters,
        call=call,
        positional=len(args),
        signature=Signature(arrays, dims, constraints),
        policies=dict.fromkeys(dims, exact()),
        variants=[variant],
        x64=_is_x64(exported),
        weak_matters=[False] * len(inputs),
        partition=Partition({"devices": module.devices}, (), [()] * len(inputs))
        if module.devices > 1
        else None,
    )
