"""Floats made from sizes, as in `0.3 * n`.

Under `jax.jit` a size is a Python int, so such arithmetic is Python's, and only its result is
rounded to float32. JAX would round each step for a symbolic size, and `ceil(0.6 * n)` would be 16
at 25. Here each result is a tracer that remembers its formula, and one op computes all of it. To
Python code it is a float: it can be compared, and what needs its value raises a doubt.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching

from polyshape.bucketing.extents import from_jax, to_jax
from polyshape.frontend import frames
from polyshape.frontend.frames import Owner
from polyshape.frontend.symbolic import callsites
from polyshape.frontend.symbolic.formulas import Formula
from polyshape.frontend.symbolic.observer import Observer, Question, observer_of
from polyshape.frontend.symbolic.region import reach
from polyshape.lowering import compat
from polyshape.lowering.dims import Expr, Size, names
from polyshape.lowering.dims.expr import terms_of
from polyshape.lowering.types import Array, Aval, AxisData, DType

BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OPS = {"eq": "==", "ne": "==", "ge": ">=", "gt": ">", "le": "<=", "lt": "<"}
_OF_ARRAYS = {"shape", "dtype", "ndim", "size", "astype", "__array__"}
_MAX_TEXT = 4096
# By the id of the tracer that holds the rounded value: its formula, and the trace's observer.
_known: dict[int, tuple[Formula, Observer]] = {}

size_float_p = core.Primitive("size_float")


def _atoms(formula: Formula) -> list[Any]:
    """The op's operands. Their sums and products are worked out in double precision."""
    return list(dict.fromkeys(a for size in formula.sizes for m in terms_of(size) for a in m))


def _result(*sizes: Aval, formula: Formula, dtype: DType) -> Aval:
    widest = max(sizes, key=lambda aval: aval.ndim)
    return widest.update(dtype=dtype, weak_type=formula.weak)


def _compute(*sizes: Array, formula: Formula, dtype: DType) -> Array:
    with jax.enable_x64(True):
        wide = [jnp.asarray(size).astype(np.float64) for size in sizes]
        values = dict(zip(_atoms(formula), wide, strict=True))
        zero = (jnp.asarray(sizes[0]) == jnp.iinfo(sizes[0].dtype).min).astype(np.float64)

        def read(leaf: Any) -> Any:
            if not names(leaf):
                return float(leaf)
            return sum(
                math.prod((values[a] for a in m), start=float(k)) for m, k in leaf.terms.items()
            )

        # An operand is hidden so that XLA rounds as Python does. The barrier stops `n / 49`
        # becoming `n * (1 / 49)`. Subtracting a zero that is known only at run time keeps
        # `0.1 * n - 3` from becoming one fused multiply-add.
        barrier: Any = jax.lax.optimization_barrier
        return formula.compute(read, lambda x: barrier(x - zero)).astype(dtype)


def _batch(axis: AxisData, sizes: Any, dims: Any, **params: Any) -> tuple[Any, int | None]:
    """JAX's rule for elementwise ops needs two operands, and a formula may have one."""
    if all(dim is None for dim in dims):
        return size_float_p.bind(*sizes, **params), None
    mapped = (batching.bdim_at_front(x, d, axis.size) for x, d in zip(sizes, dims, strict=True))
    return size_float_p.bind(*mapped, **params), 0


batching.fancy_primitive_batchers[size_float_p] = _batch
size_float_p.def_abstract_eval(_result)
size_float_p.def_impl(_compute)
compat.register_lowering(size_float_p, compat.lower_fun(_compute, multiple_results=False))


def is_size_float(x: object) -> bool:
    return id(x) in _known


def belongs_to(x: Any, observer: Observer) -> bool:
    """Whether a size, or a float made from sizes, is of this observer's trace."""
    return (_known[id(x)][1].scope if id(x) in _known else x.scope) is observer.scope


def formula_of(x: Any) -> Formula | None:
    if isinstance(x, compat.DimExpr):
        size = from_jax(x)
        return Formula(f"({size})", leaf=size, positive=str(jax.core.min_dim(x, 1)) == "1")
    if type(x) in (bool, int, float, np.float64, np.int64):
        number = x.item() if isinstance(x, np.generic) else x
        return Formula(repr(x), leaf=number, weak=number is x, positive=number > 0)
    return _known[id(x)][0] if id(x) in _known else None


def _observer(*operands: Any) -> Observer | None:
    """That of all the sizes among the operands."""
    found = {observer_of(x) for x in operands if isinstance(x, compat.DimExpr)}
    found |= {_known[id(x)][1] for x in operands if id(x) in _known}
    return found.pop() if len(found) == 1 else None


def plain(x: Any) -> Any:
    """The same value as an ordinary tracer."""
    return _bind(*_known[id(x)]) if id(x) in _known else x


