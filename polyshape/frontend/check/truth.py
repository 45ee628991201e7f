"""Compares a trace with the one that the function gave at real ints."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from polyshape.frontend import frames
from polyshape.frontend.check import control  # noqa: F401  (It registers its forms.)
from polyshape.frontend.check.numbering import Numbering
from polyshape.frontend.check.values import Known, Value
from polyshape.inputs.metadata import Sized, replaced
from polyshape.ir.trace import Trace
from polyshape.lowering.types import Array, Equation


class Difference(NamedTuple):
    """Where two traces first part, as in "`div` in place of `mul`", and the user's line."""

    what: str
    location: str | None = None


class Truth:
    """What a trace at real ints computes. Later changes to its constants do not reach this."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._numbering = Numbering()
        self._values, self._types, self._statics = self._read(trace, trace.point)

    def difference(self, other: Trace) -> Difference | None:
        """How another trace differs, once it is given the sizes of this one."""
        try:
            values, types, statics = self._read(other, self.trace.point)
        except ZeroDivisionError:
            return Difference("a division by zero")
        if len(values) != len(self._values):
            return Difference(f"{len(values) - 1} results in place of {len(self._values) - 1}")
        where = frames.equation_location(*other.written.eqns[-1:])
        for pair in zip(values, self._values, strict=True):
            if self._differ(*pair):
                found = self._first(*pair)
                return found._replace(location=found.location or where)
        for kind, true in zip(types, self._types, strict=True):
            if kind != true:
                return Difference(f"a result of {kind} in place of {true}", where)
        return None if statics == self._statics else Difference("other static results", where)

    def _read(
        self, trace: Trace, sizes: Mapping[str, int]
    ) -> tuple[list[Value], list[str], Hashable]:
        at = self._numbering
        variables = {name: v.value(sizes[v.dim]) for name, v in trace.variables.items()}
        counts = {name: sizes.get(name, trace.point[name]) for name in trace.computed}
        values = at.read(trace.written, variables | counts)
        types = [
            f"{'weak ' * aval.weak_type}{aval.dtype}{list(x.shape)}"
            for aval, x in zip(trace.written.out_avals, values, strict=False)
        ]

        def filled(x: Array) -> Array:
            return at.evaluate(x.size) if isinstance(x, Sized) else x

        nodes = [node for _, node in trace.result.root.walk()]
        statics = ((n.kind, n.name, n.keys, at.key_of(replaced(n.value, filled))) for n in nodes)
        return values, types, tuple(statics)

    def _differ(self, a: Value, b: Value) -> bool:
        return self._numbering.key(a) != self._numbering.key(b)

    def _first(self, value: Value, true: Value) -> Difference:
        """Goes back from two values that differ, for as long as the same ops make them."""
        at = self._numbering
        eqns: Sequence[Equation] = ()
        while True:
            ours, theirs = (at.origins[at.view(x).base] for x in (value, true))
            if ours.name != "constant" or theirs.name != "constant":
                eqns = ours.eqns or theirs.eqns or eqns
            # Operands that commute may be in another order, so those that both have are left out.
            both = set(map(at.key, ours.operands)) & set(map(at.key, theirs.operands))
            own = ([x for x in each.operands if at.key(x) not in both] for each in (ours, theirs))
            pairs = [*zip(*own, strict=False)] or zip(ours.operands, theirs.operands, strict=False)
            earlier = next((pair for pair in pairs if self._differ(*pair)), None)
            if ours.name != theirs.name or earlier is None:
                break
            value, true = earlier
        a, b = self._name(value), self._name(true)
        what = f"{a} in place of {b}" if a != b else f"another form of {a}"
        return Difference(what, frames.equation_location(*eqns))

    def _name(self, x: Value) -> str:
        at = self._numbering
        base = at.view(x).base
        if base in at.constants and at.constants[base].size == 1:
            return f"the constant {at.constants[base].reshape(())}"
        name = "constant" if isinstance(x, Known) else at.origins[base].name
        return {"constant": "a constant", "argument": "an argument"}.get(name, f"`{name}`")
