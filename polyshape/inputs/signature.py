"""The arrays that a program takes, and binding a call's shapes to the sizes of dimensions."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax

from polyshape.bucketing.extents import to_jax
from polyshape.inputs.dim import Dim
from polyshape.inputs.trees import Path, label
from polyshape.lowering.dims import (
    INT32_MAX,
    Bounds,
    Condition,
    Expr,
    Shape,
    Undetermined,
    evaluate,
    names,
    product,
    solve,
    var,
)
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.lowering.types import DType, Extent


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """The type of an array whose shape may hold expressions."""

    shape: Shape
    dtype: DType
    weak_type: bool = False

    def at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(evaluate(size, sizes) for size in self.shape)

    def struct(self, dims: Mapping[str, Extent]) -> jax.ShapeDtypeStruct:
        """Its type in JAX, where each name is an int or one of JAX's symbolic dimensions."""
        shape = [to_jax(size, dims) for size in self.shape]
        return jax.ShapeDtypeStruct(shape, self.dtype, weak_type=self.weak_type)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclasses.dataclass(frozen=True)
class Signature:
    """The array arguments of a function, and the sizes that they may have.

    Attributes:
        arrays: Each array argument by path, with its shape in terms of `dims`.
        constraints: What the sizes must meet, besides each `Dim`'s own limits.
        integers: Those of `arrays` that carry a Python int. See `integers.py`.
    """

    arrays: Mapping[Path, ArraySpec]
    dims: Mapping[str, Dim]
    constraints: tuple[Condition, ...] = ()
    integers: frozenset[Path] = frozenset()

    @functools.cached_property
    def dynamic_positions(self) -> tuple[int, ...]:
        """Those of the arrays that have a dynamic axis."""
        return tuple(i for i, spec in enumerate(self.arrays.values()) if names(*spec.shape))

    @functools.cached_property
    def integer_positions(self) -> dict[Path, int]:
        return {path: i for i, path in enumerate(self.arrays) if path in self.integers}

    def type_name(self, path: Path) -> str:
        """An argument's type as its caller knows it."""
        spec = self.arrays[path]
        return f"int({spec.shape[0]})" if path in self.integers else str(spec)

    @functools.cached_property
    def axes(self) -> dict[str, tuple[Path, int]]:
        """For each dimension that has one, the first axis whose size it is."""
        found: dict[str, tuple[Path, int]] = {}
        for path, spec in self.arrays.items():
            for axis, size in enumerate(spec.shape):
                if isinstance(size, Expr) and str(size) in self.dims:
                    found.setdefault(str(size), (path, axis))
        return found

    @functools.cached_property
    def limits(self) -> dict[str, int | None]:
        """The greatest size of each dimension, by its `Dim` and the constraints, if it has one."""
        ranges = {name: (dim.low, dim.high) for name, dim in self.dims.items()}
        gaps = [c.size for c in self.constraints if c.op != "!="]
        gaps += [-c.size for c in self.constraints if c.op == "=="]

        def is_past(name: str, size: int) -> bool:
            bounds = Bounds(collections.ChainMap({name: (size, ranges[name][1])}, ranges))
            return any(bounds.range(gap)[1] < 0 for gap in gaps if name in names(gap))

        for name in [
            n for n in self.dims if n in names(*gaps)
        ] * 2:  # One dimension's limit may give another's.
            low, high = ranges[name]
            count = bisect.bisect(range(low, high + 1), False, key=lambda n: is_past(name, n))
            ranges[name] = low, max(low + count - 1, low)
        return {
            name: high if self.dims[name].bounded or high < INT32_MAX // 4096 else None
            for name, (_, high) in ranges.items()
        }

    def admits(self, sizes: Mapping[str, int]) -> bool:
        within = all(dim.admits(sizes[name]) for name, dim in self.dims.items())
        return within and all(constraint.holds(sizes) for constraint in self.constraints)

    def bind(self, shapes: Sequence[tuple[int, ...] | int]) -> dict[str, int]:
        """The sizes of the dimensions, from each array's shape or its element count."""
        known: dict[str, int] = {}
        equations: list[tuple[Expr, int, str]] = []
        for (path, spec), shape in zip(self.arrays.items(), shapes, strict=True):
            if shape == spec.shape:
                continue
            if isinstance(shape, int):
                observed = [(product(spec.shape), shape, f"{label(path)} has {shape} elements")]
            elif path in self.integers:
                observed = [(spec.shape[0], shape[0], f"the argument {label(path)} is {shape[0]}")]
            elif len(shape) != len(spec.shape):
                raise ShapeError(
                    f"The argument {label(path)} must have rank {len(spec.shape)}, as in {spec}; "
                    f"it has rank {len(shape)} and shape {shape}."
                )
            else:
                observed = [
                    (size, got, f"axis {axis} of {label(path)} has size {got}")
                    for axis, (size, got) in enumerate(zip(spec.shape, shape, strict=True))
                ]
            for size, got, fact in observed:
                if isinstance(size, Expr):
                    equations.append((size, got, fact))
                    if str(size) in self.dims:
                        known.setdefault(str(size), got)
                elif size != got:
                    raise ShapeError(
                        f"Expected {spec}, in which that is {size}, but {fact}.",
                        Suggestion("to let an axis vary, name it in dynamic_axes."),
                    )
        if len(known) < len(self.dims):
            known = self._solve(equations)
        for size, got, fact in equations:
            if not Condition.of(size, "==", got).holds(known):
                origins = [f for s, _, f in equations if s.names & size.names and f != fact][:1]
                raise ShapeError(
                    f"One name is one size, but {fact} where {size} is {evaluate(size, known)}: "
                    f"{''.join(origins)}.",
                    Suggestion("if these axes may differ, give them different names."),
                )
        return self.check(known)

    def _solve(self, equations: Sequence[tuple[Expr, int, str]]) -> dict[str, int]:
        conditions = [Condition.of(size, "==", got) for size, got, _ in equations]
        facts = "; ".join(f"{fact}, which is {size}" for size, _, fact in equations)
        limits = [Condition.of(var(n) % d.multiple_of, "==", 0) for n, d in self.dims.items()]
        limits += [
            Condition.of(product(var(n) - size for size in d.sizes), "==", 0)
            for n, d in self.dims.items()
            if d.sizes and len(d.sizes) <= 16
        ]
        try:
            ranges = {name: (dim.low, dim.high) for name, dim in self.dims.items()}
            found = solve([*conditions, *limits, *self.constraints], ranges)
        except Undetermined as error:
            both = " and ".join(f"({format_sizes(sizes)})" for sizes in error.examples)
            raise ShapeError(
                f"The sizes are not determined: {facts}. "
                + (f"Both {both} fit." if both else "The search for them gave up."),
                Suggestion("give each dimension an axis of its own, and pass shaped arrays."),
            ) from None
        if found is None:
            declared = ", ".join(map(str, (*self.dims.values(), *self.constraints)))
            raise ShapeError(f"No sizes fit: {facts}. The limits are {declared}.")
        return found

    def check(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """`sizes`, in order, once they are known to meet all limits."""
        for name in self.dims:
            self.check_size(name, sizes[name])
        for constraint in self.constraints:
            if not constraint.holds(sizes):
                involved = {n: sizes[n] for n in self.dims if n in constraint.names}
                raise ShapeError(
                    f"The constraint {constraint} does not hold at {format_sizes(involved)}"
                    f"{''.join(map(self.origin, involved))}."
                )
        return {name: sizes[name] for name in self.dims}

    def check_size(self, name: str, size: int) -> None:
        if not self.dims[name].admits(size):
            self._refuse(self.dims[name], size)

    def origin(self, name: str) -> str:
        if name not in self.axes:
            return ""
        path, axis = self.axes[name]
        if path in self.integers:
            return f" ({name} is the argument {label(path)})"
        return f" ({name} is axis {axis} of {label(path)})"

    def _refuse(self, dim: Dim, size: int) -> NoReturn:
        change: dict[str, Any]
        if not 0 <= size <= INT32_MAX:
            raise ShapeError(
                f"{dim.name}={size} is outside int32's 0 to {INT32_MAX}{self.origin(dim.name)}."
            )
        if dim.sizes:
            expected, change = f"one of {list(dim.sizes)}", {"sizes": (*dim.sizes, size)}
            change |= {"min": min(dim.min, size), "max": None, "multiple_of": 1}
        elif size % dim.multiple_of:
            expected, change = f"a multiple of {dim.multiple_of}", {"multiple_of": 1}
        elif size < dim.low:
            expected, change = f"at least {dim.low}", {"min": size}
        else:
            expected, change = f"at most {dim.high}", {"max": size}
        raise ShapeError(
            f"{dim.name} must be {expected}, but is {size}{self.origin(dim.name)}.",
            self.suggest("export with", dataclasses.replace(dim, **change)),
        )

    def suggest(self, verb: str, *changed: Dim) -> Suggestion:
        """The advice to declare dimensions in another way, with `dynamic_axes` to match."""
        dims = {**self.dims, **{dim.name: dim for dim in changed}}
        entries: dict[str, Any] = {
            label(path): {
                axis: dims.get(str(size), str(size))
                for axis, size in enumerate(spec.shape)
                if isinstance(size, Expr)
            }
            for path, spec in self.arrays.items()
            if names(*spec.shape)
        }
        entries |= {label(path): entries[label(path)][0] for path in self.integers}
        text = f"{verb} {' and '.join(map(repr, changed))} in dynamic_axes."
        possible = all(dim.name in self.axes for dim in changed)
        return Suggestion(text, {"dynamic_axes": entries} if possible else {})