def _bind(formula: Formula, observer: Observer) -> Array:
    sizes = (to_jax(Expr({(atom,): 1}), observer.dims) for atom in _atoms(formula))
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    return size_float_p.bind(*map(jnp.asarray, sizes), formula=formula, dtype=dtype)


def apply(name: str, operands: tuple[Any, ...], frame: FrameType) -> Any:
    """The op's result, or None if it is not float arithmetic on sizes and plain numbers."""
    fractional = name == "truediv" or (
        name == "pow" and type(operands[1]) is int and operands[1] < 0
    )
    are_integers = all(isinstance(x, int | np.integer | compat.DimExpr) for x in operands)
    if name == "divmod" or (are_integers and not fractional):
        return None
    observer = _observer(*operands)
    parts = [part for x in operands if observer and (part := formula_of(x))]
    if observer is None or len(parts) < len(operands):
        return None
    formula = Formula.of(name, *parts)
    if not names(*formula.sizes) <= observer.dims.keys():
        return None
    if len(formula.text) > _MAX_TEXT:
        observer.doubts.add(
            names(*formula.sizes), "a float is made from the size in very many steps", frame
        )
        return None
    if frames.asker(frame) is not Owner.JAX and len(parts) == 2:
        _check_domain(observer, name, parts[0], parts[1], frame)
    result = _bind(formula, observer)
    _known[id(result)] = formula, observer
    weakref.finalize(result, _known.pop, id(result), None)
    base: Any = type(result)
    object.__setattr__(result, "__class__", _float_like(base))
    return result


def _check_domain(observer: Observer, name: str, a: Formula, b: Formula, frame: FrameType) -> None:
    """Where Python raises or turns to complex numbers, XLA would give infinities and NaN."""
    if names(*a.sizes, *b.sizes) & observer.computed.keys() or not (a.weak and b.weak):
        return
    zero = Formula("0", leaf=0)
    if (
        name in ("truediv", "floordiv", "mod")
        and not b.positive
        and _decide(observer, "eq", b, zero, frame)
    ):
        raise ZeroDivisionError("division by zero")
    if name == "pow" and not a.positive and not (type(b.leaf) is int and b.leaf >= 0):
        if not b.positive and _decide(observer, "eq", a, zero, frame):
            if b.sizes:
                observer.doubts.add(names(*b.sizes), "the size is an exponent of zero", frame)
            elif b.leaf < 0:
                raise ZeroDivisionError("0.0 cannot be raised to a negative power")
        is_whole = not b.parts and not isinstance(b.leaf, float)
        if not is_whole and _decide(observer, "lt", a, zero, frame):
            why = "a negative number made from the size has a fractional exponent"
            observer.doubts.add(names(*a.sizes, *b.sizes), why, frame)


def _decide(observer: Observer, name: str, a: Formula, b: Formula, frame: FrameType) -> bool:
    """A comparison's outcome at the trace's point, with the guards or the doubt that it takes."""

    def ask(left: Size, op: str, right: Size) -> bool:
        question = Question(to_jax(left, observer.dims), op, to_jax(right, observer.dims))
        return bool(observer.ask(question, frame))

    def outcome(op: str, values: dict[str, int]) -> bool:
        try:
            return bool(getattr(operator, op)(a.value(values), b.value(values)))
        except (ArithmeticError, TypeError):  # It overflows, or is complex: there is a doubt.
            return False

    x, y, here = a.ratio(), b.ratio(), observer.values
    if not a.sizes and not b.sizes:
        return outcome(name, here)
    if x and y and not (x.rounded and y.rounded):
        left, right = x.numerator * y.denominator, y.numerator * x.denominator
        if names(left - right):
            return ask(left, _OPS[name], right) != (name == "ne")
    elif (a.is_monotone() and not b.sizes) or (b.is_monotone() and not a.sizes):
        (variable,) = names(*a.sizes, *b.sizes)
        low, high = observer.symbols.ranges[variable]
        for op in ("ge", "le") if name in ("eq", "ne") else (name,):

            def is_same(value: int, op: str = op, variable: str = variable) -> bool:
                return outcome(op, {variable: value}) == outcome(op, here)

            first = reach(is_same, range(here[variable], low - 1, -1))
            last = reach(is_same, range(here[variable], high + 1))
            observer.ask(Question(observer.dims[variable], ">=", first), frame)
            observer.ask(Question(observer.dims[variable], "<=", last), frame)
    else:
        observer.doubts.add(
            names(*a.sizes, *b.sizes), "the code compares a float that is made from the size", frame
        )
    return outcome(name, here)


