"""A model's backward programs, one for each variant and each group of results that is asked for.

A result that is not differentiated has to stay out of the backward pass. A cotangent of zeros is
not enough: zero times an infinite derivative, as in a metric beside the loss, is NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from polyshape.ir.variant import Group, Variant
from polyshape.runtime.runner import Runner

# Of more float results than this, only the first is stored by itself.
MAX_STORED_SINGLY = 4


class Pullback(NamedTuple):
    """One backward program, and the constants that it closes over."""

    runner: Runner
    constants: Sequence[Any]


class Backward:
    """The backward programs of one model, made when they are first needed or read from a file.

    Args:
        make: Builds the program of a variant's number and a group. None for a loaded model.
        stored: The programs that the file held.
    """

    def __init__(
        self,
        make: Callable[[int, Group], Pullback] | None,
        stored: Mapping[tuple[int, Group], Pullback] | None = None,
    ) -> None:
        self._make = make
        self._programs: dict[tuple[int, Group], Pullback] = dict(stored or {})
        self.is_stored = make is None

    def program(self, index: int, group: Group) -> Pullback:
        if (index, group) not in self._programs and self._make is not None:
            self._programs[index, group] = self._make(index, group)
        return self._programs[index, group]

    def groups(self, index: int, used: Group, floats: Group) -> list[Group]:
        """The groups whose gradients add up to that of the `used` results."""
        singles: list[Group] = [(i,) for i in used]
        for option in ([used], singles):
            if not self.is_stored or all((index, group) in self._programs for group in option):
                return option
        return [floats]

    def to_store(self, variants: Sequence[Variant]) -> dict[tuple[int, Group], Pullback]:
        if self.is_stored:
            return self._programs
        keys: list[tuple[int, Group]] = []
        for index, variant in enumerate(variants):
            floats = variant.float_results
            singles: Group = floats if len(floats) <= MAX_STORED_SINGLY else floats[:1]
            keys += [(index, floats), *((index, (i,)) for i in singles)]
        return {key: self.program(*key) for key in keys}
