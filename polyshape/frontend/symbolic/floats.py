"""Float arithmetic on sizes, as in `0.3 * n`, in double precision.

Under `jax.jit` a size is a Python int, so such arithmetic is Python's, and only its result is
rounded to float32. JAX would round each step for a symbolic size, and `ceil(0.6 * n)` would be 16
at 25. Here each result is a tracer that remembers its formula, and one op computes all of it.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching

from polyshape.bucketing.extents import ON_ARRAYS, from_jax
from polyshape.frontend.symbolic import observer
from polyshape.lowering import compat
from polyshape.lowering.dims import fold, names

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
# A loop that keeps extending one formula goes on in float32 past this many steps.
_MAX_STEPS = 64


@dataclasses.dataclass(frozen=True)
class Formula:
    """`text` identifies it; `compute` takes its variables' values. A NumPy float is not `weak`."""

    text: str
    compute: Callable[[Mapping[str, Any]], Any] = dataclasses.field(compare=False)
    variables: frozenset[str] = frozenset()
    weak: bool = True
    steps: int = 0

    def __repr__(self) -> str:
        return self.text


_formulas: dict[int, Formula] = {}  # By the id of the tracer that holds the rounded value.

_size_float_p = core.Primitive("size_float")
batching.defbroadcasting(_size_float_p)


def _result(*sizes: Any, formula: Formula) -> Any:
    widest = max(sizes, key=lambda aval: aval.ndim)
    return widest.update(dtype=np.dtype(np.float32), weak_type=formula.weak)


def _compute(*sizes: Any, formula: Formula) -> Any:
    with jax.enable_x64(True):
        wide = (jnp.asarray(size).astype(np.int64) for size in sizes)
        value = formula.compute(dict(zip(sorted(formula.variables), wide, strict=True)))
        return value.astype(np.float32)


_size_float_p.def_abstract_eval(_result)
_size_float_p.def_impl(_compute)
compat.register_lowering(_size_float_p, compat.lower_fun(_compute, multiple_results=False))


def _read(x: Any, watching: observer.Observer) -> Formula | None:
    if isinstance(x, compat.DimExpr):
        if x.scope is not watching.scope or not names(from_jax(x)) <= watching.dims.keys():
            return None
        size = from_jax(x)

        def compute(values: Mapping[str, Any]) -> Any:
            return fold(size, values, lambda op, *a: ON_ARRAYS[op](*a)).astype(np.float64)

        return Formula(f"({size})", compute, frozenset(names(size)))
    if type(x) in (int, float, np.float64, np.int64):
        return Formula(repr(x), lambda _: float(x), weak=not isinstance(x, np.generic))
    found = _formulas.get(id(x))
    return found if found and found.variables <= watching.dims.keys() else None


def _opaque(operand: Formula, values: Mapping[str, Any]) -> Any:
    """An operand's value, hidden so that XLA rounds as Python does.

    The barrier stops `n / 49` becoming `n * (1 / 49)`. Subtracting a zero that is known only at run
    time keeps `0.1 * n - 3` from becoming one fused multiply-add.
    """
    barrier: Any = jax.lax.optimization_barrier
    zero = (next(iter(values.values())) < 0).astype(np.float64)
    return barrier(operand.compute(values) - zero)


def _is_integer(x: Any) -> bool:
    return isinstance(x, int | np.integer | compat.DimExpr)


def _apply(name: str, operands: tuple[Any, ...]) -> Any:
    """The op's result, or None if it is not float arithmetic on sizes and plain numbers."""
    fractional = name == "truediv" or (
        name == "pow" and type(operands[1]) is int and operands[1] < 0
    )
    watching = observer.current.get()
    if watching is None or (not fractional and all(map(_is_integer, operands))):
        return None
    parts = [part for x in operands if (part := _read(x, watching))]
    variables = frozenset().union(*(part.variables for part in parts))
    steps = 1 + sum(part.steps for part in parts)
    if len(parts) < len(operands) or not variables or steps > _MAX_STEPS or compat.x64_mode.value:
        return None
    formula = Formula(
        f"{name}({', '.join(part.text for part in parts)})",
        lambda values: getattr(operator, name)(*(_opaque(part, values) for part in parts)),
        variables,
        all(part.weak for part in parts),
        steps,
    )
    sizes = (jnp.asarray(watching.dims[variable]) for variable in sorted(variables))
    result = _size_float_p.bind(*sizes, formula=formula)
    _formulas[id(result)] = formula
    weakref.finalize(result, _formulas.pop, id(result), None)
    return result


def _hooked(original: Callable[..., Any], name: str, step: int) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*operands: Any) -> Any:
        relevant = isinstance(operands[0], compat.DimExpr) or id(operands[0]) in _formulas
        result = _apply(name, operands[::step]) if relevant and len(operands) <= 2 else None
        return original(*operands) if result is None else result

    return method


def hooks(cls: type, replaced: Mapping[str, Any]) -> dict[str, Any]:
    """Replacements for the operators of sizes or of tracers, on top of those in `replaced`."""
    methods = [(f"__{name}__", name, 1) for name in (*_BINARY, "neg")]
    methods += [(f"__r{name}__", name, -1) for name in _BINARY]
    return {
        **replaced,
        **{m: _hooked(replaced.get(m) or getattr(cls, m), name, step) for m, name, step in methods},
    }
