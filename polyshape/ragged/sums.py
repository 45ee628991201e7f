"""A shared array's gradient is a sum over the examples. This finds it without making its terms.

The sum moves up through linear ops, to the one that joins an example's cotangent with its values.
That op is the transpose of one that uses a shared array, such as a product with a weight. So the
sum is the transpose of that use, run on the whole batch: one product over all rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

from polyshape.bucketing import arrays, survey
from polyshape.frontend.replay import bind
from polyshape.lowering import compat
from polyshape.lowering.types import Array, Equation, Jaxpr
from polyshape.ragged.frame import Frame
from polyshape.ragged.values import Form, Value

Run: TypeAlias = Callable[[Frame, Jaxpr, Sequence[Value]], list[Value]]
# Linear in all their floats together.
_LINEAR = """
    add add_any sub neg copy transpose reshape squeeze broadcast_in_dim reduce_sum slice pad rev
    concatenate split stack unstack tile convert_element_type real imag complex conj cumsum fft name
    sharding_constraint gather dynamic_slice dynamic_update_slice scatter-add scatter-sub select_n
""".split()
# Linear in any one of these operands.
_IN_ONE = {
    **dict.fromkeys(("mul", *survey.PRODUCTS), (0, 1)),
    "div": (0,),
    "triangular_solve": (1,),
}
# For the transposes of the usual uses of a weight, the operand that is the cotangent.
_COTANGENT = {
    **dict.fromkeys(survey.PRODUCTS, 1),
    "scatter-add": 2,
    "dynamic_update_slice": 1,
    "reduce_sum": 0,
    "pad": 0,
}


def attach(run: Run, eqn: Equation, operands: Sequence[Value], results: Sequence[Value]) -> None:
    """Tells an equation's results how to sum themselves, if there is a better way than by lanes."""
    if not all(arrays.is_differentiable(y.dtype) and not y.axes for y in results):
        return
    name = eqn.primitive.name
    linear = _linear_operands(eqn, operands)
    if linear:

        @functools.cache
        def sums() -> Sequence[Array]:
            summed = [
                x.held(Form.SUMMED) if i in linear else x.data for i, x in enumerate(operands)
            ]
            return bind(eqn, summed, eqn.params)

        for i, y in enumerate(results):
            y.summing = lambda i=i: sums()[i]  # type: ignore[misc]
    elif name in _COTANGENT and _is_transpose(eqn, operands, results[0]):
        results[0].summing = functools.partial(_by_transposing, run, eqn, operands, results[0])


def _is_transpose(eqn: Equation, operands: Sequence[Value], result: Value) -> bool:
    """Whether one of these ops is linear in its cotangent, over one kind of number."""
    name = eqn.primitive.name
    kinds = {x.dtype.kind == "c" for x in (*operands, result) if arrays.is_differentiable(x.dtype)}
    background = {"pad": operands[-1], "dynamic_update_slice": operands[0]}.get(name)
    is_float = arrays.is_differentiable(operands[_COTANGENT[name]].dtype)
    return is_float and len(kinds) == 1 and (background is None or background.is_zero)


def _linear_operands(eqn: Equation, operands: Sequence[Value]) -> list[int]:
    """Those in which the op is linear, if all else about it is the same in every example."""
    name = eqn.primitive.name
    if any(x.axes for x in operands) or compat.DimExpr in map(type, survey.leaves(eqn.params)):
        return []
    varying = [i for i, x in enumerate(operands) if not x.is_shared]
    floats = [i for i, x in enumerate(operands) if arrays.is_differentiable(x.dtype)]
    if name in _IN_ONE:
        return varying if len(varying) == 1 and varying[0] in {*_IN_ONE[name]} & {*floats} else []
    fills = name == "gather" and eqn.params["fill_value"] not in (None, 0)
    return floats if name in _LINEAR and {*varying} <= {*floats} and not fills else []


def _by_transposing(run: Run, eqn: Equation, operands: Sequence[Value], result: Value) -> Array:
    frame, at = result.frame.within(), _COTANGENT[eqn.primitive.name]
    is_scatter = eqn.primitive.name == "scatter-add"

    def use(weight: Array, *given: Array) -> list[Array]:
        def linear(cotangent: Array) -> Array:
            inputs = [cotangent if i == at else x for i, x in enumerate(given)]
            if is_scatter:
                inputs[0] = jnp.zeros_like(given[0])
            return bind(eqn, inputs, eqn.params)[0]

        return list(jax.vjp(linear, given[at])[1](weight))

    forward = jax.make_jaxpr(use)(*(v.aval for v in (*eqn.outvars, *eqn.invars)))
    # Garbage must not meet the zeros in the cotangent's padding.
    cleaned = [Value(frame, x.shape, x.form, x.cleaned(x.form)) for x in operands]
    forms = []

    def on_the_batch(weight: Array) -> Array:
        (used,) = run(frame, forward, [Value(frame, result.shape, Form.SHARED, weight), *cleaned])
        forms.append(Form.PACKED if used.form is Form.PACKED else Form.LANES)
        return used.held(forms[-1])

    used, pullback = jax.vjp(on_the_batch, arrays.zeros(result.shape, result.dtype))
    (total,) = pullback(arrays.fit(operands[at].cleaned(forms[-1]), used.shape))
    return total + operands[0].held(Form.SUMMED) if is_scatter else total
