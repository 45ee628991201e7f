"""JAX's tables of lowering rules, its helpers for writing one, and the code that ops lower to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.interpreters import mlir

from polyshape.lowering.compat.names import has, private
from polyshape.lowering.types import Array, IrModule, IrType, IrValue, LoweringContext


def _mlir(name: str) -> Any:
    return private(f"interpreters.mlir:{name}", f"jax.interpreters.mlir:{name}")


ir_context: Callable[[], Any] = _mlir("make_ir_context")
ir_type: Callable[..., IrType] = _mlir("aval_to_ir_type")
_merge_mlir_modules = _mlir("merge_mlir_modules")
_custom_call = private("interpreters.mlir:custom_call")
_sizes_as_tensor = private("interpreters.mlir:eval_dynamic_shape_as_tensor")
_TABLES = "interpreters.mlir:_lowerings", "interpreters.mlir:_platform_specific_lowerings"
_LOWERS_A_FUNCTION = mlir.lower_fun(tuple).__code__
_default_rules, _platform_rules = map(private, _TABLES)
geqrf: Callable[..., Any] = private("lax.linalg:geqrf")
geqp3: Callable[..., Any] = private("lax.linalg:geqp3")
_poisson = private("random.core:_poisson_impl_local")
_gamma = private("random.core:_gamma_impl_local", "random.core:_gamma_impl")
_ragged_dot = private("lax.lax:_ragged_dot_general_impl")
# Tells `jax.jit` that a primitive may lower to one that must know its devices.
needs_devices: Callable[[Any], None] = private(
    "dispatch:prim_requires_devices_during_lowering.add", otherwise=lambda _: None
)


def merge_module(ctx: LoweringContext, module: IrModule) -> str:
    """Moves a module's functions into the one being lowered; returns the new name of `main`."""
    target = ctx.module_context
    return str(_merge_mlir_modules(target.module, "program", module, target.symbol_table))


def lowerings(primitive: Any) -> dict[str, Any]:
    """A primitive's lowering rule for each platform that has its own, and for "default"."""
    tables = {"default": _default_rules, **_platform_rules} if has(*_TABLES) else {}
    found = {name: table[primitive] for name, table in tables.items() if primitive in table}
    return {name: getattr(entry, "rule", None) for name, entry in found.items()}


def lowered_function(rule: Any) -> Callable[..., Any] | None:
    """The function that `mlir.lower_fun` made a lowering rule of, if it made this one."""
    if isinstance(rule, functools.partial) and not rule.args:
        inner = lowered_function(rule.func)
        return None if inner is None else functools.partial(inner, **rule.keywords)
    code: Any = getattr(rule, "__code__", None)
    if code is not _LOWERS_A_FUNCTION or "fun" not in code.co_freevars:
        return None
    fn: Callable[..., Any] = rule.__closure__[code.co_freevars.index("fun")].cell_contents
    return fn


def call_with_sizes(
    ctx: LoweringContext, target: str, x: IrValue, sizes: Sequence[IrValue], config: str
) -> Any:
    """Lowers an op to a custom call that takes `x`, and a vector of sizes that may be symbolic."""
    vector = _sizes_as_tensor(ctx, tuple(sizes))
    result = ir_type(ctx.module_context, ctx.avals_out[0])
    call = _custom_call(target, result_types=[result], operands=[x, vector], backend_config=config)
    return call.results


def sampler(name: str, params: Mapping[str, Any]) -> Callable[..., Any]:
    """The JAX function that the primitive `random_gamma` or `random_poisson` lowers to."""
    if name == "random_poisson":
        return functools.partial(_poisson, dtype=params["dtype"])
    return functools.partial(_gamma, log_space=params["log_space"], use_vmap=True)


def dense_ragged_dot(
    lhs: Array, rhs: Array, group_sizes: Array, numbers: Any, **options: Any
) -> Array:
    """`lax.ragged_dot_general` as the plain ops that JAX lowers it to on a CPU."""
    known = ("precision", "preferred_element_type", "group_offset")
    return _ragged_dot(lhs, rhs, group_sizes, numbers, *map(options.get, known))
