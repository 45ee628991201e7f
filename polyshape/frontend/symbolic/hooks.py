"""Methods for JAX's dimension class, so that a size acts as an `int` or raises a doubt.

Outside a trace, and for JAX's own code, they change nothing. `comparisons` are needed whenever JAX
looks at a trace's sizes; `conversions` only while the user's function runs.
"""

from __future__ import annotations

import decimal
import fractions
import math
import operator
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from polyshape.frontend import frames
from polyshape.frontend.frames import Owner
from polyshape.frontend.symbolic import callsites, floats
from polyshape.frontend.symbolic.observer import Observer, Question, observer_of, variables_of
from polyshape.lowering import compat
from polyshape.lowering.types import Extent

_ARRAYS = (jax.Array, np.ndarray)
_ORDER = {"__ge__": ">=", "__gt__": ">", "__le__": "<=", "__lt__": "<"}
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_WRITERS = ("__str__", "__repr__", "__format__", "str_short")
_DTYPE_WORDS = {"dtype", "itemsize", "nbytes", "result_type", "min_scalar_type", "can_cast"}
Method = Callable[..., Any]


def _users(dim: Extent, frame: FrameType) -> Observer | None:
    """The size's observer, if the frame is not JAX's."""
    return None if frames.asker(frame) is Owner.JAX else observer_of(dim)


def _is_size(value: Any, like: Extent) -> bool:
    if isinstance(value, compat.DimExpr):
        return bool(value.scope is like.scope)
    return isinstance(value, int | np.integer)


def _varies_by_step(dim: Extent, other: Any, observer: Observer, frame: FrameType) -> bool:
    """Whether the user compares a size of a loop's body with a number. That gives a traced bool."""
    is_inner = type(other) is int and not variables_of(dim).isdisjoint(observer.inner)
    return is_inner and frames.asker(frame) is Owner.USER


def _equality(original: Method, negate: bool) -> Method:
    def method(self: Extent, other: Any) -> Any:
        if original(self, other):
            return not negate
        observer, frame = observer_of(self), sys._getframe(1)
        if observer is None:
            return negate
        if _varies_by_step(self, other, observer, frame):
            return (jnp.not_equal if negate else jnp.equal)(jnp.asarray(self), other)
        if isinstance(other, complex | fractions.Fraction | decimal.Decimal):
            why = f"the size is compared with a {type(other).__name__}"
            observer.doubts.add(variables_of(self), why, frame)
        if isinstance(other, float | np.floating) and float(other).is_integer():
            other = int(other)
        if floats.is_size_float(other):
            return floats.compare("ne" if negate else "eq", self, other, frame)
        if isinstance(other, _ARRAYS) and frames.asker(frame) is not Owner.JAX:
            return (jnp.not_equal if negate else jnp.equal)(jnp.asarray(self), other)
        if not _is_size(other, self) or not isinstance(self - other, compat.DimExpr):
            return negate
        return bool(observer.ask(Question(self, "==", other), frame)) != negate

    return method


def _ordering(name: str, original: Method) -> Method:
    def method(self: Extent, other: Any) -> Any:
        observer = observer_of(self)
        if observer is None:
            return original(self, other)
        if floats.is_size_float(other):
            return floats.compare(name.strip("_"), self, other, sys._getframe(1))
        if isinstance(other, jax.Array) or (isinstance(other, np.ndarray) and other.ndim):
            return getattr(operator, name)(jnp.asarray(self), other)
        if isinstance(other, float | np.floating):
            if not math.isfinite(other):
                return getattr(operator, name)(0, other)
            other = math.ceil(other) if name in ("__ge__", "__lt__") else math.floor(other)
        try:
            return original(self, other)
        except jax.errors.InconclusiveDimensionOperation:
            if _varies_by_step(self, other, observer, sys._getframe(1)):
                return getattr(operator, name)(jnp.asarray(self), other)
            answer = observer.ask(Question(self, _ORDER[name], other), sys._getframe(1))
            if answer is None:
                raise
            return answer

    return method


def _truth(self: Extent) -> bool:
    observer = observer_of(self)
    return observer is None or not observer.ask(Question(self, "==", 0), sys._getframe(1))


def _arithmetic(name: str, original: Method, step: int) -> Method:
    def method(*given: Any) -> Any:
        frame, operands = sys._getframe(1), given[:2][::step]
        observer = _users(given[0], frame)
        if observer is not None:
            _check_operands(observer, name, operands, frame)
        result = floats.apply(name, operands, frame) if len(given) == 2 else None
        if result is not None:
            return result
        try:
            return original(*given)
        except (TypeError, ValueError, NotImplementedError, OverflowError) as error:
            if observer is not None:
                observer.doubts.add(variables_of(given[0]), error, frame)
            raise

    return method


def _check_operands(observer: Observer, name: str, operands: Any, frame: FrameType) -> None:
    left, right = operands
    variables = variables_of(left) | variables_of(right)
    if isinstance(right, compat.DimExpr) and isinstance(left, int | np.integer | compat.DimExpr):
        if name == "pow":
            observer.doubts.add(variables_of(right), "the size is an integer's exponent", frame)
        elif name in ("floordiv", "mod", "divmod") and observer.ask(
            Question(right, "==", 0), frame
        ):
            raise ZeroDivisionError("integer division or modulo by zero")
    for x in operands:
        is_narrow = isinstance(x, np.integer) and not isinstance(x, np.int64)
        if is_narrow or isinstance(x, np.ndarray | complex):  # NumPy computes in other dtypes.
            observer.doubts.add(variables, f"the size meets a {type(x).__name__}", frame)


