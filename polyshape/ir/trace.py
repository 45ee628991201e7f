"""The result of tracing a function."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from polyshape.bucketing import survey
from polyshape.bucketing.extents import Capacities
from polyshape.bucketing.survey import Hole
from polyshape.inputs.trees import Tree
from polyshape.ir.checks import Check
from polyshape.ir.sizes import Guard, Report, Symbols, Variable
from polyshape.kernels.grouping.work import TYPICAL_SIZE, value_at
from polyshape.lowering import compat
from polyshape.lowering.dims import Condition, Size, names
from polyshape.lowering.types import Aval, Extent, Jaxpr

_MOST_TYPICAL = 1 << 16
# A call of a function of JAX, its symbolic sizes, and whether polyshape's own version was used.
Twin: TypeAlias = tuple[str, tuple[Extent, ...], bool]


@dataclasses.dataclass(frozen=True)
class Generalised:
    """What is open in a template, which is a trace that was made from concrete ones.

    Attributes:
        dims: The retraced dimensions that are variables in it.
        free: The variables for sizes that follow no formula.
        holes: They stand in the jaxpr for the constants that differ.
        source: One of the concrete traces.
    """

    dims: tuple[str, ...]
    free: tuple[str, ...]
    holes: tuple[Hole, ...]
    source: Trace


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """A jaxpr, and the sizes at which it is right.

    Attributes:
        jaxpr: Takes the weights and the arguments.
        written: The same as the function wrote it, which is what the check compares.
        result: The structure of what the function returned.
        symbols: The variables in its shapes.
        scope: JAX's scope for them.
        dims: JAX's own object for each variable, the data-dependent ones included.
        point: The sizes at which the code's questions about sizes were answered.
        facts: The answers, and the declared constraints.
        guards: What the dimensions must meet for this trace to be right.
        deferred: Guards on data-dependent sizes, which can only be checked after running.
        computed: The data-dependent variables, with their upper limits.
        aliases: For sizes that guards make equal, the one to use in place of the others.
        twins: Those that stood in.
        told_apart: The dimensions of which the code may have asked whether they are ints.
        stand_in: The trace to compare in its place, if it has one. See `Function.stand_in`.
        fixed: The dimensions that had to be concrete, and why.
        generalised: Set if it is a template.
        checks: If it has any, the jaxpr returns their code after the results, before the counts.
        inner: The data-dependent variables that are defined in a loop or a branch.
        tied: Those whose limit is their capacity, as the size of a carry's is its room.
        sized: Those that get a bucket of their own. The others have room for their limit.
        may_repeat: Whether a call may run it again, once a data-dependent size is known.
        original: The trace before it was made to report, or its unused ops dropped.
    """

    jaxpr: Jaxpr
    written: Jaxpr
    result: Tree
    symbols: Symbols
    scope: compat.Scope
    dims: Mapping[str, Extent]
    point: Mapping[str, int]
    facts: tuple[Guard, ...]
    guards: tuple[Guard, ...]
    deferred: tuple[Guard, ...]
    computed: Mapping[str, Size]
    aliases: Mapping[Size, Size]
    twins: tuple[Twin, ...] = ()
    told_apart: frozenset[str] = frozenset()
    stand_in: Trace | None = None
    fixed: Mapping[str, Report] = dataclasses.field(default_factory=dict)
    generalised: Generalised | None = None
    checks: tuple[Check, ...] = ()
    inner: frozenset[str] = frozenset()
    tied: frozenset[str] = frozenset()
    sized: tuple[str, ...] = ()
    may_repeat: bool = False
    original: Trace | None = None

    @property
    def results(self) -> Sequence[Aval]:
        """The types of what the function returns."""
        return self.jaxpr.out_avals[: len(self.result.root.array_paths())]  # type: ignore[no-any-return]

    @property
    def conditions(self) -> list[Condition]:
        """All that tells the calls which take this trace from those which take another."""
        listed = (guard.condition for guard in (*self.guards, *self.deferred))
        return [condition for condition in listed if condition.names.isdisjoint(self.inner)]

    @property
    def first(self) -> Trace:
        """The trace as the function gave it."""
        return self.original or (self if self.generalised is None else self.generalised.source)

    @property
    def variables(self) -> Mapping[str, Variable]:
        return self.symbols.variables

    def capacities(
        self, padded: Collection[str], grown: Mapping[Size, Size] | None = None
    ) -> Capacities:
        return Capacities(
            self.symbols.ranges, padded, self.computed, self.aliases, grown, self.sized
        )

    def typical_sizes(self, size: int = TYPICAL_SIZE) -> dict[str, int]:
        """Not the example's: what runs where should not depend on it.

        A dimension with a `multiple_of` gets that many steps, as each is likely a patch or a frame.
        One that windows shrink is doubled until they leave a quarter of that.
        """
        sizes = {name: min(max(size, v.low), v.high) for name, v in self.variables.items()}
        sizes |= dict.fromkeys(self.computed, size)
        for left in self._sizes_after_windows:
            highs = {
                n: min(v.high, _MOST_TYPICAL) for n, v in self.variables.items() if n in names(left)
            }
            while value_at(left, sizes) < size // 4 and any(sizes[n] < highs[n] for n in highs):
                sizes |= {n: max(min(2 * sizes[n], high), sizes[n]) for n, high in highs.items()}
        return sizes

    @functools.cached_property
    def _sizes_after_windows(self) -> list[Size]:
        return sorted(survey.sizes_after_windows(self.jaxpr), key=str)
