"""A named dimension and the sizes that it admits."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from polyshape.bucketing.policies import checked_int
from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.dims.parse import RESERVED
from polyshape.lowering.errors import SpecError, Suggestion


@dataclasses.dataclass(frozen=True)
class Dim:
    """A dynamic dimension, for use in `dynamic_axes`.

    Attributes:
        name: Axes of one name have one size.
        min: The least size. 0 admits empty arrays.
        max: The greatest size, and the last bucket.
        multiple_of: Every size is a multiple of this.
        sizes: The only sizes. Code that needs a concrete size is traced once for each.
    """

    name: str
    _: dataclasses.KW_ONLY
    min: int = 1
    max: int | None = None
    multiple_of: int = 1
    sizes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        name = self.name
        if not isinstance(name, str) or not name.isidentifier() or name in (*RESERVED, "_"):
            raise SpecError(
                f"{name!r} cannot name a dimension.",
                Suggestion(f"use an identifier other than _, {', '.join(RESERVED)}."),
            )
        for field, least in (("min", 0), ("max", 0), ("multiple_of", 1)):
            if field != "max" or self.max is not None:
                value = checked_int(getattr(self, field), f"The {field} of {name!r}", least)
                object.__setattr__(self, field, value)
        if self.sizes is not None:
            if not isinstance(self.sizes, Iterable):
                raise SpecError(f"The sizes of {name!r} must be a list; got {self.sizes!r}.")
            sizes = tuple(sorted({checked_int(s, f"A size of {name!r}", 0) for s in self.sizes}))
            object.__setattr__(self, "sizes", sizes)
            if 0 in sizes and self.min == 1:
                object.__setattr__(self, "min", 0)
            limit = INT32_MAX if self.max is None else self.max
            if not sizes or any(s % self.multiple_of or not self.min <= s <= limit for s in sizes):
                raise SpecError(f"{self!r} needs sizes that meet its min, max and multiple_of.")
        if self.low > self.high:
            raise SpecError(f"No size meets the min, max and multiple_of of {self!r}.")

    @property
    def low(self) -> int:
        """The least size admitted."""
        return self.sizes[0] if self.sizes else self.min + -self.min % self.multiple_of

    @property
    def high(self) -> int:
        """The greatest size admitted."""
        limit = INT32_MAX if self.max is None else self.max
        return self.sizes[-1] if self.sizes else limit - limit % self.multiple_of

    @property
    def bounded(self) -> bool:
        """Whether it has a `max`, or lists its sizes."""
        return self.max is not None or self.sizes is not None

    def admits(self, size: int) -> bool:
        """Whether the dimension can have this size."""
        if self.sizes:
            return size in self.sizes
        return self.low <= size <= self.high and size % self.multiple_of == 0

    def __repr__(self) -> str:
        changed = [
            f", {f.name}={list(value) if isinstance(value, tuple) else value}"
            for f in dataclasses.fields(self)[1:]
            if (value := getattr(self, f.name)) != f.default
        ]
        return f'ps.Dim("{self.name}"{"".join(changed)})'
