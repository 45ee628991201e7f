"""Hands StableHLO to XLA.

A module is spliced into a JAX program by a primitive of our own, so that the result is an
ordinary `jax.stages.Compiled`, with JAX's fast dispatch, donation and compilation cache.
"""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from polyshape.lowering import compat
from polyshape.lowering.types import Array, Device, IrModule, IrType, IrValue, LoweringContext

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

_call_p = core.Primitive("polyshape_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, results, **__: results)


def _cast(value: IrValue, kind: IrType) -> IrValue:
    """Between a static and a dynamic type."""
    return value if value.type == kind else stablehlo.convert(kind, value)


def _lower_call(
    name: str,
    ctx: LoweringContext,
    *args: IrValue,
    source: Any,
    indexed: Sequence[str],
    results: Any,
) -> Any:
    module = ir.Module.parse(source(name))
    signature = ir.SymbolTable(module.operation)["main"].type  # type: ignore[attr-defined]
    callee = ir.FlatSymbolRefAttr.get(compat.merge_module(ctx, module))
    operands = list(args)
    if indexed:
        kind: IrType = signature.inputs[0]
        index = ir.IntegerAttr.get(kind.element_type, indexed.index(name))
        operands.insert(0, stablehlo.constant(ir.DenseElementsAttr.get_splat(kind, index)))
    # Ordered effects come first, as tokens. Nothing outside the module is ordered against them.
    tokens = [stablehlo.create_token() for _ in range(len(signature.inputs) - len(operands))]
    op = func.CallOp(signature.results, callee, [*map(_cast, tokens + operands, signature.inputs)])
    kinds = (compat.ir_type(ctx.module_context, aval) for aval in results)
    return [*map(_cast, list(op.results)[len(tokens) :], kinds)]


for _name in PLATFORMS:
    compat.register_lowering(_call_p, functools.partial(_lower_call, _name), platform=_name)


def bytecode(module: IrModule) -> bytes:
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return stream.getvalue()


def call(
    source: Callable[[str], bytes],
    args: Sequence[Array],
    results: Sequence[jax.ShapeDtypeStruct],
    indexed: Sequence[str] = (),
) -> list[Array]:
    """Calls a module's `main`, under a JAX trace.

    Args:
        source: Gives the module's bytecode for a platform.
        args: What `main` takes.
        results: What it returns.
        indexed: The platforms that `main`'s leading argument chooses between, if it has one.
    """
    avals = tuple(jax.core.ShapedArray(r.shape, r.dtype, r.weak_type) for r in results)
    return list(_call_p.bind(*args, source=source, indexed=tuple(indexed), results=avals))


def compile_function(
    fn: Callable[..., list[Array]],
    arguments: Sequence[jax.ShapeDtypeStruct],
    results: Sequence[jax.ShapeDtypeStruct],
    donated: Sequence[int] = (),
) -> jax.stages.Compiled:
    """Compiles for the devices of the arguments' shardings, or else for the default one."""
    compat.initialize_kernels()
    jitted = jax.jit(
        fn,
        keep_unused=True,
        donate_argnums=tuple(donated),
        out_shardings=[result.sharding for result in results],
    )
    with compat.no_mesh():
        return compile_lowered(jitted.lower(*arguments))


def compile_lowered(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """With no GPU to tune on, XLA may guess tiles that Triton cannot use. Then cuBLAS stands in."""
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "Couldn't find output tile sizes" not in str(error):
            raise
    return lowered.compile({"xla_gpu_enable_triton_gemm": False})


def precision(x64: bool) -> contextlib.AbstractContextManager[object]:
    """Puts JAX in or out of x64 mode."""
    return contextlib.nullcontext() if x64 == compat.x64_mode.value else jax.enable_x64(x64)


def run(executable: Callable[..., list[Array]], *args: Array) -> list[Array]:
    """Runs whatever JAX's debugging modes say: there is no Python to step through, and a NaN in
    the padding is no fault.
    """
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return executable(*args)


def missing_kernels(targets: Sequence[str], device: Device) -> list[str]:
    """The custom-call targets that are known not to be registered. Only the CPU can be asked."""
    if not targets or device.platform != "cpu":
        return []
    compat.initialize_kernels()
    registered = compat.custom_call_targets("cpu")
    if registered is None:
        return []
    # XLA's compiler itself rewrites `Sharding`, `ApproxTopK`, `xla.sdy.*` and the like.
    built_in = {t for t in targets if "." in t or t[:1].isupper() or t.startswith("annotate_")}
    return sorted(set(targets) - set(registered) - built_in)


def platform_of(device: Device) -> str:
    """A device's platform, as `jax.export` names it."""
    if device.platform == "gpu" and not compat.can_run(device):
        return "cuda"  # JAX asks the back ends that are here. Only CUDA's plugin makes such a one.
    return compat.canonical_platform(device.platform)


def platform() -> str:
    """The default back end, as `jax.export` names it."""
    return str(jax.export.default_export_platform())
