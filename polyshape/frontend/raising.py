"""Raises a failed check from inside an outer JAX program, where its code is a tracer."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching

from polyshape.bucketing import arrays
from polyshape.ir.checks import Check, Raiser, raise_for
from polyshape.lowering import compat
from polyshape.lowering.types import Array


def checked(checks: Sequence[Check], code: Array, results: Sequence[Array]) -> list[Array]:
    """The results, which cannot be used without an error unless the code is 0."""
    return list(_checked_p.bind(code, *results, checks=tuple(checks)))


def _run(code: Array, *results: Array, checks: tuple[Check, ...]) -> Sequence[Array]:
    raise_for(checks, code)
    return results


def _lower(code: Array, *results: Array, checks: tuple[Check, ...]) -> list[Array]:
    """A callback in a branch, so an outer `ps.export` makes checks of it again."""

    def fail() -> Array:
        return jax.pure_callback(Raiser(checks), jax.ShapeDtypeStruct((), bool), code - 1)

    # XLA drops a callback on which nothing depends.
    passed = lax.cond(code == 0, lambda: np.True_, fail)
    return [
        x if x.dtype == jax.dtypes.float0 else lax.select(passed, x, arrays.zeros(x.shape, x.dtype))
        for x in results
    ]


def _batch(
    _: object, inputs: Sequence[Array], axes: Sequence[int | None], *, checks: tuple[Check, ...]
) -> tuple[list[Array], Sequence[int | None]]:
    """One code for all elements: a branch with a predicate for each would always be taken."""
    return checked(checks, inputs[0].max(initial=0), inputs[1:]), axes[1:]


_checked_p = core.Primitive("polyshape_checked")
_checked_p.multiple_results = True
_checked_p.def_impl(_run)
_checked_p.def_abstract_eval(lambda code, *results, checks: results)
compat.register_lowering(_checked_p, compat.lower_fun(_lower, multiple_results=True))
batching.fancy_primitive_batchers[_checked_p] = _batch
ad.primitive_jvps[_checked_p] = lambda inputs, tangents, *, checks: (
    checked(checks, inputs[0], inputs[1:]),
    tangents[1:],
)
