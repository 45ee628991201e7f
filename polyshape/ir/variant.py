"""One trace of a function, as a call sees it: when it applies, and which programs run it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

from polyshape.bucketing.arrays import is_differentiable
from polyshape.bucketing.extents import to_jax
from polyshape.bucketing.rules.computed import UNBOUNDED
from polyshape.inputs.metadata import Sized
from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.trees import Tree
from polyshape.ir import wording
from polyshape.ir.checks import Check
from polyshape.ir.lookup import Filling, Lookup
from polyshape.ir.program import Kind, Program
from polyshape.ir.sizes import Guard, Report, Variable, capacities_at, with_rooms
from polyshape.kernels.grouping.work import Work
from polyshape.kernels.packing import Form
from polyshape.lowering.dims import INT32_MAX, Condition, Size, evaluate
from polyshape.lowering.errors import ShapeError
from polyshape.lowering.lifted import format_sizes, past_int32
from polyshape.lowering.types import Extent, Sharding

# For each leading axis of an array, the mesh axes that it is split over.
Spec: TypeAlias = tuple[tuple[str, ...], ...]
# Positions among a variant's results.
Group: TypeAlias = tuple[int, ...]


def spec_of(sharding: Sharding) -> Spec:
    """A `NamedSharding`'s spec. Any other sharding counts as replicated."""
    entries = getattr(sharding, "spec", ())
    return tuple(e if isinstance(e, tuple) else (e,) if isinstance(e, str) else () for e in entries)


