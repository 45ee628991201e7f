"""Convolutions and poolings, spelled as the kernel's first stage.

A convolution is a product: a row for each position, a column for each filter, and a term for each
tap and channel. Where all windows are inside the array, its left operand is a plain view. Otherwise
the kernel finds the taps that are outside, at true size, so nothing needs a mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polyshape.kernels.grouping.facts import ArrayFacts
from polyshape.kernels.grouping.nodes import Spelled, WindowView
from polyshape.kernels.grouping.views import AxisPart, Parts, StridedView, cut, repeated
from polyshape.kernels.packing import PANEL
from polyshape.kernels.plan import Stage
from polyshape.lowering.dims import Size, names
from polyshape.lowering.types import Equation, Var

POOLINGS = {
    "reduce_window_sum": (Stage.SUM, 0.0),
    "reduce_window_max": (Stage.MAX, -np.inf),
    "reduce_window_min": (Stage.MIN, np.inf),
}
SLIDING = ("conv_general_dilated", "pad", *POOLINGS)
# As in native/plan.h.
_MAX_WINDOWS = 8


class _Slide(NamedTuple):
    """How a window moves along the axis `source` of an operand, and `target` of the result."""

    source: int
    target: int
    taps: Size
    stride: Any
    dilation: Any
    spread: Any
    low: Size
    high: Size

    @property
    def stays_inside(self) -> bool:
        is_padded = self.low != 0 or not isinstance(self.high, int) or self.high > 0
        return not is_padded and self.spread == 1 and self.dilation > 0

    def reversed(self) -> _Slide:
        low = self.low - (self.taps - 1) * self.dilation
        return self._replace(dilation=-self.dilation, low=low)


def _slides(facts: ArrayFacts, *columns: Sequence[Any]) -> list[_Slide] | None:
    """From a sequence for each field, with the two paddings in pairs."""
    rows = ((*fields, *padding) for *fields, padding in zip(*columns, strict=True))
    slides = [_Slide(*facts.capacities.shape(row)) for row in rows]  # type: ignore[arg-type]
    is_fixed = not any(names(s.stride, s.dilation, s.spread) for s in slides)
    sizes = names(*(size for s in slides for size in (s.taps, s.low)))
    return slides if is_fixed and facts.capacities.computed.keys().isdisjoint(sizes) else None


def convolution(facts: ArrayFacts, eqn: Equation, skipped: set[Var]) -> Spelled | None:
    """Adds the variables that it does without to `skipped`."""
    params, (x, kernel), (result,) = eqn.params, eqn.invars, eqn.outvars
    (batch, feature, *sources), spec, (rows, columns, *targets) = params["dimension_numbers"]
    groups, outputs = params["feature_group_count"], facts.shape(result)[columns]
    taps = [kernel.aval.shape[axis] for axis in spec[2:]]
    fields = (params[k] for k in ("window_strides", "rhs_dilation", "lhs_dilation", "padding"))
    slides = _slides(facts, sources, targets, taps, *fields)
    if slides is None or params["batch_group_count"] != 1 or not isinstance(groups, int):
        return None
    x = _before_padding(facts, x, slides, 0.0, skipped)
    kernel, spec = _before_flips(facts, kernel, list(spec), slides, skipped)
    view, channels = facts.view(x), facts.shape(kernel)[spec[1]]
    by_group = cut(view.axes[feature], (groups, channels))
    if by_group is None or (groups > 1 and not isinstance(outputs, int)):
        return None
    each = outputs // groups
    is_depthwise = groups > 1 and channels == 1 and each < PANEL  # type: ignore[operator]
    others = repeated(facts.factors(result))
    summed = [facts.factors(kernel)[axis] for axis in (*spec[2:], spec[1])]

    left = [*others, *repeated(summed[:-1]), by_group[1]]
    left[rows] = view.axes[batch]
    if groups > 1:
        left[columns] = (*by_group[0], *_part(each))

    def arranged(weights: StridedView) -> StridedView:
        axes = [*others, *(weights.axes[axis] for axis in (*spec[2:], spec[1]))]
        axes[columns] = weights.axes[spec[0]]
        return weights.with_axes(axes)

    stage, right = Stage.SUM if is_depthwise else Stage.PRODUCT, facts.as_weights(kernel)
    spelled = Spelled(stage, view.with_axes(left), right.viewed(arranged), columns, summed)
    return _with_windows(facts, spelled, view, result, slides)


def pooling(facts: ArrayFacts, eqn: Equation, skipped: set[Var]) -> Spelled | None:
    (x,), (result,), (stage, neutral) = eqn.invars, eqn.outvars, POOLINGS[eqn.primitive.name]
    keys = "window_dimensions window_strides window_dilation base_dilation padding".split()
    axes = range(x.aval.ndim)
    found = _slides(facts, axes, axes, *(eqn.params[key] for key in keys)) or []
    still = [
        s.source for s in found if (s.taps, s.stride, s.spread, s.low, s.high) == (1, 1, 1, 0, 0)
    ]
    slides = [s for s in found if s.source not in still]
    choices = [axis for axis in still if facts.shape(x)[axis] != 1]
    if not choices or not slides:
        return None
    view = facts.view(_before_padding(facts, x, slides, neutral, skipped))
    inner = facts.innermost_axis(view)
    summed = [() if s.taps == 1 else (s.taps,) for s in slides]
    left = [
        view.axes[i] if i in still else parts
        for i, parts in enumerate(repeated(facts.factors(result)))
    ]
    columns = inner if inner in choices else choices[-1]
    spelled = Spelled(stage, view.with_axes([*left, *repeated(summed)]), None, columns, summed)
    return _with_windows(facts, spelled, view, result, slides)


def _part(size: Size, axis: int | None = None, step: int = 0) -> Parts:
    return () if size == 1 else (AxisPart(size, axis, step),)


def _with_windows(
    facts: ArrayFacts, spelled: Spelled, source: StridedView, result: Var, slides: Sequence[_Slide]
) -> Spelled | None:
    """So far, the left operand stands still along the windows' positions and taps."""
    factors, shape = facts.factors(result), facts.shape(result)
    sliding = [
        (source.axes[s.source], factors[s.target], spelled.summed[i]) for i, s in enumerate(slides)
    ]
    if len(slides) > _MAX_WINDOWS or any(len(each) > 1 for axes in sliding for each in axes):
        return None

    def moved(view: StridedView, i: int, along: AxisPart) -> StridedView:
        axes, s = list(view.axes), slides[i]
        axes[s.target] = _part(shape[s.target], along.axis, along.step * s.stride)
        axes[len(shape) + i] = _part(s.taps, along.axis, along.step * s.dilation)
        return view.with_axes(axes)

    extents = [parts[0] if parts else AxisPart(1) for parts, _, _ in sliding]
    if spelled.stage is Stage.PRODUCT and all(s.stays_inside for s in slides):
        for i, extent in enumerate(extents):
            spelled = spelled._replace(left=moved(spelled.left, i, extent))
        return spelled
    start = source.with_axes(repeated([*factors, *spelled.summed]))
    windows = [
        WindowView(extents[i], moved(start, i, AxisPart(1, 0, 1)), s.low, s.spread)
        for i, s in enumerate(slides)
    ]
    return spelled._replace(windows=windows)


