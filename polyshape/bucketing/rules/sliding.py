"""Reduces windows whose width, stride or dilation is known only at run time.

XLA's windows are static, so these are loops. The arrays have a neutral value around their data.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.lowering.types import Array, Extent

# Joins two lists of arrays, elementwise. The first is from earlier in the window.
Combine: TypeAlias = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]


class Window(NamedTuple):
    """The windows along one axis: true sizes, but for `count`, which is a capacity.

    The first window is at `start`. A position beyond either end of an array reads that end.
    """

    start: Array
    width: Array
    stride: Array
    dilation: Array
    count: Extent

    def pick(self, columns: Sequence[Array], axis: int, offset: Array) -> list[Array]:
        """The element at `offset` in each window."""
        index = lax.iota(np.int32, self.count) * self.stride + (self.start + offset * self.dilation)
        return [arrays.take(x, axis, index) for x in columns]


def by_doubling(
    combine: Combine, columns: Sequence[Array], windows: Mapping[int, Window]
) -> Sequence[Array]:
    """For an associative `combine`, which sees the elements in row-major order."""
    for axis in sorted(windows, reverse=True):
        columns = _double(combine, columns, axis, windows[axis])
    return columns


def _double(
    combine: Combine, columns: Sequence[Array], axis: int, window: Window
) -> Sequence[Array]:
    """Takes a step for each bit of the width: a window of 1 + 13 is joined from 1, 1, 4 and 8.

    `runs` holds the result for the `span` elements that start at each position.
    """
    rest = window.width - 1
    positions = lax.iota(np.int32, columns[0].shape[axis])

    def step(state: Any) -> Any:
        span, runs, totals = state
        joined = combine(totals, window.pick(runs, axis, 1 + (rest & (span - 1))))
        pairs = zip(joined, totals, strict=True)
        totals = [jnp.where(rest & span != 0, new, old) for new, old in pairs]
        later = [arrays.take(x, axis, positions + span * window.dilation) for x in runs]
        return 2 * span, list(combine(runs, later)), totals

    start = np.int32(1), list(columns), window.pick(columns, axis, np.int32(0))
    return lax.while_loop(lambda state: (state[0] > 0) & (state[0] <= rest), step, start)[2]


def one_by_one(
    combine: Combine,
    columns: Sequence[Array],
    initial: Sequence[Array],
    windows: Mapping[int, Window],
) -> Any:
    """For any `combine` of scalars: it starts at `initial`, and goes in row-major order."""
    shape = [windows[i].count if i in windows else n for i, n in enumerate(columns[0].shape)]
    for _ in shape:
        combine = jax.vmap(combine)

    def step(position: Array, totals: list[Array]) -> list[Array]:
        picked = columns
        for axis in sorted(windows, reverse=True):
            position, offset = jnp.divmod(position, windows[axis].width)
            picked = windows[axis].pick(picked, axis, offset)
        return list(combine(totals, picked))

    steps = jnp.stack([window.width for window in windows.values()]).prod(dtype=np.int32)
    return lax.fori_loop(np.int32(0), steps, step, [lax.broadcast(x, shape) for x in initial])
