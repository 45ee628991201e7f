"""Gathers, and turning back into slices those that stand for one.

With a symbolic size, `jnp` indexing emits a gather where a static size would get a slice. XLA does
not always undo that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxlib.mlir.dialects import stablehlo

from polyshape.lowering.dims import Shape, Size
from polyshape.lowering.program import Ramp, Value, array_attribute
from polyshape.lowering.rules.dynamic import static_slice
from polyshape.lowering.rules.elementwise import ramp_of
from polyshape.lowering.site import OpSite, rule


@rule("gather", "dynamic_gather")
def gather(site: OpSite, x: Value, indices: Value, window: Value | None = None) -> list[Value]:
    numbers = stablehlo.GatherDimensionNumbers(site.attribute("dimension_numbers"))
    sizes: Sequence[Size] = (
        site.ints("slice_sizes") if window is None else site.sizes(window, "slice sizes")
    )
    batch = [d for i, d in enumerate(indices.dims) if i != numbers.index_vector_dim]
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    windows = [axis for axis in range(len(sizes)) if axis not in dropped]
    # Each result axis is an operand axis ("window", i), or an axis of the indices ("batch", i).
    origins = [("batch", i) for i in range(len(batch))]
    for position, axis in zip(numbers.offset_dims, windows, strict=True):
        origins.insert(position, ("window", axis))
    shape = tuple(sizes[i] if kind == "window" else batch[i] for kind, i in origins)

    if 0 in x.dims or 0 in shape:
        return [site.zeros(site.results([shape])[0])]
    ramps = _index_ramps(indices, numbers)
    if ramps is not None and site.attribute("sdy.sharding") is None:
        sliced = _as_slice(site, x, numbers, ramps, sizes, batch, origins, shape)
        if sliced is not None:
            return [sliced]
    return site.emit(
        [shape],
        name="stablehlo.gather",
        operands=[x, indices],
        attributes={"slice_sizes": array_attribute(sizes)},
    )


def _index_ramps(indices: Value, numbers: Any) -> Sequence[Ramp] | None:
    """A ramp for each component of the index vector, if the indices are that regular."""
    if numbers.operand_batching_dims or numbers.index_vector_dim != len(indices.dims) - 1:
        return None
    if indices.known is not None and len(indices.dims) == 1:
        return [Ramp(start, (0,)) for start in indices.known.flat]
    if indices.dims[-1] == 1:
        ramp = ramp_of(indices)
        return None if ramp is None else [ramp]
    return indices.ramps if indices.ramps and len(indices.ramps) == indices.dims[-1] else None


def _as_slice(
    site: OpSite,
    x: Value,
    numbers: Any,
    ramps: Sequence[Ramp],
    sizes: Sequence[Size],
    batch: Sequence[Size],
    origins: Sequence[tuple[str, int]],
    shape: Shape,
) -> Value | None:
    starts: list[Size] = [0] * len(sizes)
    strides: list[Size] = [1] * len(sizes)
    counts = list(sizes)
    walked: dict[int, int] = {}  # The operand axis along which each batch axis moves.
    backwards = []
    for axis, ramp in zip(numbers.start_index_map, ramps, strict=True):
        starts[axis] = ramp.start
        for i, step in enumerate(ramp.steps[:-1]):
            if step == 0 or batch[i] == 1:
                continue
            if not isinstance(step, int) or sizes[axis] != 1:
                return None
            if i in walked or axis in walked.values():
                return None
            walked[i], counts[axis], strides[axis] = axis, batch[i], abs(step)
            if step < 0:
                starts[axis] += step * (batch[i] - 1)
                backwards.append(axis)
    if any(size != 1 and i not in walked for i, size in enumerate(batch)):
        return None
    limits = [a + (n - 1) * s + 1 for a, n, s in zip(starts, counts, strides, strict=True)]
    # A gather clamps what is out of bounds, so the slice equals it only within them.
    if not site.lifter.assume(*starts, *(d - end for d, end in zip(x.dims, limits, strict=True))):
        return None

    result = static_slice(site, x, Value(tuple(counts), x.element), starts, limits, strides)
    if backwards:
        result = site.build(
            "reverse", [result], result.fresh(), dimensions=array_attribute(backwards)
        )
    order = [
        walked[i] if kind == "batch" else i
        for (kind, i), size in zip(origins, shape, strict=True)
        if size != 1
    ]
    if order != sorted(order):
        order += [axis for axis in range(len(sizes)) if axis not in order]
        moved = Value(tuple(counts[axis] for axis in order), x.element)
        result = site.build("transpose", [result], moved, permutation=array_attribute(order))
    if result.shape == shape:
        return result
    return site.build("reshape", [result], site.results([shape])[0])
