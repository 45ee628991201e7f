"""Finds the sizes and the variant of a call whose shapes may be an outer trace's symbolic ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from polyshape.bucketing.extents import to_jax
from polyshape.inputs.trees import label
from polyshape.ir.package import Package
from polyshape.ir.variant import Variant
from polyshape.lowering.dims import INT32_MAX, Condition, Size, names, substitute, var
from polyshape.lowering.errors import ShapeError
from polyshape.lowering.types import Extent


def bind(package: Package, shapes: Sequence[Sequence[Extent]]) -> tuple[dict[str, Extent], Variant]:
    if not all(isinstance(size, int) for shape in shapes for size in shape):
        return _symbolically(package, shapes)
    sizes = package.check_pinned(package.signature.bind([*map(tuple, shapes)]))
    return sizes, package.variant(sizes)


def meets(condition: Condition, sizes: Mapping[str, Extent]) -> bool:
    """During a polyshape trace, the comparison here becomes a guard of that trace."""
    size = to_jax(condition.size, sizes)
    return bool(size >= 0 if condition.op == ">=" else (size == 0) == (condition.op == "=="))


def _symbolically(
    package: Package, shapes: Sequence[Sequence[Extent]]
) -> tuple[dict[str, Extent], Variant]:
    signature = package.signature
    axes: list[tuple[Size, Extent]] = []
    for (path, spec), shape in zip(signature.arrays.items(), shapes, strict=True):
        if len(shape) != len(spec.shape):
            raise ShapeError(f"The argument {label(path)} must be {spec}; it has shape {shape}.")
        axes += zip(spec.shape, shape, strict=True)
    sizes: dict[str, Extent] = {}
    for size, actual in axes * len(signature.dims):
        if len(unknown := names(size) - sizes.keys()) == 1:
            (name,) = unknown
            start = substitute(size, {name: 0})
            slope = substitute(size, {name: 1}) - start
            if isinstance(slope, int) and slope and size == start + slope * var(name):
                sizes[name] = (actual - to_jax(start, sizes)) // slope
    if (
        len(sizes) < len(signature.dims)
        or package.vouched.dims
        or any(v.lookup for v in package.variants)
    ):
        raise TypeError(f"The model {package.name!r} needs concrete sizes")
    for i, (size, actual) in enumerate(axes):
        if not meets(Condition.of(size, "==", var(f"#{i}")), {**sizes, f"#{i}": actual}):
            raise ShapeError(
                f"The model {package.name!r} takes {size} where this call has {actual}."
            )
    limits = [*signature.constraints]
    limits += [Condition.of(var(name), "==", size) for name, size in package.pinned.items()]
    for name, dim in signature.dims.items():
        n = var(name)
        limits += [Condition.of(n, ">=", dim.low), Condition.of(n % dim.multiple_of, "==", 0)]
        if dim.high < INT32_MAX - dim.multiple_of:
            limits.append(Condition.of(n, "<=", dim.high))
        if dim.sizes and not any(meets(Condition.of(n, "==", s), sizes) for s in dim.sizes):
            raise ShapeError(f"The model {package.name!r} needs {dim!r}.")
    for limit in limits:
        if not meets(limit, sizes):
            raise ShapeError(f"The model {package.name!r} needs {limit}.")
    for variant in package.variants:
        if all(meets(guard.condition, sizes) for guard in variant.guards):
            if "exact" not in variant.programs:
                reason = variant.why_no_exact
                raise TypeError(f"The model {package.name!r} needs concrete sizes: {reason}")
            return {name: sizes[name] for name in signature.dims}, variant
    raise ShapeError(f"The function behind the model {package.name!r} fails at these sizes.")
