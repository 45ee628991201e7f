"""Proves that a function treats the rows of a dimension independently.

Then `f(concatenate([a, b]))` is `concatenate([f(a), f(b)])`, so requests can be merged and split
along it. The proof is local. Every array has at most one *row axis*, whose size is the dimension
times something else, with the dimension outermost. Each op must hand that axis on without reading
across it. What is not listed here counts as reading across.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from polyshape.bucketing import survey
from polyshape.bucketing.rules.elementwise import ELEMENTWISE, ITERATIVE
from polyshape.lowering import compat
from polyshape.lowering.dims import Size, names, product, substitute, var
from polyshape.lowering.types import Aval, Equation, Extent, Jaxpr

Axes = Sequence[int | None]

# These keep the size of an axis only if they leave it alone.
_KEEPING = {
    *ELEMENTWISE,
    *ITERATIVE,
    *(f"reduce_{op}" for op in "sum prod max min and or xor".split()),
    *"""
    argmax argmin transpose squeeze stack unstack bitcast_convert_type device_put
    optimization_barrier dynamic_slice random_seed random_wrap random_unwrap random_bits
    random_split random_fold_in threefry2x32
    """.split(),
}
# These hold other jaxprs, and read across nothing themselves.
_CALLS = set("jit closed_call custom_jvp_call custom_vjp_call remat2 cond while scan".split())
_MATRIX_OPS = "cholesky lu triangular_solve qr geqrf geqp3 householder_product eigh svd".split()


def _gather(p: Mapping[str, Any], axes: Axes, ranks: Sequence[int]) -> bool:
    numbers = p["dimension_numbers"]
    if axes[0] is not None and axes[1] is not None:
        return axes[0] in numbers.operand_batching_dims
    # Either the indices have rows, or the slices take all of the operand's.
    return axes[0] not in numbers.collapsed_slice_dims and axes[1] != ranks[1] - 1


def _scatter(p: Mapping[str, Any], axes: Axes, ranks: Sequence[int]) -> bool:
    numbers = p["dimension_numbers"]
    if axes[0] is None or axes[2] is None:
        return False
    if axes[1] is not None:
        return axes[0] in numbers.operand_batching_dims
    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(ranks[0]) if axis not in absent]
    return (axes[0], axes[2]) in zip(windows, numbers.update_window_dims, strict=True)


def _window(p: Mapping[str, Any], axes: Axes, _: Sequence[int]) -> bool:
    options = ("window_dimensions", "window_strides", "base_dilation")
    return all(p[name][axes[0]] == 1 for name in options) and not any(p["padding"][axes[0]])


def _convolution(p: Mapping[str, Any], axes: Axes, _: Sequence[int]) -> bool:
    batch = p["dimension_numbers"].lhs_spec[0]
    return list(axes) == [batch, None] and p["batch_group_count"] == 1


# Given the parameters, each operand's row axis and its rank: whether the op leaves the rows alone.
_CHECKS: dict[str, Callable[[Mapping[str, Any], Axes, Sequence[int]], bool]] = {
    **dict.fromkeys(
        "cumsum cumprod cummax cummin cumlogsumexp top_k split".split(),
        lambda p, axes, ranks: axes[0] != p.get("axis", -1) % ranks[0],
    ),
    **dict.fromkeys(("sort", "concatenate"), lambda p, axes, _: p["dimension"] not in axes),
    **dict.fromkeys(("rev", "reduce"), lambda p, axes, _: axes[0] not in p["dimensions"]),
    **dict.fromkeys((f"reduce_window_{op}" for op in ("sum", "max", "min")), _window),
    **dict.fromkeys(
        (f"scatter{op}" for op in ("", "-add", "-sub", "-mul", "-min", "-max")), _scatter
    ),
    **dict.fromkeys(
        _MATRIX_OPS,
        lambda _, axes, ranks: axes[0] is not None and axes[0] < ranks[0] - 2,
    ),
    **dict.fromkeys(
        ("fft", "polyshape_fft"),
        lambda p, axes, ranks: (axes[0] or 0) < ranks[0] - len(p["fft_lengths"]),
    ),
    "slice": lambda p, axes, _: p["start_indices"][axes[0]] == 0,
    "pad": lambda p, axes, _: all(amount == 0 for amount in p["padding_config"][axes[0]]),
    "dynamic_update_slice": lambda _, axes, __: axes[0] == axes[1],
    "dot_general": lambda p, axes, _: all(
        axes[i] not in p["dimension_numbers"][0][i] for i in (0, 1)
    ),
    "gather": _gather,
    "conv_general_dilated": _convolution,
}


class _Entangled(Exception):
    pass


class Rows:
    """Proves that the rows along one dimension never affect each other.

    Args:
        name: The dimension.
        size: Reads one of JAX's dimensions as a size in terms of the user's.
    """

    def __init__(self, name: str, size: Callable[[Extent], Size]) -> None:
        self._name = name
        self._size = size

    def independent(self, jaxpr: Jaxpr) -> bool:
        """Whether the proof holds, with the arguments and results having whole rows."""
        try:
            ends = (self._rows(aval) for aval in (*jaxpr.in_avals, *jaxpr.out_avals))
            return all(size in (None, var(self._name)) for size in ends) and all(
                map(self._keeps_rows, survey.equations(jaxpr))
            )
        except _Entangled:
            return False

    def are_kept_by(self, eqn: Equation) -> bool:
        """Whether the proof holds for one op that has no jaxpr to call."""
        try:
            return eqn.primitive.name not in _CALLS and self._keeps_rows(eqn)
        except _Entangled:
            return False

    def _axis(self, aval: Aval) -> int | None:
        sizes = [self._size(dim) for dim in getattr(aval, "shape", ())]
        found = [i for i, size in enumerate(sizes) if self._name in names(size)]
        if not found:
            return None
        size = sizes[found[0]]
        if len(found) > 1 or size != substitute(size, {self._name: 1}) * var(self._name):
            raise _Entangled
        return found[0]

    def _rows(self, aval: Aval) -> Size | None:
        axis = self._axis(aval)
        return None if axis is None else self._size(aval.shape[axis])

    def _keeps_rows(self, eqn: Equation) -> bool:
        name, params = eqn.primitive.name, eqn.params
        operands, results = ([v.aval for v in side] for side in (eqn.invars, eqn.outvars))
        axes = [*map(self._axis, operands)]
        taken, made = ({self._rows(aval) for aval in side} for side in (operands, results))
        dims = (self._size(x) for x in survey.leaves(params) if isinstance(x, compat.DimExpr))
        mentions = [size for size in dims if self._name in names(size)]
        if not mentions and taken | made <= {None}:
            return not eqn.effects
        if name in _CALLS:
            return not mentions
        # A parameter may only repeat the size of the result's row axis.
        if None in made or len(made) > 1 or len(mentions) > 1 or not set(mentions) <= made:
            return False
        if name == "iota":
            return bool(params["dimension"] != self._axis(results[0]))
        if name == "broadcast_in_dim":
            return True
        if name == "reshape":
            before, after = (
                product(map(self._size, aval.shape[: self._axis(aval)]))
                for aval in (operands[0], results[0])
            )
            return params["dimensions"] is None and axes[0] is not None and before == after
        if taken - {None} != made or (mentions and name.startswith("random_")):
            return False
        window = params.get("slice_sizes") or params.get("limit_indices")
        if window and mentions and (axes[0] is None or self._size(window[axes[0]]) not in made):
            return False
        if name in _CHECKS:
            return _CHECKS[name](params, axes, [aval.ndim for aval in operands])
        return name in _KEEPING
