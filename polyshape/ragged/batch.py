"""The mapped arguments of one call of `ps.vmap`: their examples, and the sizes of each."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from polyshape.frontend.symbolic import observer
from polyshape.inputs.dim import Dim
from polyshape.inputs.ragged import UNNAMED, Declared, Ragged, Room, example_shape, is_ragged
from polyshape.inputs.signature import ArraySpec
from polyshape.lowering.dims import Expr, Shape, substitute, var
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.types import Array, Extent
from polyshape.ragged.stacking import require_room

RENAME = Suggestion("if these axes may differ, give them different names.")


@dataclasses.dataclass
class Dimension:
    """One dimension in all leaves that have it. `sizes` has each distinct vector, by its leaf."""

    declared: Declared
    room: Room
    sizes: dict[str, Array]
    is_of_one_stack: bool = True

    @property
    def first(self) -> Array:
        return next(iter(self.sizes.values()))


class Batch:
    """Checks that the leaves fit together, as far as that is known while tracing.

    Args:
        leaves: By label, each `Ragged` and each plain array.

    Attributes:
        specs: By label, the type of one example's array.
        examples: How many there are.
        block: How many of them are packed together.
    """

    def __init__(self, leaves: Mapping[str, Any], location: str | None) -> None:
        self.leaves, self.location = leaves, location
        self.dimensions: dict[str, Dimension] = {}
        self.specs: dict[str, ArraySpec] = {}
        self._taken = {name for x in leaves.values() if is_ragged(x) for name in x.sizes}
        counts, blocks = {}, {}
        for label, x in leaves.items():
            aval = jax.typeof(x.data if is_ragged(x) else x)
            if is_ragged(x):
                shape = self._shape(label, x)
                counts[label] = next(iter(x.sizes.values())).shape[0]
                blocks[label] = Room.of(next(iter(x.carriers.values()))).block
            elif aval.shape:
                counts[label], shape = aval.shape[0], aval.shape[1:]
            else:
                raise ShapeError(
                    f"ps.vmap maps {label}, which is a scalar.",
                    Suggestion("give it None in in_axes."),
                    location=location,
                )
            self.specs[label] = ArraySpec(tuple(map(_concrete, shape)), aval.dtype, aval.weak_type)
        self.examples = self._common(counts, "examples", "give shared arguments None in in_axes.")
        self.block = self._common(
            blocks or counts, "examples in a shard", "stack with equal shards=."
        )
        for name, dimension in self.dimensions.items():
            self._compare_on_host(name, dimension)

    def dims(self) -> dict[str, Dim]:
        """To trace with. Paths past the longest size are left out, unless that may be symbolic."""
        dims = {name: each.declared.dim for name, each in self.dimensions.items()}
        for name, dim in dims.items():
            longest = self.dimensions[name].room.longest
            if observer.current.get() is None and isinstance(longest, int) and longest < dim.high:
                sizes = dim.sizes and [size for size in dim.sizes if size <= longest]
                dims[name] = dataclasses.replace(dim, max=longest, sizes=sizes)
        return dims

    def _shape(self, label: str, x: Ragged) -> Shape:
        shape, renamed = example_shape(x), {}
        for dim, siblings in x.declared:
            sizes, name = x.sizes[dim.name], dim.name
            if sizes.dtype != np.int32:
                raise ShapeError(
                    f"The sizes of {label} have become {sizes.dtype}.",
                    Suggestion("change only a ps.Ragged's data, as x.with_data(...) does."),
                    location=self.location,
                )
            if name.startswith(UNNAMED):  # Two of these are one only if their sizes are one array.
                same = (n for n, each in self.dimensions.items() if each.first is sizes)
                name = next(same, None) or self.unnamed()
                renamed[dim.name] = var(name)
            declared = Declared(dataclasses.replace(dim, name=name), siblings)
            room = Room.of(x.carriers[dim.name])
            found = self.dimensions.setdefault(name, Dimension(declared, room, {}))
            if not any(sizes is other for other in found.sizes.values()):
                found.sizes[label] = sizes
                found.is_of_one_stack &= declared == found.declared and len(found.sizes) <= siblings
        return tuple(
            substitute(size, renamed) if isinstance(size, Expr) else size for size in shape
        )

    def unnamed(self) -> str:
        """A name that no dimension has yet."""
        name = next(n for i in itertools.count() if (n := f"{UNNAMED}{i}") not in self._taken)
        self._taken.add(name)
        return name

    def _common(self, counts: Mapping[str, Extent], what: str, fix: str) -> Extent:
        if not counts:
            raise ShapeError("ps.vmap needs at least one array to map.", location=self.location)
        (first, count), *others = counts.items()
        for label, other in others:
            if other != count:
                raise ShapeError(
                    f"{first} has {count} {what}, but {label} has {other}.",
                    Suggestion(fix),
                    location=self.location,
                )
        return count

    def _compare_on_host(self, name: str, dimension: Dimension) -> None:
        if not are_known(dimension.sizes.values()):
            return
        (first, sizes), *others = dimension.sizes.items()
        room, known = dimension.room, np.asarray(sizes)
        if (
            isinstance(room.rows, int)
            and isinstance(room.longest, int)
            and room.block == len(known)
        ):
            require_room(known, room, first)
        for label, other in others:
            for i in np.flatnonzero(np.asarray(sizes) != np.asarray(other)):
                raise ShapeError(
                    f"One name is one size, but in example {i}, {name} is {sizes[i]} in {first} "
                    f"and {other[i]} in {label}.",
                    RENAME,
                    location=self.location,
                )
        dimension.sizes = {first: sizes}


def are_known(arrays: Iterable[Array]) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in arrays)


def _concrete(size: Any) -> Any:
    """An outer trace's symbolic size raises here, which makes that trace use a number."""
    return size if isinstance(size, Expr) else operator.index(size)