def wrapping(sizes: Iterable[Size], values: Mapping[str, int]) -> list[Size]:
    """Those of the sizes that are past int32 at these values."""
    fits = {size: Condition.of(size * size, "<=", INT32_MAX**2) for size in sizes}
    return [size for size, condition in fits.items() if condition.negated().holds(values)]


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """The programs for the sizes at which some guards hold.

    Attributes:
        guards: The sizes of the dimensions at which it applies.
        outputs: The results' true shapes, in terms of `variables` and `computed`.
        computed: The data-dependent variables and their upper limits.
        deferred: Guards on those.
        sized: Those that have a capacity of their own, their *room*. The others have their limit.
        may_repeat: Whether a call may run again, once it knows them. An effect would forbid that.
        footprints: The bytes of the arrays whose sizes follow them.
        moved: Of a decoder's step, the results that take the state's old rows only by moving them.
        has_narrow_sums: Whether such a step adds up floats of under 32 bits.
        checks: If it has any, its programs return their code after the results.
        int32_sizes: Sizes that must fit in an int32.
        intermediates: Parts of sizes that the program divides or compares, as int32 too.
        reports: The dimensions that fell back.
        constants: The closed-over arrays that it takes, as positions in the model's list.
        programs: By kind. It has a padded or an exact one at least.
        why_no_exact: The reason, if there is no exact one.
        rows: A variable whose rows are proven to be independent of each other.
        shardings: How each output is laid out on the mesh, where that was asked for.
        lookup: If it was made from a template, what fills that in for each size.
        kernel_share: The share of the work that its padded programs offer to the kernels.
        left_to_xla: Of a heavy function, the ops that have the largest shares of the rest.
        packed: By position, the weights that the kernels take packed.
        work: What its padded program computes.
    """

    guards: Sequence[Guard]
    variables: Mapping[str, Variable]
    result: Tree
    outputs: Sequence[ArraySpec]
    computed: Mapping[str, Size] = dataclasses.field(default_factory=dict)
    deferred: Sequence[Guard] = ()
    sized: Sequence[str] = ()
    may_repeat: bool = False
    footprints: Sequence[Size] = ()
    moved: Sequence[int] = ()
    has_narrow_sums: bool = False
    checks: Sequence[Check] = ()
    int32_sizes: Sequence[Size] = ()
    intermediates: Sequence[Size] = ()
    reports: Mapping[str, Report] = dataclasses.field(default_factory=dict)
    constants: Sequence[int] = ()
    programs: Mapping[Kind, Sequence[Program]] = dataclasses.field(default_factory=dict)
    why_no_exact: str = ""
    rows: str | None = None
    shardings: Sequence[Spec | None] = ()
    lookup: Lookup | None = None
    kernel_share: float = 0.0
    left_to_xla: Sequence[tuple[str, float]] = ()
    packed: Mapping[int, Form] = dataclasses.field(default_factory=dict)
    work: Work = dataclasses.field(default_factory=Work)

    def program(self, kind: Kind) -> Program | None:
        """The first of a kind."""
        return next(iter(self.programs.get(kind, ())), None)

    @property
    def main(self) -> Program:
        """The first padded program, or else the exact one."""
        return (self.programs.get("padded") or self.programs["exact"])[0]

    def with_programs(self, kind: Kind, *programs: Program) -> Variant:
        """The variant with these as its programs of that kind, which may be none."""
        listed = {**self.programs, kind: programs}
        return dataclasses.replace(self, programs={k: each for k, each in listed.items() if each})

    @property
    def lanes_are_rows(self) -> bool:
        """Whether each lane of a ragged batch holds one row, and not a whole request."""
        return any(program.baked for program in self.programs.get("batched", ()))

    @property
    def row_dim(self) -> str:
        """The dimension of `rows`."""
        assert self.rows is not None
        return self.variables[self.rows].dim

    @property
    def float_results(self) -> Group:
        return tuple(i for i, spec in enumerate(self.outputs) if is_differentiable(spec.dtype))

    def applies(self, sizes: Mapping[str, int]) -> bool:
        if self.lookup is not None:
            return self.lookup.find(sizes) is not None
        return all(guard.condition.holds(sizes) for guard in self.guards)

    def admits(self, known: Mapping[str, int]) -> bool:
        """Whether its guards on data-dependent variables hold, as far as those are `known`."""
        conditions = (guard.condition for guard in self.deferred)
        return all(c.holds(known) for c in conditions if c.names <= known.keys())

    def filling(self, sizes: Mapping[str, int]) -> Filling:
        """What is particular to these sizes, at which the variant applies."""
        found = self.lookup and self.lookup.find(sizes)
        return found or Filling((), {}, (), self.result)

    def values(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return capacities_at(self.variables, {**sizes, **self.filling(sizes).values}, (), {})

    def capacities(
        self, sizes: Mapping[str, int], padded: Collection[str], buckets: Mapping[str, int]
    ) -> dict[str, int]:
        if self.lookup is not None and self.filling(sizes).values:
            buckets = {**buckets, **self.lookup.capacities(buckets)}
        return capacities_at(self.variables, sizes, padded, buckets)

    def result_at(self, sizes: Mapping[str, Extent]) -> Tree:
        """The result's structure, with true sizes in its metadata. They may be symbolic."""
        tree = self.filling(sizes).result
        if not tree.is_sized:
            return tree
        values = {n: v.value(sizes[v.dim]) for n, v in self.variables.items() if v.dim in sizes}
        return tree.map_metadata(lambda x: to_jax(x.size, values) if isinstance(x, Sized) else x)

    def largest(self, values: Mapping[str, int]) -> dict[str, int]:
        """`values`, with each data-dependent variable that they lack at its upper limit."""
        found = dict(values)
        for name, limit in self.computed.items():
            found.setdefault(name, evaluate(limit, found))
        return found

    def with_rooms(
        self, capacities: Mapping[str, int], wanted: Mapping[str, int]
    ) -> dict[str, int]:
        return with_rooms(self.computed, self.sized, capacities, wanted)

    def with_most_room(self, capacities: Mapping[str, int]) -> dict[str, int]:
        """For a run that cannot be made again."""
        return self.with_rooms(capacities, dict.fromkeys(self.sized, INT32_MAX))

    @property
    def unbounded(self) -> list[str]:
        """The data-dependent variables that no shape bounds."""
        return [name for name in self.sized if self.computed[name] == UNBOUNDED + 1]

    def check_int32(
        self, values: Mapping[str, int], shown: Mapping[str, int], are_true: bool = True
    ) -> None:
        """Refuses true sizes, or capacities, that would wrap around, before any is allocated."""
        largest = self.largest(dict.fromkeys(self.sized, 2) | dict(values))
        for size in (*self.int32_sizes, *(self.intermediates if are_true else ())):
            try:
                value = evaluate(size, largest)
            except ZeroDivisionError:
                if not are_true:  # No size is computed from capacities in this way.
                    continue
                what = f"The size {wording.shown(size, self.variables)}"
                raise ShapeError(f"{what} divides by zero at {format_sizes(shown)}.") from None
            if abs(value) > INT32_MAX:
                what = f"The size {wording.shown(size, self.variables)}"
                raise past_int32(what, value, shown, None)

    def check_counts(self, sizes: Mapping[str, int], counts: Mapping[str, int]) -> None:
        """The same for the numbers that follow from data-dependent variables, once known."""
        compared = [guard.condition.size for guard in self.deferred]
        for listed, known in (self.intermediates, self.values(sizes)), (compared, sizes):
            for size in listed:
                # A count of 0 may be a divisor in a branch that is not taken.
                with contextlib.suppress(ZeroDivisionError):
                    if abs(value := evaluate(size, {**known, **counts})) > INT32_MAX:
                        what = f"The size {wording.shown(size, self.variables)}"
                        raise past_int32(what, value, sizes, None)


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Sizes at which the function itself fails."""

    guards: Sequence[Guard]
    reason: str
    location: str | None
