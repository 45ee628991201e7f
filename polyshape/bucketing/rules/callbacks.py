"""Host callbacks. Their arguments are cropped on the host, so they never see padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from polyshape.bucketing import host
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.site import Site, rule
from polyshape.lowering.dims import Shape
from polyshape.lowering.types import Array


def _true_shapes(site: Site, shapes: Sequence[Shape]) -> list[Array]:
    return [jnp.array([site.value(size) for size in shape], np.int32) for shape in shapes]


def _cropped(values: Sequence[Array], shapes: Sequence[Array]) -> list[Array]:
    return [host.crop(x, np.asarray(s).tolist(), True) for x, s in zip(values, shapes, strict=True)]


@rule("debug_callback", "debug_print")
def debug(site: Site, *operands: Operand, **params: Any) -> list[Array]:
    original, primitive = site.eqn.params, site.eqn.primitive
    sizes = [size for _, size in params.get("static_args", ())]
    if any(not isinstance(size, str | int | float | type(None)) for size in sizes):
        site.refuse("formats a size on the host")

    def cropping(values: Sequence[Array], shapes: Sequence[Array]) -> None:
        primitive.impl(*_cropped(values, shapes), **original)

    ordered = params.get("ordered", "Ordered" in type(params.get("effect")).__name__)
    shapes = _true_shapes(site, [x.shape for x in operands])
    jax.debug.callback(cropping, [x.data for x in operands], shapes, ordered=ordered)
    return []


@rule("pure_callback", "io_callback")
def callback(site: Site, *operands: Operand, callback: Any, **params: Any) -> Any:
    specs = [
        jax.ShapeDtypeStruct(site.extents.shape(shape), aval.dtype)
        for shape, aval in zip(site.shapes, site.avals, strict=True)
    ]

    def cropping(
        values: Sequence[Array], shapes: Sequence[Array], expected: Sequence[Array]
    ) -> list[Array]:
        padded = []
        results = map(np.asarray, callback(*_cropped(values, shapes)))
        for result, shape, spec in zip(results, expected, specs, strict=True):
            promised = tuple(np.asarray(shape).tolist())
            if result.shape != promised:
                raise ValueError(f"A callback returned the shape {result.shape}, not {promised}.")
            padded.append(host.pad(result, spec.shape, result.dtype))
        return padded

    shapes = _true_shapes(site, [x.shape for x in operands])
    args = ([x.data for x in operands], shapes, _true_shapes(site, site.shapes))
    if site.name == "pure_callback":
        return jax.pure_callback(cropping, specs, *args)
    return jax.experimental.io_callback(cropping, specs, *args, ordered=params["ordered"])
