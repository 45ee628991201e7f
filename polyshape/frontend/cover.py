"""Traces a function again and again, until each size and count has a trace or a reason to fail."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from polyshape.frontend.check.checker import Checker
from polyshape.frontend.symbolic.tracing import Failure, other_counts
from polyshape.inputs.dim import Dim
from polyshape.ir.sizes import Guard, Report
from polyshape.ir.trace import Trace
from polyshape.lowering.dims import Condition

# The outcomes of branching on symbolic sizes, for each choice of the concrete ones.
MAX_VARIANTS = 64


class TooManyPaths(Exception):
    """`guards` are those of the last trace."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        super().__init__(guards)
        self.guards = guards


def cover(
    checker: Checker,
    dims: Mapping[str, Dim],
    constraints: Sequence[Condition],
    example: Mapping[str, int] | None,
    fixed: Mapping[str, Report],
) -> Iterator[tuple[Trace | None, Failure | None]]:
    """Each trace, and each way to fail. With both, the trace has more ints than `fixed`."""
    covered = [[constraint.negated()] for constraint in constraints]
    traces: list[Trace] = []
    while True:
        point = other_counts(dims, covered)
        if point is None and example is not None:  # It may broadcast where others cannot.
            if not any(all(g.condition.holds(example) for g in t.guards) for t in traces):
                point = dict(example)
            example = None
        if point is None:
            return
        if max(len(traces), len(covered) // 5) >= MAX_VARIANTS:
            raise TooManyPaths(traces[-1].guards if traces else ())
        try:
            counts = {name: value for name, value in point.items() if name not in dims}
            own = checker.at_counts(counts) if counts else checker
            trace, cause = own.trace_at({name: point[name] for name in dims}, fixed)
        except Failure as failure:
            covered.append([guard.condition for guard in failure.guards])
            yield None, failure
        else:
            traces.append(trace)
            covered.append(trace.conditions)
            yield trace, cause
