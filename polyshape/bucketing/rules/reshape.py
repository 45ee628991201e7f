"""Reshapes, including those that merge or split padded axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from jax import lax

from polyshape.bucketing.operand import Layout, Operand, Order, regroup
from polyshape.bucketing.site import Site, rule
from polyshape.lowering.dims import Shape, product


def matching_runs(have: Shape, want: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Cuts two shapes without 1s into the shortest runs of axes with equal products."""
    while have and want:
        ends = {product(want[:j]): j for j in range(len(want) - 1, 0, -1)}
        i = next((i for i in range(1, len(have)) if product(have[:i]) in ends), None)
        if i is None:
            break
        j = ends[product(have[:i])]
        yield have[:i], want[:j]
        have, want = have[i:], want[j:]
    yield have, want


def reshaped(x: Operand, shape: Shape) -> Operand:
    extents = x.extents
    factors = (o if isinstance(o, tuple) else (d,) for d, o in zip(x.shape, x.layout, strict=True))
    source = tuple(size for sizes in factors for size in sizes if size != 1)
    groups = list(matching_runs(source, tuple(size for size in shape if size != 1)))

    data, flattened = x.data, False
    orders: list[Layout] = []
    for axis, (have, want) in enumerate(groups):
        same_extent = math.prod(extents.shape(have)) == math.prod(extents.shape(want))
        scattered = extents.is_padded(*have[1:])
        if same_extent and scattered and len(want) == 1:
            orders.append(have)
            continue
        orders += [Order.LEADING] * len(want)
        if not same_extent or scattered or extents.is_padded(*want[1:]):
            if not flattened:
                data = lax.reshape(data, [math.prod(extents.shape(sizes)) for sizes, _ in groups])
                flattened = True
            data = regroup(extents, data, axis, have, want)
    layout = [Order.LEADING if size == 1 else orders.pop(0) for size in shape]
    return Operand(extents, lax.reshape(data, extents.shape(shape)), shape, layout)


@rule("reshape", merged=True)
def reshape(site: Site, x: Operand, *, dimensions: Sequence[int] | None, **_: object) -> Operand:
    if dimensions is not None:
        shape, layout = ([items[axis] for axis in dimensions] for items in (x.shape, x.layout))
        x = Operand(site.extents, lax.transpose(x.data, dimensions), tuple(shape), layout)  # type: ignore[arg-type]
    return reshaped(x, site.shape)


@rule("tile")
def tile(site: Site, x: Operand, *, reps: Shape) -> Operand:
    shape = tuple(size for pair in zip(reps, x.shape, strict=True) for size in pair)
    copies = lax.broadcast_in_dim(x.data, site.extents.shape(shape), range(1, len(shape), 2))
    return reshaped(Operand(site.extents, copies, shape), site.shape)
