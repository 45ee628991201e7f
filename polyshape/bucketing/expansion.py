"""Replaces a primitive that has no mask rule by the JAX code that it lowers to.

That code is what `jax.jit` runs. A primitive's `impl` is only for eager calls, may be NumPy, and
need not agree with it, so it is never used.

This is the last step of tracing. So what the code asks about sizes becomes a guard, as in the
user's own code, and every pass sees its ops: its callbacks, its loops and its constants. The result
must not be differentiated, since the primitives' own derivative rules are gone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.extend import core, source_info_util

from polyshape.bucketing import custom
from polyshape.bucketing.rewriting import Rewriter
from polyshape.bucketing.rules import FALLBACKS, decompositions
from polyshape.bucketing.site import RULES
from polyshape.lowering import compat, fourier
from polyshape.lowering.types import Array, Equation, Extent, Jaxpr

# The code for an op, by the name of a platform or "default".
Functions: TypeAlias = dict[str, Callable[..., Any]]
# These get other code for symbolic sizes than for ints.
BY_SIZES = ("fft", "qr", "polyshape_vmap")


def expanded(jaxpr: Jaxpr, leaving: Collection[str] = ()) -> Jaxpr:
    """The jaxpr with a call in place of each such primitive; itself, if it has none."""
    return _Expander(leaving).jaxpr(jaxpr)


class _Expander(Rewriter):
    def __init__(self, leaving: Collection[str]) -> None:
        super().__init__()
        self._leaving = leaving

    def equation(self, eqn: Equation) -> Equation:
        name = eqn.primitive.name
        if name in FALLBACKS or name in self._leaving or custom.rule_for(eqn):
            return eqn
        # JAX cannot lower these two with symbolic sizes.
        if name == "fft" and _is_symbolic(eqn.params["fft_lengths"]):
            return eqn.replace(primitive=fourier.fft_p)
        if name == "qr" and _is_symbolic(sides := eqn.invars[0].aval.shape[-2:]) and 0 not in sides:
            return self._call(eqn, {"default": decompositions.factor_qr})
        if name == "svd":
            decompositions.ask_which_side_is_longer(eqn)
        if name not in RULES:
            return self._call(eqn, _functions(eqn.primitive))
        return super().equation(eqn)

    def _call(self, eqn: Equation, functions: Functions) -> Equation:
        body = _body(eqn, functions)
        if body is None:
            return eqn
        call = core.primitives.closed_call_p
        return eqn.replace(primitive=call, params={"call_jaxpr": self.jaxpr(body)})


def _is_symbolic(shape: Iterable[Extent]) -> bool:
    return any(map(jax.export.is_symbolic_dim, shape))


def _functions(primitive: core.Primitive) -> Functions:
    """The code for each platform. Empty if some platform lowers to anything else."""
    rules = compat.lowerings(primitive)
    found = {name: fn for name, r in rules.items() if (fn := compat.lowered_function(r))}
    # JAX's own sparse kernels are faster forms of the default code, with the same results.
    if getattr(found.get("default"), "__module__", "").startswith("jax.experimental.sparse."):
        return {"default": found["default"]}
    return found if len(found) == len(rules) else {}


def _body(eqn: Equation, functions: Functions) -> Jaxpr | None:
    """The jaxpr that an equation lowers to, if there is one with the equation's type."""
    taken, made = ([v.aval for v in side] for side in (eqn.invars, eqn.outvars))
    if not functions or not all(isinstance(a, jax.core.ShapedArray) for a in (*taken, *made)):
        return None

    def run(fn: Callable[..., Any], *args: Array) -> list[Array]:
        results = jax.tree.leaves(fn(*args, **eqn.params))
        if len(results) != len(made):
            return results
        return [compat.with_weak_type(x, a.weak_type) for x, a in zip(results, made, strict=True)]

    def lowered(*args: Array) -> Any:
        branches = {name: functools.partial(run, fn) for name, fn in functions.items()}
        if branches.keys() == {"default"}:
            return branches["default"](*args)
        return lax.platform_dependent(*args, **branches)

    with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
        body = compat.plain_jaxpr(jax.jit(lowered).trace(*taken))
    promised, given = ([(a.shape, a.dtype) for a in avals] for avals in (made, body.out_avals))
    return body if given == promised and body.effects == eqn.effects else None
