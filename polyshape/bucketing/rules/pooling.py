"""Windowed reductions and their derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules import sliding
from polyshape.bucketing.rules.reductions import (
    as_reducer,
    has_neutral,
    initial_of,
    neutral,
    reducer_of,
    skipping_padding,
)
from polyshape.bucketing.rules.slicing import padded_axis
from polyshape.bucketing.site import Site, rule
from polyshape.lowering.dims import INT32_MAX, Shape, Size
from polyshape.lowering.types import Array, Jaxpr

_LIMIT = "a dynamic stride together with dynamic padding, as under SAME"


class _Windows:
    """Lays an operand out so that windows need no padding along the padded axes that they cross.

    Attributes:
        axes: Those axes.
        params: The window parameters for the arrays that `place` returns.
        dynamic: The windows along each axis, if one's shape is padded, so that XLA cannot run it.
    """

    def __init__(self, site: Site, x: Operand, counts: Shape, params: dict[str, Any]) -> None:
        self._site = site
        ones = (1,) * x.ndim
        window, strides = list(params["window_dimensions"]), list(params["window_strides"])
        base = list(params.get("base_dilation", ones))
        dilation, padding = params.get("window_dilation", ones), list(params["padding"])
        crossed, is_dynamic = [], False
        for i, (low, high) in enumerate(padding):
            if (window[i], strides[i], base[i], low, high) == (1, 1, 1, 0, 0):
                continue
            crossed.append(i)
            if site.is_padded(strides[i]) and site.is_padded(low, high):
                # Under SAME, the capacity of the number of windows would be quadratic.
                site.refuse("has both a dynamic stride and dynamic padding", strides[i])
            is_global = (window[i], base[i], dilation[i], low, high) == (x.shape[i], 1, 1, 0, 0)
            if is_global and site.name != "select_and_scatter_add":  # Its window is never symbolic.
                strides[i] = 1  # Global pooling: one window, at any stride.
            elif site.is_padded(window[i], strides[i], dilation[i]):
                is_dynamic = True

        self._moves: dict[int, tuple[Size, Size, Array]] = {}
        self._margins: dict[int, Array] = {}
        self.dynamic: dict[int, sliding.Window] = {}
        for i in crossed:
            low, high = padding[i]
            span = (site.capacity(window[i]) - 1) * site.capacity(dilation[i]) + 1
            count = site.capacity(counts[i])
            if is_dynamic:
                # Room for one window before the data and one element after it stands for any
                # amount of padding.
                self._margins[i] = margin = 0 if low == 0 else span
                self._moves[i] = (0, base[i] - 1, site.capacity((x.shape[i] - 1) * base[i] + 1) + 1)
                start = jnp.asarray(margin, np.int32) - site.value(low)
                width, stride, step = map(site.value, (window[i], strides[i], dilation[i]))
                self.dynamic[i] = sliding.Window(start, width, stride, step, count)
            elif site.is_padded(x.shape[i], base[i], low, high):
                self._moves[i] = (low, base[i] - 1, (count - 1) * site.capacity(strides[i]) + span)
                base[i], padding[i] = 1, (0, 0)
        self.axes = list(self._moves)
        shape = site.extents.shape
        self.params = {
            "window_dimensions": shape(tuple(window)),
            "window_strides": shape(tuple(strides)),
            "padding": tuple(map(shape, padding)),
        }
        if "base_dilation" in params:
            self.params |= {"base_dilation": shape(tuple(base)), "window_dilation": shape(dilation)}

    def place(self, x: Operand, fill: Array) -> Array:
        data = x.masked(fill, self.axes)
        for axis, move in self._moves.items():
            data = padded_axis(self._site, data, axis, *move, fill)
        return arrays.pad_axes(data, {axis: (n, 0, 0) for axis, n in self._margins.items()}, fill)

    def real(self, x: Operand) -> Array:
        """True where `place` puts an element of `x`."""
        return self.place(x.like(lax.full(x.data.shape, True)), False)

    def reduce_real(
        self, combine: Callable[..., Any], operands: Sequence[Operand], initial: Sequence[Array]
    ) -> Any:
        """Reduces each window's real elements, as XLA passes over a window's own padding."""
        columns = (self.real(operands[0]), *(self.place(x, 0) for x in operands))
        reducer, start = skipping_padding(combine), (np.True_, *initial)
        if self.dynamic:
            return sliding.one_by_one(reducer, columns, start, self.dynamic)[1:]
        return lax.reduce_window(columns, start, reducer, **self.params)[1:]

    def restore(self, data: Array, x: Operand) -> Array:
        """Undoes `place`'s shift."""
        data = arrays.pad_axes(data, {axis: (-n, 0, 0) for axis, n in self._margins.items()})
        for axis, (low, _, _) in self._moves.items():
            data = self._site.shift(data, axis, -low, x.data.shape[axis])
        return data


def _spreads(x: Operand, core: Operand, params: dict[str, Any]) -> bool:
    """Whether each window has one element of `core`, as in the gradient of a global average."""
    steps = (*params["window_strides"], *params["base_dilation"], *params["window_dilation"])
    return (
        all(step == 1 for step in steps)
        and all(pair == (0, 0) for pair in params["padding"])
        and all(
            (inner, size) == (1, 2 * width - 1) or (inner, width) == (size, 1)
            for inner, size, width in zip(
                core.shape, x.shape, params["window_dimensions"], strict=True
            )
        )
    )


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min", limit=_LIMIT)
def pool(site: Site, x: Operand, **params: Any) -> Array:
    if site.name == "reduce_window_sum" and x.core is not None and _spreads(x, x.core, params):
        return jnp.broadcast_to(x.core.leading().data, site.extents.shape(site.shape))
    windows = _Windows(site, x, site.shape, params)
    combine = reducer_of(site.name)
    if windows.axes and not has_neutral(site.name, x.dtype):
        return windows.reduce_real(combine, [x], [initial_of(site.name, x.dtype)])
    placed = windows.place(x, neutral(site.name, x.dtype))
    if windows.dynamic:
        return sliding.by_doubling(lambda a, b: combine(*a, *b), [placed], windows.dynamic)
    return site.bind(placed, **windows.params)


