"""Which ops make views. Each rule returns a view for each result, or None where it makes none."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from polyshape.kernels.grouping.facts import ArrayFacts
from polyshape.kernels.grouping.programs import widens
from polyshape.kernels.grouping.views import AxisPart, StridedView
from polyshape.lowering.dims import Shape, Size
from polyshape.lowering.types import Equation

Views = Sequence[StridedView | None]


def _same(_: ArrayFacts, eqn: Equation, x: StridedView) -> Views:
    return [x if widens(x.base.aval.dtype, eqn.outvars[0].aval.dtype) else None]


def _transpose(_: ArrayFacts, eqn: Equation, x: StridedView) -> Views:
    return [x.with_axes(x.axes[axis] for axis in eqn.params["permutation"])]


def _reshape(facts: ArrayFacts, eqn: Equation, x: StridedView) -> Views:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        x = x.with_axes(x.axes[axis] for axis in eqn.params["dimensions"])
    return [x.reshaped(facts.shape(eqn.outvars[0]))]


def _sum_of_one(facts: ArrayFacts, eqn: Equation, x: StridedView) -> Views:
    """Gradients are full of these."""
    is_one = not any(x.axes[axis] for axis in eqn.params["axes"])
    return [x.reshaped(facts.shape(eqn.outvars[0])) if is_one else None]


def _broadcast(facts: ArrayFacts, eqn: Equation, x: StridedView) -> Views:
    kept = dict(zip(eqn.params["broadcast_dimensions"], x.axes, strict=True))
    factors = facts.factors(eqn.outvars[0])
    return [
        x.with_axes(kept.get(i) or tuple(map(AxisPart, sizes)) for i, sizes in enumerate(factors))
    ]


def _tile(facts: ArrayFacts, eqn: Equation, x: StridedView) -> Views:
    reps = facts.capacities.shape(eqn.params["reps"])
    pairs = zip(reps, x.axes, strict=True)
    return [
        x.with_axes(parts if count == 1 else (AxisPart(count), *parts) for count, parts in pairs)
    ]


def _window(
    x: StridedView, have: Shape, starts: Sequence[Size], want: Shape, steps: Sequence[Size]
) -> StridedView | None:
    view: StridedView | None = x
    for axis, (size, start, count, step) in enumerate(zip(have, starts, want, steps, strict=True)):
        if view is None or not isinstance(start, int) or not isinstance(step, int):
            return None
        if (start, count, step) != (0, size, 1):
            view = view.sliced(axis, start, count, step)
    return view


def _slice(facts: ArrayFacts, eqn: Equation, x: StridedView) -> Views:
    sizes = facts.capacities.shape
    starts, steps = sizes(eqn.params["start_indices"]), eqn.params["strides"]
    have, want = facts.shape(eqn.invars[0]), facts.shape(eqn.outvars[0])
    return [_window(x, have, starts, want, sizes(steps or [1] * len(have)))]


def _split(facts: ArrayFacts, eqn: Equation, x: StridedView) -> Views:
    views, start = [], 0
    for size in facts.capacities.shape(eqn.params["sizes"]):
        is_fixed = isinstance(start, int)
        views.append(x.sliced(int(eqn.params["axis"]), start, size) if is_fixed else None)
        start = start + size  # type: ignore[assignment]
    return views


def _unstack(facts: ArrayFacts, eqn: Equation, x: StridedView) -> Views:
    pieces = (x.sliced(int(eqn.params["axis"]), i, 1) for i in range(len(eqn.outvars)))
    return [piece and piece.reshaped(facts.shape(eqn.outvars[0])) for piece in pieces]


def _gather(facts: ArrayFacts, eqn: Equation, x: StridedView) -> Views:
    """With symbolic sizes, JAX writes `x[..., 8:]` and `x[..., ::2]` as gathers."""
    numbers, indices = eqn.params["dimension_numbers"], facts.integers(eqn.invars[1])
    if indices is None or indices.ndim > 2 or numbers.operand_batching_dims:
        return [None]
    have, want = facts.shape(eqn.invars[0]), list(facts.capacities.shape(eqn.params["slice_sizes"]))
    starts, steps = [0] * len(have), [1] * len(have)
    order = [axis for axis in range(len(have)) if axis not in numbers.collapsed_slice_dims]
    if indices.ndim == 1:
        for axis, start in zip(numbers.start_index_map, indices.tolist(), strict=True):
            starts[axis] = start
    else:  # Evenly spaced indices along one axis.
        axis, gaps = numbers.start_index_map[0], set(np.diff(indices[:, 0]).tolist())
        if indices.shape[1] != 1 or axis in order or len(gaps) != 1 or min(gaps) < 1:
            return [None]
        starts[axis], want[axis], steps[axis] = int(indices[0, 0]), len(indices), min(gaps)
        (position,) = set(range(len(order) + 1)) - set(numbers.offset_dims)
        order.insert(position, axis)
    for size, start, count, step in zip(have, starts, want, steps, strict=True):
        spare = size - (start + (count - 1) * step + 1)
        if (start, step) != (0, 1) or count == 1:  # Past the end, a gather clamps or fills.
            if start < 0 or facts.capacities.bounds.range(spare)[0] < 0:
                return [None]
        elif indices.ndim != 1 and spare != 0:
            return [None]
    view = _window(x, have, starts, tuple(want), steps)
    return [view and view.with_axes(view.axes[axis] for axis in order)]


RULES: dict[str, Callable[[ArrayFacts, Equation, StridedView], Views]] = {
    **dict.fromkeys(("copy", "stop_gradient", "name", "convert_element_type"), _same),
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _reshape,
    "reduce_sum": _sum_of_one,
    "broadcast_in_dim": _broadcast,
    "tile": _tile,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "gather": _gather,
}