def compare(name: str, left: Any, right: Any, frame: FrameType) -> Any:
    """A bool, as Python's; an array if one side is an array or depends on data, or for JAX."""
    observer, a, b = _observer(left, right), formula_of(left), formula_of(right)
    if (
        observer
        and a
        and b
        and frames.asker(frame) is not Owner.JAX
        and not names(*a.sizes, *b.sizes) & observer.computed.keys()
    ):
        return _decide(observer, name, a, b, frame)
    if not (b or isinstance(right, jax.Array | np.ndarray | np.number)):
        return NotImplemented
    return getattr(operator, name)(jnp.asarray(plain(left)), plain(right))


def _rounding(direction: int, original: Callable[..., Any]) -> Callable[..., Any]:
    """`math.floor` (-1), `math.ceil` (1) or `math.trunc` (0), as a size where that is exact."""

    def method(self: Any) -> Any:
        formula, observer = _known[id(self)]
        ratio = formula.ratio()
        if ratio is None or not (direction or formula.positive):
            return original(self)
        top, bottom, _ = ratio
        return to_jax((top + (bottom - 1 if direction > 0 else 0)) // bottom, observer.dims)

    return method


def _needing_value(what: str) -> Callable[..., Any]:
    def method(self: Any, *_: object, **__: object) -> Any:
        formula, observer = _known[id(self)]
        error = TypeError(f"a float that is made from a symbolic size cannot be {what}")
        frame = sys._getframe(1)
        while frame.f_globals is globals() and frame.f_back is not None:
            frame = frame.f_back
        observer.refuse(error, frame, *formula.sizes)
        raise error

    return method


@functools.cache
def _float_like(base: Any) -> type:
    """A subclass of a class of tracers, whose instances act as Python floats."""

    def arithmetic(name: str, method: str, step: int) -> Callable[..., Any]:
        def run(*operands: Any) -> Any:
            result = apply(name, operands[::step], sys._getframe(1))
            return getattr(base, method)(*operands) if result is None else result

        return run

    def comparison(name: str) -> Callable[..., Any]:
        return lambda self, other: compare(name, self, other, sys._getframe(1))

    def text(self: Any, *_: object) -> str:
        formula, observer = _known[id(self)]
        if frames.asker(sys._getframe(1)) is not Owner.JAX:
            observer.wrote(names(*formula.sizes), sys._getframe(1))
        return formula.text

    def concrete_value(self: Any) -> None:
        formula, observer = _known[id(self)]
        observer.touched(sys._getframe(1), *formula.sizes)

    def is_probed(self: Any, name: str, frame: FrameType) -> bool:
        """Whether the code is finding out if this is an array, as with `hasattr(x, "shape")`."""
        if name not in _OF_ARRAYS or frames.asker(frame) is Owner.JAX:
            return False
        return callsites.callee(frame) in (hasattr, getattr) and type_of(self) is float

    def lookup(original: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, name: str) -> Any:
            if name == "__class__" and frames.asker(sys._getframe(1)) is not Owner.JAX:
                return type_of(self)
            if is_probed(self, name, sys._getframe(1)):
                raise AttributeError(f"'float' object has no attribute {name!r}")
            return original(self, name)

        return method

    as_int = _needing_value("made an int")
    members: dict[str, Any] = {
        "__slots__": (),
        "__getattribute__": lookup(base.__getattribute__),
        "__getattr__": lookup(base.__getattr__),
        "__bool__": lambda self: bool(compare("ne", self, 0, sys._getframe(1))),
        "__pos__": lambda self: self,
        "__round__": _needing_value("rounded"),
        "__hash__": _needing_value("hashed"),
        "__array__": _needing_value("given to NumPy"),
        "to_concrete_value": concrete_value,
        **dict.fromkeys(("__str__", "__repr__", "__format__"), text),
        **dict.fromkeys(("__int__", "item", "is_integer", "as_integer_ratio"), as_int),
        **dict.fromkeys(
            ("__float__", "__complex__", "__divmod__", "__rdivmod__"),
            _needing_value("made a number"),
        ),
        **{f"__{name}__": comparison(name) for name in _OPS},
        **{f"__{name}__": arithmetic(name, f"__{name}__", 1) for name in (*BINARY, "neg", "abs")},
        **{f"__r{name}__": arithmetic(name, f"__r{name}__", -1) for name in BINARY},
        **{
            f"__{n}__": _rounding(way, as_int)
            for n, way in (("floor", -1), ("ceil", 1), ("trunc", 0))
        },
    }
    return type(base)(base.__name__, (base,), members)  # type: ignore[no-any-return]


def type_of(x: Any) -> type:
    """What `type` would give under `jax.jit`."""
    if id(x) in _known:
        return float if _known[id(x)][0].weak else np.float64
    return int if type(x) is compat.DimExpr and observer_of(x) else type(x)
