"""A model's backward programs, and which of them serves the results that are differentiated.

The other results have to stay out of the backward pass. A cotangent of zeros is not enough: zero
times an infinite derivative, as in a metric beside the loss, is NaN. Nor do the gradients of single
results add up, since a `custom_vjp` that clips must see the sum of their cotangents.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from polyshape.ir.package import Package
from polyshape.ir.variant import Group, Variant
from polyshape.lowering.errors import NotSelective
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.placement import Placement
from polyshape.runtime.calling.runner import Runner

# Without a selective program, and of more float results than this, only the first is stored alone.
MAX_STORED_SINGLY = 4


class Part(NamedTuple):
    """What a backward program is for.

    Attributes:
        variant: Its number.
        results: Those whose cotangents it takes.
        selective: Whether it also takes a bool for each, and leaves out those that are False.
    """

    variant: int
    results: Group
    selective: bool = False


class Pullback(NamedTuple):
    """One backward program, and the constants that it closes over."""

    runner: Runner
    constants: Sequence[Array]


def runner_beside(forward: Runner, package: Package) -> Runner:
    """That of a backward program: on the model's devices, with its buckets and its store."""
    model, placement = forward.package, forward.placement
    if not package.built_in:
        chosen: dict[str, Any] = {k: getattr(model, k) for k in ("policies", "defaults", "coarse")}
        package = dataclasses.replace(package, **chosen)
    where = Placement(package, placement.mesh or placement.devices[0], not placement.why_no_kernels)
    return Runner(package, where, forward.store)


class Backward:
    """The backward programs of one model, made when they are first needed or read from a file.

    Args:
        make: Builds a program. None for a loaded model.
        stored: The programs that the file held.
        is_whole: Whether `make` has only the program for all results, as a `jax.export` artifact.
    """

    def __init__(
        self,
        make: Callable[[Part], Pullback] | None,
        stored: Mapping[Part, Pullback] | None = None,
        is_whole: bool = False,
    ) -> None:
        self._make = make
        self._programs: dict[Part, Pullback] = dict(stored or {})
        self.is_stored = make is None or is_whole

    def program(self, part: Part) -> Pullback:
        if part not in self._programs and self._make is not None:
            self._programs[part] = self._make(part)
        return self._programs[part]

    def choose(self, variant: int, used: Group, floats: Group) -> Part:
        """The program for the `used` results. The last resort is the plain one for all `floats`."""
        exact, selective = Part(variant, used), Part(variant, floats, selective=True)
        if not self.is_stored or exact in self._programs:
            return exact
        return selective if selective in self._programs else Part(variant, floats)

    def selective(self, variant: int, used: Group, floats: Group) -> Part:
        """The program for a subset of the `used` results that is known only at run time."""
        part = Part(variant, floats if self.is_stored else used, selective=True)
        if self.is_stored and part not in self._programs:
            raise NotSelective("The function calls a model that has no selective program.")
        return part

    def to_store(self, variants: Sequence[Variant]) -> dict[Part, Pullback]:
        if self.is_stored:
            for index, variant in enumerate(variants) if self._make else ():
                self.program(Part(index, variant.float_results))
            return self._programs
        found: dict[Part, Pullback] = {}
        for index, variant in enumerate(variants):
            floats = variant.float_results
            try:
                part = Part(index, floats, selective=len(floats) > 1)
                found[part] = self.program(part)
            except NotSelective:
                singles = floats if len(floats) <= MAX_STORED_SINGLY else floats[:1]
                parts = [Part(index, floats), *(Part(index, (i,)) for i in singles)]
                found |= {part: self.program(part) for part in parts}
        return found
