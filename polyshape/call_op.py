"""A call of a model or of a `ps.jit` function, as one op of JAX at its true shapes.

Differentiating it gives the call again, and a second op for its derivative, which is linear in the
tangents. JAX transposes that for a gradient. What runs each of them, padded, is left to a `Callee`:
a `ps.jit` function derives another function, and a model has its backward programs.
"""

from __future__ import annotations

import abc
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
from jax.extend import core
from jax.interpreters import ad, batching

from polyshape.lowering import compat
from polyshape.lowering.errors import NotSelective
from polyshape.lowering.types import Array, Aval, AxisData, Extent

Flags: TypeAlias = tuple[bool, ...]
# The size of each dimension. The mask transform looks for symbolic ones in an op's parameters.
Extents: TypeAlias = tuple[Extent, ...]
_T = TypeVar("_T")


def chosen(flags: Sequence[bool], items: Sequence[_T]) -> list[_T]:
    return [item for flag, item in zip(flags, items, strict=True) if flag]


def merged(flags: Sequence[bool], some: Sequence[_T], others: Sequence[_T]) -> list[_T]:
    """`others`, with one of `some` at each flag."""
    rest = iter(some)
    return [next(rest) if flag else other for flag, other in zip(flags, others, strict=True)]


class Derivative(abc.ABC):
    """That of one call. Both methods get the arrays that its forward pass has `held`."""

    @abc.abstractmethod
    def push(self, held: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        """From the nonzero tangents of the arrays to those of the results."""

    @abc.abstractmethod
    def pull(
        self, held: Sequence[Array], given: Flags, cotangents: Sequence[Array]
    ) -> list[Array | None]:
        """The reverse. Only the `given` results have a cotangent, and one at least does."""

    def selecting(self) -> Derivative:
        """One that holds one more array first: for each result, whether its cotangent counts."""
        raise NotSelective("The function calls the pullback of a ps.jit function.")


class Forward(NamedTuple):
    """The first half of a differentiated call. `moving` marks the results that have tangents."""

    results: list[Array]
    moving: Flags
    held: Sequence[Array]
    derivative: Derivative


class Callee(abc.ABC):
    """What the op calls."""

    @abc.abstractmethod
    def run(self, arrays: Sequence[Array], sizes: Extents) -> list[Array]:
        """The results for arrays that are no tracers."""

    @abc.abstractmethod
    def batched(
        self, arrays: Sequence[Array], sizes: Extents, axis: AxisData, axes: Sequence[int | None]
    ) -> tuple[list[Array], list[int | None]]:
        """The results under `vmap`, and the axis of each."""

    @abc.abstractmethod
    def forward(
        self, arrays: Sequence[Array], sizes: Extents, nonzero: Flags, is_vjp: bool
    ) -> Forward: ...

    def jvp(
        self, arrays: Sequence[Array], sizes: Extents, nonzero: Flags, tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        results, _, linear = _linearize(False, nonzero, *arrays, callee=self, sizes=sizes)
        return results, linear(tangents)


def zero_tangents(arrays: Sequence[Array]) -> list[Array]:
    return [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in arrays]


def _nonzero(tangents: Sequence[Array]) -> Flags:
    return tuple(type(x) is not ad.Zero for x in tangents)


def _linearize(
    is_vjp: bool, nonzero: Sequence[bool], *primals: Array, callee: Callee, sizes: Extents
) -> tuple[list[Array], Flags, Callable[[Sequence[Array]], list[Array]]]:
    # The backward pass reads the arguments again, when the caller may have reused a NumPy array.
    own = [x if isinstance(x, jax.Array) else copy.deepcopy(x) for x in primals]
    results, moving, held, derivative = callee.forward(own, sizes, tuple(nonzero), is_vjp)
    zeros = zero_tangents(results)
    types = tuple(zero.aval for zero in chosen(moving, zeros))

    def linear(tangents: Sequence[Array]) -> list[Array]:
        operands = *held, *chosen(nonzero, tangents)
        found = linear_p.bind(*operands, derivative=derivative, held=len(held), types=types)
        return merged(moving, found, zeros)

    return results, moving, linear


def _push(
    *operands: Array, derivative: Derivative, held: int, types: Sequence[Aval]
) -> list[Array]:
    return derivative.push(operands[:held], operands[held:])


def _transpose(
    cotangents: Sequence[Array],
    *operands: Array,
    derivative: Derivative,
    held: int,
    types: Sequence[Aval],
) -> list[Array | None]:
    given = _nonzero(cotangents)
    if not any(given):
        return [None] * len(operands)
    found = [*[None] * held, *derivative.pull(operands[:held], given, chosen(given, cotangents))]
    pairs = zip(found, operands, strict=True)
    return [x if ad.is_undefined_primal(operand) else None for x, operand in pairs]


def _batch_linear(
    _: object, operands: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[list[Array], Sequence[int | None]]:
    push, count = functools.partial(_push, **params), len(params["types"])
    if all(axis is None for axis in axes):
        return push(*operands), [None] * count
    return jax.vmap(push, tuple(axes))(*operands), [0] * count


def _jvp_linear(operands: Sequence[Array], tangents: Sequence[Array], **params: Any) -> Any:
    nonzero = _nonzero(tangents)

    def varying(*varied: Array) -> list[Array]:
        return _push(*merged(nonzero, varied, operands), **params)

    return jax.jvp(varying, chosen(nonzero, operands), chosen(nonzero, tangents))


# Only a model's call is ever part of a jaxpr, so `runtime/transformed/call.py` has those rules.
call_p = core.Primitive("polyshape_model")
call_p.multiple_results = True
call_p.def_impl(lambda *arrays, callee, sizes: callee.run(arrays, sizes))
batching.fancy_primitive_batchers[call_p] = lambda axis, arrays, axes, *, callee, sizes: (
    callee.batched(arrays, sizes, axis, tuple(axes))
)
ad.primitive_jvps[call_p] = lambda arrays, tangents, *, callee, sizes: callee.jvp(
    arrays, sizes, _nonzero(tangents), tangents
)
compat.register_linearization(call_p, _linearize)

linear_p = core.Primitive("polyshape_derivative")
linear_p.multiple_results = True
linear_p.def_impl(_push)
linear_p.def_abstract_eval(lambda *_, derivative, held, types: types)
compat.register_lowering(linear_p, compat.lower_fun(_push, multiple_results=True))
batching.fancy_primitive_batchers[linear_p] = _batch_linear
ad.primitive_jvps[linear_p] = _jvp_linear
ad.primitive_transposes[linear_p] = _transpose