def comparisons() -> dict[str, Method]:
    cls = compat.DimExpr
    found = {name: _ordering(name, getattr(cls, name)) for name in _ORDER}
    for name in (*floats.BINARY, "divmod"):
        for method, step in ((f"__{name}__", 1), (f"__r{name}__", -1)):
            found[method] = _arithmetic(name, getattr(cls, method), step)
    return found | {
        "__eq__": _equality(cls.__eq__, False),
        "__ne__": _equality(cls.__eq__, True),
        "__bool__": _truth,
        "__abs__": lambda self: jax.core.max_dim(self, -self),
    }


def _refusing(kind: type, make: Callable[[Any], Exception]) -> Method:
    """A conversion that needs a number. The error counts even if the code catches it."""

    def method(self: Extent, *_: object) -> Any:
        if (constant := compat.constant_of(self)) is not None:  # JAX makes such sizes on the way.
            return kind(constant)
        error, observer = make(self), observer_of(self)
        if observer is not None:
            observer.refuse(error, sys._getframe(1), self)
        raise error

    return method


def _bitwise(self: Extent, other: Any = 0) -> Any:
    observer = _users(self, sys._getframe(1))
    if observer is not None and not isinstance(other, jax.Array):
        why = "the code applies a bitwise operator to the size"
        observer.doubts.add(variables_of(self), why, sys._getframe(1))
    return NotImplemented


def _hashing(original: Method) -> Method:
    def method(self: Extent) -> Any:
        if observer := _users(self, sys._getframe(1)):
            observer.doubts.hashed(variables_of(self), frames.acting(sys._getframe(1)))
        return original(self)

    return method


def _text(original: Method) -> Method:
    def method(self: Extent, *_: object) -> Any:
        if observer := _users(self, sys._getframe(1)):
            observer.wrote(variables_of(self), sys._getframe(1))
        elif observer := observer_of(self):  # As in `str(jax.typeof(x))`.
            caller, call = frames.outside_jax(sys._getframe(1))
            if call and call.f_code.co_name in _WRITERS and frames.asker(caller) is Owner.USER:
                words = re.findall(r"\w+", original(self))  # `variables_of` would come back here.
                observer.wrote(frozenset(words).intersection(observer.dims), caller)
        return original(self)

    return method


def _attribute(self: Extent, name: str) -> Any:
    """Python asks for `__class__` when `isinstance` fails."""
    if name == "__class__" and _users(self, sys._getframe(1)):
        return int
    return object.__getattribute__(self, name)


def _missing(self: Extent, name: str) -> Any:
    error = AttributeError(f"A symbolic size has no attribute {name!r}", name=name, obj=self)
    frame = sys._getframe(1)
    is_ints = hasattr(int, name) or isinstance(vars(np).get(name), np.ufunc)
    if is_ints and (observer := _users(self, frame)):
        observer.doubts.add(variables_of(self), error, frame)
    elif name == "__array_struct__" and (observer := _users(self, frame)):
        _check_conversion(observer, self, frames.acting(frame))
    raise error


def _check_conversion(observer: Observer, size: Extent, frame: FrameType) -> None:
    """NumPy holds the size as an object. It computes the same with it, but has another dtype."""
    fn = callsites.callee(frame)
    converts = any(fn is f for f in (np.array, np.asarray, np.result_type, np.min_scalar_type))
    if converts and _DTYPE_WORDS & set(frame.f_code.co_names):
        observer.doubts.add(variables_of(size), "the code may use NumPy's dtype of the size", frame)


def conversions() -> dict[str, Method]:
    cls, undecided = compat.DimExpr, jax.errors.InconclusiveDimensionOperation
    bitwise = [f"__{side}{name}__" for name in _BITWISE for side in ("", "r")]
    unchanged = ("__floor__", "__ceil__", "__trunc__", "__pos__", "__copy__", "__deepcopy__")
    return {
        **dict.fromkeys(bitwise, _bitwise),
        **dict.fromkeys(unchanged, lambda self, *_: self),
        **dict.fromkeys(("__str__", "__repr__", "__format__"), _text(cls.__str__)),
        "__invert__": lambda self: -1 - self,
        "__round__": lambda self, digits=None: (
            self if not digits or digits > 0 else round(int(self), digits)
        ),
        "__int__": _refusing(
            int, lambda n: undecided(f"The size {n} is symbolic, and is used as an int")
        ),
        "__index__": _refusing(
            int, lambda n: TypeError("a symbolic size cannot be interpreted as an integer")
        ),
        "__float__": _refusing(
            float, lambda n: TypeError("a symbolic size cannot be made a float")
        ),
        "__hash__": _hashing(cls.__hash__),
        "__getattribute__": _attribute,
        "__getattr__": _missing,
    }


def same_type(self: Extent, other: Any) -> Any:
    """`==` for JAX's types of arrays, which otherwise compares identities and no sizes."""
    if self is other or type(other) is not type(self):
        return self is other or NotImplemented
    if frames.asker(sys._getframe(1)) is Owner.JAX or self.ndim != other.ndim:
        return False
    return self.update(shape=other.shape) is other and self.shape == other.shape
