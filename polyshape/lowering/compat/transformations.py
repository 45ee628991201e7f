"""Which transformations the caller runs under, and rules for them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad

from polyshape.lowering.compat.names import Feature, has, private
from polyshape.lowering.types import Array, AxisData

with jax.core.eval_context():
    _EVAL_TRACE = core.find_top_trace(())


def _has_no_trace() -> bool:
    return core.find_top_trace(()) in (_EVAL_TRACE, None)


_needed = functools.partial(private, needed_for=Feature.PADDED_TRANSFORMS)
_trace_state_clean = private("core:trace_state_clean", otherwise=_has_no_trace)
_trace_ctx = _needed(
    "core:trace_ctx",
    check=lambda x: all(hasattr(x, n) for n in ("trace", "axis_env", "set_trace", "set_axis_env")),
)
_top_axis_env = _needed("core:top_axis_env")
_no_axis_name = _needed("core:no_axis_name")
_BatchTrace = _needed(
    "interpreters.batching:BatchTrace", check=lambda cls: hasattr(cls, "to_batch_info")
)
_EAGER_TRACES = (
    _BatchTrace,
    *(
        _needed(f"interpreters.ad:{name}", check=lambda c: hasattr(c, "to_primal_tangent_pair"))
        for name in ("JVPTrace", "LinearizeTrace")
    ),
)
_linearizations = _needed("interpreters.ad:primitive_linearizations", otherwise={})
# Newer versions have a second kind of residual, and a list of primitives beside it.
_RESIDUALS = 1 + bool(
    private("interpreters.ad:linearize_on_zero_tangents", otherwise=False)
    or jax.__version_info__ >= (0, 12)
)
_HAS_CONTEXT = has("core:trace_ctx", "core:top_axis_env")
_ALLOWED_EFFECTS = [
    private(f"effects:{where}_allowed_effects.add_type", otherwise=lambda _: None)
    for where in ("control_flow", "remat", "custom_derivatives")
]


def is_tracing() -> bool:
    """Whether the caller runs under `jit`, `grad`, `vmap` or another transformation."""
    return not _trace_state_clean()


def is_eager() -> bool:
    """Whether an op that is bound now runs now: only `grad`, `jvp` and `vmap` lie in between."""
    trace: Any = _trace_ctx.trace if _HAS_CONTEXT else core.find_top_trace(())
    while isinstance(trace, _EAGER_TRACES):
        trace = getattr(trace, "parent_trace", None)
    return trace is _EVAL_TRACE


@contextlib.contextmanager
def top_level() -> Iterator[None]:
    """Suspends the transformations around the caller, and the axes that they have named."""
    if not _HAS_CONTEXT:
        with jax.core.eval_context():
            yield
        return
    trace, axes = _trace_ctx.trace, _trace_ctx.axis_env
    _trace_ctx.set_trace(_EVAL_TRACE)
    _trace_ctx.set_axis_env(_top_axis_env)
    try:
        yield
    finally:
        _trace_ctx.set_trace(trace)
        _trace_ctx.set_axis_env(axes)


def is_transformed(x: Array) -> bool:
    """Whether `x` has a tangent under the innermost `jvp` or `vjp`, or lanes under `vmap`."""
    trace = _trace_ctx.trace
    if isinstance(trace, _BatchTrace):
        return trace.to_batch_info(x)[1] is not None
    return type(trace.to_primal_tangent_pair(x)[1]) is not ad.Zero


def axis_name(axis: AxisData) -> Hashable:
    """The `axis_name` of the `vmap` that a batching rule is called for, or None."""
    return None if axis.name is _no_axis_name else axis.name


def register_linearization(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(is_vjp, nonzero, *primals, **params)` returns the results, which of them have
    tangents, and a function from the operands' tangents to theirs."""

    def adapted(*args: Any, **params: Any) -> Any:
        results, nonzero, linear = rule(*args, **params)
        return results, nonzero, *[None] * _RESIDUALS, lambda *given: linear(given[_RESIDUALS:])

    _linearizations[primitive] = adapted


def allow_everywhere(effect: type) -> None:
    """Lets an effect appear under control flow, `remat` and custom derivatives."""
    for allow in _ALLOWED_EFFECTS:
        allow(effect)
