"""Hands static StableHLO to XLA.

The module is spliced into a JAX program by a primitive of our own, so that the result is an
ordinary `jax.stages.Compiled`, with JAX's fast dispatch, donation and compilation cache.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from polyshape.lowering import compat

_call_p = core.Primitive("polyshape_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, bytecode, results: results)


def _lower_call(ctx: Any, *args: Any, bytecode: bytes, results: Any) -> Any:
    module = ir.Module.parse(bytecode)
    signature = ir.SymbolTable(module.operation)["main"].type  # type: ignore[attr-defined]
    name = compat.merge_module(ctx, module)
    # Ordered effects come first, as tokens. Nothing outside the module is ordered against them.
    tokens = [stablehlo.create_token() for _ in range(len(signature.inputs) - len(args))]
    call = func.CallOp(signature.results, ir.FlatSymbolRefAttr.get(name), [*tokens, *args])
    return list(call.results)[len(tokens) :]


compat.register_lowering(_call_p, _lower_call)


def compile_module(
    module: Any,
    arguments: Sequence[jax.ShapeDtypeStruct],
    results: Sequence[jax.ShapeDtypeStruct],
    *,
    kept: Sequence[int] | None = None,
    donated: Sequence[int] = (),
    devices: int = 1,
) -> jax.stages.Compiled:
    """Compiles a static module for the default back end.

    Args:
        module: The `ir.Module`.
        arguments: What the executable takes.
        results: What `main` returns.
        kept: The arguments that `main` takes, if not all.
        donated: Arguments whose buffers the executable may reuse.
        devices: How many devices the module is partitioned over.
    """
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    avals = tuple(jax.core.ShapedArray(r.shape, r.dtype, r.weak_type) for r in results)

    def polyshape(*args: Any) -> Any:
        used = args if kept is None else [args[i] for i in kept]
        return _call_p.bind(*used, bytecode=stream.getvalue(), results=avals)

    options: dict[str, Any] = {}
    if devices > 1:
        mesh = jax.sharding.Mesh(jax.devices()[:devices], "devices")
        options["in_shardings"] = jax.NamedSharding(mesh, jax.P())
    compat.initialize_kernels()
    jitted = jax.jit(polyshape, keep_unused=True, donate_argnums=tuple(donated), **options)
    return jitted.lower(*arguments).compile()


def platform() -> str:
    """The default back end, as `jax.export` names it."""
    return str(jax.export.default_export_platform())


def capabilities() -> dict[str, dict[str, Any]]:
    """What each platform supports.

    Returns:
        Per platform: `available` (a device is present), `dynamic_shapes` (polyshape serves
        variable shapes on it), `native_dynamic_shapes` (XLA itself takes dynamic inputs, which
        it does nowhere), and `dim_dtype`.
    """

    def available(name: str) -> bool:
        try:
            return bool(jax.devices(name))
        except RuntimeError:
            return False

    return {
        name: {
            "available": available(name),
            "dynamic_shapes": True,
            "native_dynamic_shapes": False,
            "dim_dtype": "int32",
        }
        for name in ("cpu", "cuda")
    }
