"""Which ops make views. Each rule returns a view for each result, or None where it makes none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from polyshape.kernels.grouping.views import Part, View
from polyshape.lowering.dims import Shape

if TYPE_CHECKING:
    from polyshape.kernels.grouping.graph import Graph

Views = Sequence[View | None]
RULES: dict[str, Callable[[Graph, Any, View], Views]] = {}


def _rule(*primitives: str) -> Callable[[Any], Any]:
    def register(fn: Any) -> Any:
        RULES.update(dict.fromkeys(primitives, fn))
        return fn

    return register


@_rule("copy", "stop_gradient", "name", "convert_element_type")
def _same(_: Graph, eqn: Any, x: View) -> Views:
    return [x if eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype else None]


@_rule("transpose")
def _transpose(_: Graph, eqn: Any, x: View) -> Views:
    return [x.with_axes(x.axes[axis] for axis in eqn.params["permutation"])]


@_rule("reshape", "squeeze")
def _reshape(graph: Graph, eqn: Any, x: View) -> Views:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        x = x.with_axes(x.axes[axis] for axis in eqn.params["dimensions"])
    return [x.reshaped(graph.shape(eqn.outvars[0]))]


@_rule("reduce_sum")
def _sum_of_one(graph: Graph, eqn: Any, x: View) -> Views:
    """Gradients are full of these."""
    is_one = not any(x.axes[axis] for axis in eqn.params["axes"])
    return [x.reshaped(graph.shape(eqn.outvars[0])) if is_one else None]


@_rule("broadcast_in_dim")
def _broadcast(graph: Graph, eqn: Any, x: View) -> Views:
    kept = dict(zip(eqn.params["broadcast_dimensions"], x.axes, strict=True))
    factors = graph.factors(eqn.outvars[0])
    return [x.with_axes(kept.get(i) or tuple(map(Part, sizes)) for i, sizes in enumerate(factors))]


@_rule("tile")
def _tile(graph: Graph, eqn: Any, x: View) -> Views:
    reps = graph.capacities.shape(eqn.params["reps"])
    pairs = zip(reps, x.axes, strict=True)
    return [x.with_axes(parts if count == 1 else (Part(count), *parts) for count, parts in pairs)]


def _window(x: View, have: Shape, starts: Any, want: Shape, steps: Any) -> View | None:
    view: View | None = x
    for axis, (size, start, count, step) in enumerate(zip(have, starts, want, steps, strict=True)):
        if view is None or not isinstance(start, int) or not isinstance(step, int):
            return None
        if (start, count, step) != (0, size, 1):
            view = view.sliced(axis, start, count, step)
    return view


@_rule("slice")
def _slice(graph: Graph, eqn: Any, x: View) -> Views:
    sizes = graph.capacities.shape
    starts, steps = sizes(eqn.params["start_indices"]), eqn.params["strides"]
    have, want = graph.shape(eqn.invars[0]), graph.shape(eqn.outvars[0])
    return [_window(x, have, starts, want, sizes(steps or [1] * len(have)))]


@_rule("split")
def _split(graph: Graph, eqn: Any, x: View) -> Views:
    views, start = [], 0
    for size in graph.capacities.shape(eqn.params["sizes"]):
        is_fixed = isinstance(start, int)
        views.append(x.sliced(int(eqn.params["axis"]), start, size) if is_fixed else None)
        start = start + size  # type: ignore[assignment]
    return views


@_rule("unstack")
def _unstack(graph: Graph, eqn: Any, x: View) -> Views:
    pieces = (x.sliced(int(eqn.params["axis"]), i, 1) for i in range(len(eqn.outvars)))
    return [piece and piece.reshaped(graph.shape(eqn.outvars[0])) for piece in pieces]


@_rule("gather")
def _gather(graph: Graph, eqn: Any, x: View) -> Views:
    """With symbolic sizes, JAX writes `x[..., 8:]` and `x[..., ::2]` as gathers."""
    numbers, indices = eqn.params["dimension_numbers"], graph.integers(eqn.invars[1])
    if indices is None or indices.ndim > 2 or numbers.operand_batching_dims:
        return [None]
    have, want = graph.shape(eqn.invars[0]), list(graph.capacities.shape(eqn.params["slice_sizes"]))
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
            if start < 0 or graph.capacities.bounds.range(spare)[0] < 0:
                return [None]
        elif indices.ndim != 1 and spare != 0:
            return [None]
    view = _window(x, have, starts, tuple(want), steps)
    return [view and view.with_axes(view.axes[axis] for axis in order)]
