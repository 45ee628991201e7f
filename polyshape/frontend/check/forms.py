"""One form for each op that JAX spells in one way for ints and in another for symbolic sizes.

A missing form costs compiles, never a wrong answer: the two traces then count as different.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from polyshape.bucketing import survey
from polyshape.bucketing.rules.elementwise import ELEMENTWISE, ITERATIVE
from polyshape.frontend.check.numbering import FORMS, Form, Numbering
from polyshape.frontend.check.values import SMALL, Known, Strided, Value
from polyshape.lowering.types import DType, Equation, Var

Values = Sequence[Value]
Ints = Sequence[int]
# What JAX's own code does with a size on the device, and on the host if it is an int. Arithmetic on
# floats is not among it: XLA and NumPy may round alike at one size and not at the next.
_ON_INTEGERS: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_ON_INTEGERS |= {"neg": np.negative, "max": np.maximum, "min": np.minimum}
_ON_INTEGERS |= {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_ON_INTEGERS |= {"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert}
# Python lets the other operand go first where one is an int, or of a subclass.
_MIRRORED = {"gt": "lt", "ge": "le"}
_COMMUTING = ("eq", "ne", "add", "mul", "and", "or", "xor")


def form(*primitives: str) -> Callable[[Form], Form]:
    def register(fn: Form) -> Form:
        FORMS.update(dict.fromkeys(primitives, fn))
        return fn

    return register


def _is_float(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def _computed(name: str, operands: Sequence[Known], dtype: DType) -> Known | None:
    arrays, exact = [x.array for x in operands], all(x.exact for x in operands)
    with np.errstate(all="ignore"):
        if name in _ON_INTEGERS and not _is_float(arrays[0].dtype):
            return Known(np.asarray(_ON_INTEGERS[name](*arrays), dtype))
        if name == "mul" and dtype == np.float32:
            # A product that is not rounded, such as `finfo(float32).eps * n`, is the same in both.
            product = np.multiply(*arrays, dtype=np.float64)
            if np.array_equal(product, product.astype(dtype)):
                return Known(np.asarray(product, dtype), False)
        if name == "convert_element_type" and (exact or _is_float(dtype)):
            is_plain = arrays[0].dtype.kind != "c" and isinstance(dtype, np.dtype)
            return Known(arrays[0].astype(dtype), exact) if is_plain else None
    return None


@form(*ELEMENTWISE, *ITERATIVE)
def elementwise(at: Numbering, eqn: Equation, operands: Values) -> Values:
    name, (out,) = eqn.primitive.name, eqn.outvars
    shape = at.shape(out)
    operands = [
        x if x.shape == shape else at.broadcast(x, shape, range(len(x.shape))) for x in operands
    ]
    if name == "convert_element_type" and eqn.invars[0].aval.dtype == out.aval.dtype:
        return operands
    if name in _MIRRORED:
        name, operands = _MIRRORED[name], operands[::-1]
    known = [x for x in operands if isinstance(x, Known)]
    if len(known) == len(operands) and (result := _computed(name, known, out.aval.dtype)):
        return [result]
    if name == "select_n" and (case := _scalar(at, operands[0], bool)) is not None:
        return [operands[1 + case]]
    if name in ("add", "mul") and _scalar(at, operands[0]) == (name == "mul"):
        is_iota = isinstance(x := operands[1], Strided) and at.origins[x.base].name == "iota"
        if is_iota:  # A symbolic `arange` is `0 + 1 * iota`.
            return [x]
    if name in _COMMUTING:
        operands = sorted(operands, key=lambda x: repr(at.key(x)))
    details = () if name == "convert_element_type" else at.parameters(eqn)
    return [at.made(name, details, operands, out)]


def _scalar(at: Numbering, x: Value, dtype: DType = None) -> Any:
    """The one number that a value repeats, if that is known."""
    view = at.view(x)
    known = at.constants.get(view.base)
    if known is None or known.size != 1 or dtype not in (None, known.dtype):
        return None
    return known.item()


@form("copy", "name", "stop_gradient", "sharding_constraint", "device_put")
def unchanged(at: Numbering, eqn: Equation, operands: Values) -> Values:
    return operands


@form("dim_as_value")
def dim_as_value(at: Numbering, eqn: Equation, _: Values) -> Values:
    return [Known(np.array(at.size(eqn.params["dim"])).astype(eqn.outvars[0].aval.dtype))]


@form("size_float")
def size_float(at: Numbering, eqn: Equation, _: Values) -> Values | None:
    formula, (out,) = eqn.params["formula"], eqn.outvars
    if at.shape(out):
        return None
    try:
        value = formula.value(at.values)
        with np.errstate(over="ignore"):
            return [Known(np.array(value, out.aval.dtype), formula.ratio() is not None)]
    except (ArithmeticError, TypeError):  # It overflows, or is complex.
        return None


@form("iota")
def iota(at: Numbering, eqn: Equation, _: Values) -> Values:
    (out,), axis = eqn.outvars, eqn.params["dimension"]
    shape = at.shape(out)
    line = Strided.whole(at.number("iota", out.aval.dtype, ()), [shape[axis]])
    return [line.broadcast(shape, [axis])]


@form("transpose")
def transpose(at: Numbering, eqn: Equation, operands: Values) -> Values:
    return [operands[0].transposed(eqn.params["permutation"])]


@form("broadcast_in_dim")
def broadcast(at: Numbering, eqn: Equation, operands: Values) -> Values:
    return [at.broadcast(operands[0], at.shape(eqn.outvars[0]), eqn.params["broadcast_dimensions"])]


@form("reshape", "squeeze")
def reshape(at: Numbering, eqn: Equation, operands: Values) -> Values | None:
    x, shape = operands[0], at.shape(eqn.outvars[0])
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        x = x.transposed(eqn.params["dimensions"])
    return [at.reshaped(x, shape)] if math.prod(shape) == math.prod(x.shape) else None


def _along(x: Value, windows: dict[int, range]) -> Value:
    return x.sliced([windows.get(axis, range(size)) for axis, size in enumerate(x.shape)])


@form("rev")
def rev(at: Numbering, eqn: Equation, operands: Values) -> Values:
    (x,) = operands
    return [_along(x, {axis: range(x.shape[axis])[::-1] for axis in eqn.params["dimensions"]})]


@form("slice")
def slice_(at: Numbering, eqn: Equation, operands: Values) -> Values | None:
    (x,), params = operands, eqn.params
    steps = params["strides"] or [1] * len(x.shape)
    ends = zip(params["start_indices"], params["limit_indices"], steps, strict=True)
    windows = [range(*map(at.size, each)) for each in ends]
    fits = all(w.start >= 0 and w.stop <= size for w, size in zip(windows, x.shape, strict=True))
    return [x.sliced(windows)] if fits else None


def _window(x: Value, starts: Values, shape: Ints) -> list[range] | None:
    """Where a dynamic slice lies, if that is known."""
    known = [int(start.array) for start in starts if isinstance(start, Known)]
    if len(known) != len(shape) or any(np.greater(shape, x.shape)):
        return None
    firsts = np.clip(known, 0, np.subtract(x.shape, shape)).tolist()
    return [range(first, first + size) for first, size in zip(firsts, shape, strict=True)]


@form("dynamic_slice")
def dynamic_slice(at: Numbering, eqn: Equation, operands: Values) -> Values | None:
    window = _window(operands[0], operands[1:], at.shape(eqn.outvars[0]))
    return None if window is None else [operands[0].sliced(window)]


@form("split")
def split(at: Numbering, eqn: Equation, operands: Values) -> Values:
    ends = itertools.accumulate(map(at.size, eqn.params["sizes"]), initial=0)
    axis = int(eqn.params["axis"])
    return [_along(operands[0], {axis: range(*pair)}) for pair in itertools.pairwise(ends)]


@form("concatenate", "stack")
def concatenate(at: Numbering, eqn: Equation, operands: Values) -> Values:
    (out,), is_stack = eqn.outvars, eqn.primitive.name == "stack"
    axis, shape = int(eqn.params["axis" if is_stack else "dimension"]), at.shape(out)
    pieces = [x for x in operands if 0 not in x.shape]
    if is_stack:
        pieces = [at.reshaped(x, (*shape[:axis], 1, *shape[axis + 1 :])) for x in pieces]
    known = [x for x in pieces if isinstance(x, Known)]
    if len(pieces) == 1:
        return pieces
    if len(known) == len(pieces) and math.prod(shape) <= SMALL:
        return [Known(np.concatenate([x.array for x in known], axis), all(x.exact for x in known))]
    return [at.made("concatenate", _wide(shape, range(axis)), pieces, out)]


def _padded(at: Numbering, x: Value, fill: Value, config: Any, out: Var) -> Value:
    shape = at.shape(out)
    if 0 in x.shape:
        return at.broadcast(fill, shape, ())
    # Nothing lies between the elements of an axis that has only one.
    pairs = zip(config, x.shape, strict=True)
    config = tuple((low, high, inner * (size > 1)) for (low, high, inner), size in pairs)
    return at.made("pad", config, [x, fill], out) if np.any(config) else x


@form("pad")
def pad(at: Numbering, eqn: Equation, operands: Values) -> Values:
    config = [[*map(at.size, each)] for each in eqn.params["padding_config"]]
    return [_padded(at, operands[0], operands[1], config, eqn.outvars[0])]


@form("dynamic_update_slice")
def dynamic_update_slice(at: Numbering, eqn: Equation, operands: Values) -> Values | None:
    """The gradient of an index that is out of range."""
    x, update, *starts = operands
    window = _window(x, starts, update.shape)
    if window is None or _scalar(at, x) is None:
        return None
    config = [(w.start, size - w.stop, 0) for w, size in zip(window, x.shape, strict=True)]
    fill = at.reshaped(x.sliced([range(1)] * len(window)), ())
    return [_padded(at, update, fill, config, eqn.outvars[0])]


def _wide(shape: Ints, axes: Ints) -> int:
    """How many of these axes have another size than 1."""
    return sum(shape[axis] != 1 for axis in axes)


def _others(x: Value, *axes: int) -> list[int]:
    return [axis for axis in range(len(x.shape)) if axis not in axes]


@form(*(f"reduce_{name}" for name in "sum prod max min and or xor".split()))
def reduce(at: Numbering, eqn: Equation, operands: Values) -> Values | None:
    (x,), (out,), axes = operands, eqn.outvars, sorted(eqn.params["axes"])
    if 0 in x.shape:
        return None
    if not _wide(x.shape, axes):
        return [at.reshaped(x, at.shape(out))]
    return [at.made(eqn.primitive.name, (), [x.transposed([*_others(x, *axes), *axes])], out)]


@form("dot_general")
def dot_general(at: Numbering, eqn: Equation, operands: Values) -> Values:
    ordered: list[Value] = []
    counts: list[int] = []
    for x, summed, batch in zip(operands, *eqn.params["dimension_numbers"], strict=True):
        ordered.append(x.transposed([*batch, *_others(x, *batch, *summed), *summed]))
        counts += _wide(x.shape, batch), _wide(x.shape, summed)
    details = at.key_of(eqn.params["precision"]), *counts
    return [at.made("dot_general", details, ordered, eqn.outvars[0])]


@form(*"lu cholesky triangular_solve qr eigh svd lu_pivots_to_permutation".split())
def linear_algebra(at: Numbering, eqn: Equation, operands: Values) -> Values:
    """`jnp.vectorize` treats a batch of one as no batch."""
    name = eqn.primitive.name
    rank = 1 if name == "lu_pivots_to_permutation" else 2
    details = at.parameters(eqn), *(x.shape[-rank:] for x in operands)
    return [at.made(name, (i, details), operands, v) for i, v in enumerate(eqn.outvars)]


@form("gather")
def gather(at: Numbering, eqn: Equation, operands: Values) -> Values | None:
    """`take_along_axis` treats a batch of one as no batch."""
    (x, index), (out,), params = operands, eqn.outvars, eqn.params
    numbers, shape = params["dimension_numbers"], at.shape(out)
    axes = _places(x.shape, index.shape, shape, numbers.offset_dims, numbers.start_index_map)
    batches = _batches(x, index, numbers.operand_batching_dims, numbers.start_indices_batching_dims)
    sizes = [at.size(size) for size in params["slice_sizes"]]
    windows = tuple(size for size, whole in zip(sizes, x.shape, strict=True) if whole != 1)
    details = axes, batches, windows, at.key_of([params["mode"], params["fill_value"]])
    return None if 0 in x.shape else [at.made("gather", details, operands, out)]


@form("scatter", *(f"scatter-{name}" for name in "add sub mul min max".split()))
def scatter(at: Numbering, eqn: Equation, operands: Values) -> Values | None:
    (x, index, updates), numbers = operands, eqn.params["dimension_numbers"]
    if 0 in updates.shape:
        return [x]
    if eqn.primitive.name != "scatter-add":  # That is the gradient of a gather.
        return None
    inner, indexed = numbers.update_window_dims, numbers.scatter_dims_to_operand_dims
    axes = _places(x.shape, index.shape, updates.shape, inner, indexed)
    batched = numbers.operand_batching_dims
    batches = _batches(x, index, batched, numbers.scatter_indices_batching_dims)
    windowed = _others(x, *batched, *numbers.inserted_window_dims)
    sizes = dict(zip(windowed, (updates.shape[axis] for axis in inner), strict=True))
    windows = tuple(sizes.get(axis, 1) for axis, whole in enumerate(x.shape) if whole != 1)
    details = axes, batches, windows, eqn.params["mode"]
    return [at.made("scatter-add", details, operands, eqn.outvars[0])]


def _places(operand: Ints, index: Ints, slices: Ints, inner: Ints, indexed: Ints) -> Hashable:
    """Which axes of the slices lie within a window, and which of the operand an index is for."""
    within = tuple(axis in inner for axis, size in enumerate(slices) if size != 1)
    targets = tuple(_wide(operand, range(axis)) if operand[axis] != 1 else None for axis in indexed)
    return within, targets, index[-1]


def _batches(x: Value, index: Value, of_x: Ints, of_index: Ints) -> Hashable:
    pairs = ((a, b) for a, b in zip(of_x, of_index, strict=True) if x.shape[a] != 1)
    return tuple((_wide(x.shape, range(a)), _wide(index.shape, range(b))) for a, b in pairs)


@form(*survey.DEBUG_EFFECTS)
def debug(at: Numbering, eqn: Equation, operands: Values) -> Values:
    """Its text is for people, and may hold the time or a size's name."""
    at.effect(eqn.primitive.name, (), operands)
    return []
