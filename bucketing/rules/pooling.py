"""Windowed reductions and their derivatives."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules.reductions import as_reducer, neutral, skipping_padding
from polyshape.bucketing.rules.slicing import spread
from polyshape.bucketing.site import Site, rule
from polyshape.lowering.dims import Shape

_LIMIT = "a window that covers part of an axis"


class _Windows:
    """Lays an operand out so that windows need no padding along the padded axes that they cross.

    Attributes:
        axes: Those axes.
        params: The window parameters for the arrays that `place` returns.
    """

    def __init__(self, site: Site, x: Operand, counts: Shape, params: dict[str, Any]) -> None:
        self._site = site
        ones = (1,) * x.ndim
        window, strides = list(params["window_dimensions"]), list(params["window_strides"])
        base = list(params.get("base_dilation", ones))
        dilation, padding = params.get("window_dilation", ones), list(params["padding"])
        self._moves = {}
        for i, (low, high) in enumerate(padding):
            untouched = (window[i], strides[i], base[i], low, high) == (1, 1, 1, 0, 0)
            if untouched or not site.is_padded(x.shape[i], window[i], strides[i], low, high):
                continue
            if (window[i], base[i], dilation[i], low, high) == (x.shape[i], 1, 1, 0, 0):
                strides[i] = 1  # Global pooling: one window, at any stride.
            else:
                site.require_unpadded("window", window[i], strides[i], dilation[i])
            span = (site.capacity(window[i]) - 1) * site.capacity(dilation[i]) + 1
            extent = (site.capacity(counts[i]) - 1) * site.capacity(strides[i]) + span
            self._moves[i] = (low, base[i] - 1, extent)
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

    def place(self, x: Operand, fill: Any) -> Any:
        data = x.masked(fill, self.axes)
        for axis, (low, interior, extent) in self._moves.items():
            data = spread(self._site, data, axis, interior, fill)
            data = self._site.shift(data, axis, low, extent, fill)
        return data

    def restore(self, data: Any, x: Operand) -> Any:
        """Undoes `place`'s shift."""
        for axis, (low, _, _) in self._moves.items():
            data = self._site.shift(data, axis, -low, x.data.shape[axis])
        return data


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min", limit=_LIMIT)
def pool(site: Site, x: Operand, **params: Any) -> Any:
    windows = _Windows(site, x, site.shape, params)
    return site.bind(windows.place(x, neutral(site.name, x.dtype)), **windows.params)


@rule("reduce_window", limit=_LIMIT)
def reduce_window(site: Site, *operands: Operand, jaxpr: Any, **params: Any) -> Any:
    count = len(operands) // 2
    x = operands[0]
    windows = _Windows(site, x, site.shape, params)
    real = windows.place(x.like(lax.full(x.data.shape, True)), False)
    columns = (real, *(windows.place(column, 0) for column in operands[:count]))
    initial = (np.True_, *(value.data for value in operands[count:]))
    reducer = skipping_padding(as_reducer(site, jaxpr))
    return lax.reduce_window(columns, initial, reducer, **windows.params)[1:]


def _never_selected(x: Operand, select_prim: Any) -> Any:
    return arrays.extreme(x.dtype, -1 if select_prim.name == "ge" else 1)


@rule("select_and_scatter_add", limit=_LIMIT)
def pool_vjp(site: Site, source: Operand, x: Operand, *, select_prim: Any, **params: Any) -> Any:
    windows = _Windows(site, x, source.shape, params)
    placed = windows.place(x, _never_selected(x, select_prim))
    return windows.restore(site.bind(source.masked(0, windows.axes), placed, **windows.params), x)


@rule("select_and_gather_add", limit=_LIMIT)
def pool_jvp(site: Site, tangent: Operand, x: Operand, *, select_prim: Any, **params: Any) -> Any:
    windows = _Windows(site, x, site.shape, params)
    placed = windows.place(x, _never_selected(x, select_prim))
    return site.bind(windows.place(tangent, 0), placed, **windows.params)