def _before_padding(
    facts: ArrayFacts, x: Var, slides: list[_Slide], neutral: float, skipped: set[Var]
) -> Var:
    """The operand before any `pad` with the neutral value. The slides take that over."""
    while (eqn := facts.makers.get(x)) is not None and eqn.primitive.name == "pad":
        config = dict(enumerate(map(facts.capacities.shape, eqn.params["padding_config"])))
        own = [config.pop(s.source) for s in slides]
        least = min((facts.capacities.bounds.range(n)[0] for each in own for n in each), default=0)
        is_at_ends = all(
            each[2] == 0 and s.spread == 1 for each, s in zip(own, slides, strict=True)
        )
        is_elsewhere = any(each != (0, 0, 0) for each in config.values())
        if least < 0 or is_elsewhere or not is_at_ends or facts.scalar(eqn.invars[1]) != neutral:
            break
        if not facts.is_usable(eqn.invars[0]):
            break
        for i, (low, high, _) in enumerate(own):
            slides[i] = slides[i]._replace(low=slides[i].low + low, high=slides[i].high + high)
        skipped.add(x)
        x = eqn.invars[0]
    return x


def _before_flips(
    facts: ArrayFacts, kernel: Var, spec: list[int], slides: list[_Slide], skipped: set[Var]
) -> tuple[Var, list[int]]:
    """The kernel before its taps were reversed, as they are for a gradient, and its own `spec`."""
    while (eqn := facts.makers.get(kernel)) is not None:
        if eqn.primitive.name == "transpose":
            spec = [eqn.params["permutation"][axis] for axis in spec]
        elif eqn.primitive.name == "rev" and set(eqn.params["dimensions"]) <= set(spec[2:]):
            for i in (spec.index(axis) - 2 for axis in eqn.params["dimensions"]):
                slides[i] = slides[i].reversed()
            skipped.add(kernel)
        else:
            break
        kernel = eqn.invars[0]
    return kernel, spec
