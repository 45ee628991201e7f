"""The sizes that one trace stands for, in a form that JAX's reasoning can use.

Answering a comparison teaches JAX nothing, so what is known becomes a substitution or a
constraint. A multiple of 8 is traced as `8*k` (under the constraint `mod(n, 8) == 0` JAX cannot
even reshape), and a size that may be 0 as `k - 1`, since JAX's variables start at 1.

The ranges found here need not be exact: a variant checks them, and each guard, on every call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from polyshape.inputs.dim import Dim
from polyshape.ir.sizes import Guard, Symbols, Variable
from polyshape.lowering.dims import Bounds, Condition, Expr, Size, direction, names, substitute, var
from polyshape.lowering.dims.bounds import is_zero
from polyshape.lowering.dims.expr import terms_of

_MAX_PERIOD = 4096


def period(size: Size) -> int:
    """A step after which the changes of the sign of `size` repeat. A monotonic one has none."""
    is_monotonic = len(names(size)) == 1 and direction(size, min(names(size))) is not None
    return 1 if is_monotonic else _period_of_roundings(size)


def _period_of_roundings(size: Size) -> int:
    found = 1
    for atom in (atom for monomial in terms_of(size) for atom in monomial):
        own = math.lcm(*map(_period_of_roundings, atom.args))
        if atom.op in ("floordiv", "mod") and isinstance(divisor := atom.args[1], int):
            own *= divisor
        found = math.lcm(found, own)
    return min(found, _MAX_PERIOD)


def reach(holds: Callable[[int], bool], sizes: range) -> int:
    """The last of `sizes` in the run from the first on which `holds`, by doubling and halving."""
    good, stride = 0, 1
    while good + stride < len(sizes) and holds(sizes[good + stride]):
        good, stride = good + stride, stride * 2
    bad = min(good + stride, len(sizes))
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(sizes[middle]) else (good, middle)
    return sizes[good]


def _narrow(sizes: range, condition: Condition, name: str, point: int) -> range:
    """The evenly spaced sizes around `point` to which a condition on one name confines it."""

    def holds(size: int) -> bool:
        return condition.holds({name: size})

    step = sizes.step
    if condition.op == "!=":
        if direction(condition.size, name) is None:
            return sizes
        return sizes[not holds(sizes[0]) : len(sizes) - (not holds(sizes[-1]))]
    cycle = math.lcm(period(condition.size), step)
    repeats = holds(point + cycle) and holds(point + 2 * cycle)
    if repeats and not all(map(holds, range(point, point + cycle, step))):
        if condition.op == "==":
            strides = (s for s in range(step, cycle + 1, step) if cycle % s == 0)
            stride = next(s for s in strides if all(map(holds, range(point, point + cycle, s))))
            lone = sum(map(holds, range(point, point + cycle, step))) == cycle // stride
            if lone:
                return range(point - (point - sizes[0]) // stride * stride, sizes.stop, stride)
        return sizes
    here = sizes.index(point)
    return range(reach(holds, sizes[here::-1]), reach(holds, sizes[here:]) + 1, step)


class Region:
    """The sizes around `point` that meet `facts`, with the `fixed` dimensions at `point` itself.

    Attributes:
        spans: The sizes of each dimension.
        symbols: The variables to trace with.
        guards: What the dimensions must meet, beyond their declared limits and `facts`.
    """

    def __init__(
        self,
        dims: Mapping[str, Dim],
        facts: Sequence[Guard],
        point: Mapping[str, int],
        fixed: Collection[str],
    ) -> None:
        declared = {n: range(d.low, d.high + 1, d.multiple_of) for n, d in dims.items()}
        spans = declared | {n: range(point[n], point[n] + 1) for n in fixed}
        tied: dict[str, Size] = {}
        conditions = [fact.condition for fact in facts if fact.condition.names <= dims.keys()]
        blame: dict[str, str | None] = {}
        for _ in range(2):  # What one fact fixes may let an earlier one be used.
            for fact in facts:
                if not fact.condition.names <= dims.keys():
                    continue
                size = substitute(fact.condition.size, tied)
                size = substitute(size, {n: spans[n][0] for n in names(size) if len(spans[n]) == 1})
                if len(names(size)) == 1:
                    (name,) = names(size)
                    span = _narrow(
                        spans[name], Condition(size, fact.condition.op), name, point[name]
                    )
                    if span != spans[name]:
                        spans[name], blame[name] = span, fact.location
                elif fact.condition.op == "==" and (tie := _solve_for_one(size, list(dims))):
                    tied = {n: substitute(s, dict([tie])) for n, s in tied.items()} | dict([tie])

        self.spans = spans
        self._bounds = Bounds({name: (span[0], span[-1]) for name, span in spans.items()})
        self._variables: dict[str, Variable] = {}
        self._sizes: dict[str, Size] = {}
        self.guards: list[Guard] = []
        for name, span in spans.items():
            if name not in tied:
                self._add_variable(name, span, dims)
            self.guards += [Guard(c, blame.get(name)) for c in _limits(name, span, declared[name])]
        self._sizes |= {name: substitute(size, self._sizes) for name, size in tied.items()}
        conditions = [c for c in conditions if c.op == ">=" and len(c.names) > 1]
        conditions += [Condition.of(var(name), ">=", spans[name][0]) for name in tied]
        conditions += [Condition.of(var(n), "<=", spans[n][-1]) for n in tied if dims[n].bounded]
        relations = (Condition(substitute(c.size, self._sizes), ">=") for c in conditions)
        open_relations = [c for c in dict.fromkeys(relations) if c.names]
        self.symbols = Symbols(self._variables, self._sizes, open_relations)

    def _add_variable(self, dim: str, span: range, taken: Collection[str]) -> None:
        if len(span) == 1:
            self._sizes[dim] = span[0]
            return
        step = span.step
        offset = span[0] % step
        offset -= step * (span[0] == offset)
        name = dim
        if (step, offset) != (1, 0):
            name += f"_plus{-offset}" if offset < 0 else f"_minus{offset}" if offset else ""
            name += f"_div{step}" if step > 1 else ""
            while name in taken:
                name += "_"
        low, high = ((size - offset) // step for size in (span[0], span[-1]))
        self._variables[name] = Variable(dim, step, offset, low, high)
        self._sizes[dim] = step * var(name) + offset

    def implies(self, condition: Condition) -> bool:
        """Whether a condition follows from the ranges, and so from `guards`."""
        if not condition.names <= self.spans.keys():
            return False
        size = self._bounds.simplified(condition.size)
        if condition.op == "==" and is_zero(size):
            return True
        return self._bounds.decide(Condition(size, condition.op)) is True


def _solve_for_one(size: Size, order: Sequence[str]) -> tuple[str, Size] | None:
    """Solves `size == 0` for a name that it holds once; of `n == m + 1`, for the larger."""
    options = []
    for name in reversed(order):
        for sign in (1, -1):
            rest = var(name) - sign * size
            if name in names(size) and name not in names(rest):
                options.append((name, rest))
    return min(options, key=lambda o: sum(k < 0 for k in terms_of(o[1]).values()), default=None)


def _limits(name: str, span: range, declared: range) -> list[Condition]:
    n: Expr = var(name)
    if len(span) == 1:
        return [Condition.of(n, "==", span[0])] if len(declared) > 1 else []
    found = []
    if span[0] - span.step >= declared[0]:
        found.append(Condition.of(n, ">=", span[0]))
    if span[-1] + span.step <= declared[-1]:
        found.append(Condition.of(n, "<=", span[-1]))
    if span.step != declared.step:
        found.append(Condition.of(n % span.step, "==", span[0] % span.step))
    return found