@rule("reduce_window", limit=_LIMIT)
def reduce_window(site: Site, *operands: Operand, jaxpr: Jaxpr, **params: Any) -> Any:
    count = len(operands) // 2
    windows = _Windows(site, operands[0], site.shape, params)
    initial = [value.data for value in operands[count:]]
    return windows.reduce_real(as_reducer(site, jaxpr), operands[:count], initial)


def _never_selected(x: Operand, select_prim: core.Primitive) -> Array:
    return arrays.extreme(x.dtype, -1 if select_prim.name == "ge" else 1)


def _selection(select_prim: core.Primitive) -> sliding.Combine:
    """Joins two runs of a window, each `(has a NaN, the selected value, what goes with it...)`.

    XLA keeps its choice while `select_prim` holds, so it starts afresh at each NaN.
    """

    def combine(a: Array, b: Array) -> list[Array]:
        keep = select_prim.bind(a[1], b[1]) & ~b[0]
        return [a[0] | b[0], *(lax.select(keep, *pair) for pair in zip(a[1:], b[1:], strict=True))]

    return combine


def _whole_axes(x: Operand, params: dict[str, Any]) -> list[int]:
    """The axes of a global pooling, if it is one."""
    windows, strides = params["window_dimensions"], params["window_strides"]
    axes = [i for i in range(x.ndim) if (windows[i], strides[i]) != (1, 1)]
    is_global = all(windows[i] == x.shape[i] for i in axes)
    return axes if is_global and all(pair == (0, 0) for pair in params["padding"]) else []


def _to_the_chosen(
    source: Operand, x: Operand, axes: Sequence[int], select_prim: core.Primitive
) -> Array:
    """As `_selection`, with no loop: the first extreme after the last NaN, or else that NaN."""
    over: dict[str, Any] = {"axis": tuple(axes), "keepdims": True}
    real, position = x.real(axes), lax.full(x.data.shape, np.int32(0))
    for axis in axes:
        position = position * x.data.shape[axis] + lax.broadcasted_iota(
            np.int32, x.data.shape, axis
        )
    last_nan = jnp.where(real & jnp.isnan(x.data), position, -1).max(**over)
    is_open = real & (position > last_nan)
    values = arrays.where(is_open, x.data, _never_selected(x, select_prim))
    best = values.max(**over) if select_prim.name == "ge" else values.min(**over)
    first = jnp.where(is_open & (values == best), position, INT32_MAX).min(**over)
    chosen = jnp.where(first == INT32_MAX, last_nan, first)
    return arrays.where(position == chosen, jnp.broadcast_to(source.data, x.data.shape), 0)


@rule("select_and_scatter_add", limit=_LIMIT)
def pool_vjp(
    site: Site, source: Operand, x: Operand, *, select_prim: core.Primitive, **params: Any
) -> Array:
    if x.padded_axes(axes := _whole_axes(x, params)):
        return _to_the_chosen(source, x, axes, select_prim)
    windows = _Windows(site, x, source.shape, params)
    placed = windows.place(x, _never_selected(x, select_prim))
    amounts = source.masked(0, windows.axes)
    if not windows.dynamic:
        return windows.restore(site.bind(amounts, placed, **windows.params), x)
    grid = [lax.broadcasted_iota(np.int32, placed.shape, axis) for axis in range(x.ndim)]
    columns = [jnp.isnan(placed), placed, *grid]
    chosen = sliding.by_doubling(_selection(select_prim), columns, windows.dynamic)[2:]
    return windows.restore(jnp.zeros_like(placed).at[tuple(chosen)].add(amounts), x)


@rule("select_and_gather_add", limit=_LIMIT)
def pool_jvp(
    site: Site, tangent: Operand, x: Operand, *, select_prim: core.Primitive, **params: Any
) -> Array:
    """No fill would do: whatever follows a NaN is selected in its place."""
    windows = _Windows(site, x, site.shape, params)
    if not windows.axes:
        return site.bind(tangent.data, x.data, **windows.params)
    initial = np.array([-np.inf if select_prim.name == "ge" else np.inf, 0]).astype(x.dtype)
    if not windows.dynamic:

        def choose(a: Array, a_tangent: Array, b: Array, b_tangent: Array) -> list[Array]:
            keep = select_prim.bind(a, b)
            return [lax.select(keep, a, b), lax.select(keep, a_tangent, b_tangent)]

        return windows.reduce_real(choose, [x, tangent], list(initial))[1]
    join = skipping_padding(lambda *both: _selection(select_prim)(both[:3], both[3:]))
    placed = windows.place(x, 0)
    columns = [windows.real(x), jnp.isnan(placed), placed, windows.place(tangent, 0)]
    runs = sliding.by_doubling(join, columns, windows.dynamic)
    start = [lax.broadcast(value, runs[0].shape) for value in (np.True_, np.False_, *initial)]
    return join(start, runs)[3]
