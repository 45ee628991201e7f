"""Scopes of JAX's symbolic sizes, in which `lowering.dims` does the reasoning.

JAX's own solver takes exponential time on nested `//` and `max`, and its sizes get longer with each
layer of a network. A scope has two tables that JAX reads first: bounds that it has found before,
and rules to rewrite a term. Here both have an answer for everything. So the solver never runs, and
each quotient, remainder, `max` and `min` is in its simplest form as soon as it is made.

Nothing is patched, and other scopes are as they were. If the tables are gone, JAX knows only that
variables are positive. It then proves less, and takes longer.
"""

from __future__ import annotations

import collections
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax

from polyshape.lowering import dims
from polyshape.lowering.compat.names import has, private
from polyshape.lowering.compat.symbols import DimExpr
from polyshape.lowering.dims.expr import Atom, Terms, atoms, combined, from_terms, terms_of
from polyshape.lowering.types import Extent

# Where a formula repeats its parts about this often, its dimensions are traced as ints instead.
_MAX_REPEATS = 8
_TABLES = ("_bounds_cache", "_normalization_rules")
_NO_RULE = (None, 0)
# That of a variable which is made later, such as a data-dependent count plus 1.
_ANY_SIZE = (1, dims.INT32_MAX + 1)
# Each trace and each program has a scope of its own, and asks what the last one asked.
_shared: weakref.WeakValueDictionary[Hashable, dims.Bounds] = weakref.WeakValueDictionary()
_parse = functools.lru_cache(maxsize=4096)(dims.parse)


def _has_tables(cls: type) -> bool:
    """Whether a scope has both, and its sizes are made of the parts that are read below."""
    dim: Any = jax.export.symbolic_shape("n", scope=cls())[0] // 2
    try:
        ((term, _),) = dim._sorted_terms
        ((factor, _),) = term._factors
        parts = factor.var, factor.operation, len(factor.operands)
    except (AttributeError, TypeError, ValueError):
        return False
    return parts == (None, "floordiv", 2) and vars(dim.scope).keys() >= set(_TABLES)


_NAMES = "BoundsPrecision.BEST _DimExpr._from_var _DimTerm.from_operation _ensure_poly"
_PLACES = [f"export.shape_poly:{name}" for name in _NAMES.split()]
_BEST, _variable, _term_of, _as_expression = map(private, _PLACES)
_IS_INTACT = has(*_PLACES) & bool(
    private("export.shape_poly:SymbolicScope", otherwise=False, check=_has_tables)
)


class _Table:
    """What JAX takes for a dict."""

    def __init__(self, get: Callable[..., Any]) -> None:
        self.get = get

    def clear(self) -> None:
        pass


class Scope(jax.export.SymbolicScope):
    """A scope whose variables lie in `ranges`, and meet `relations`, which are inequalities."""

    def __init__(self, ranges: dims.Ranges, relations: Iterable[dims.Condition] = ()) -> None:
        super().__init__()
        known = collections.defaultdict(lambda: _ANY_SIZE, ranges)
        facts = tuple(relation.size for relation in relations)
        key = tuple(ranges.items()), facts
        self.bounds = _shared.setdefault(key, dims.Bounds(known, facts=facts))
        self._sizes: dict[Any, dims.Size] = {}
        self._rules: dict[Any, tuple[Extent | None, int]] = {}
        self._atoms: dict[Atom, Extent] = {}
        if _IS_INTACT:
            tables = _Table(self._range), _Table(self._rule)
            vars(self).update(zip(_TABLES, tables, strict=True))

    def variable(self, name: str) -> Extent:
        return jax.export.symbolic_shape(name, scope=self)[0]

    def shortened(self, count: Extent, room: Extent) -> Extent:
        """The simplest form of a slice's count, if that still shows it to be from 0 to `room`.

        JAX's own may hold the size of the axis twice, and so would double with each slice.
        """
        if not (_IS_INTACT and isinstance(count, DimExpr) and count.scope is self):
            return count
        short = self.bounds.simplified(size_of(count))
        gaps = short, size_of(room) - short
        return self._write(short) if all(self.bounds.range(x)[0] >= 0 for x in gaps) else count

    def _range(self, dim: Extent) -> tuple[int, int, object]:
        """JAX only looks at the signs of the two ends."""
        size = self._read(dim)
        low, high = self.bounds.range(size)
        if low < 0 <= high and sum(map(bool, terms_of(size))) > 1:
            verdict = self.bounds.decide(dims.Condition(size, ">="))
            low, high = (0, high) if verdict else (low, high if verdict is None else -1)
        return low, high, _BEST

    def _rule(self, term: Any, _: object = None) -> tuple[Extent | None, int]:
        """What to put in place of a term, and for how many of it."""
        if len(term._factors) != 1 or term._factors[0][0].var or term._factors[0][1] != 1:
            return _NO_RULE
        if term not in self._rules:
            simplest = self.bounds.simplified(self._read_term(term))
            written = list(atoms(simplest))
            if len(written) > _MAX_REPEATS * (len(set(written)) + 16):
                raise jax.errors.InconclusiveDimensionOperation(
                    "The formula of a size is too long, since it doubles with each step"
                )
            self._rules.setdefault(term, (_as_expression(self._write(simplest), "", self), 1))
        return self._rules[term]

    def _read(self, dim: Extent) -> dims.Size:
        if dim._sorted_terms not in self._sizes:
            total: Terms = {}
            for term, k in dim._sorted_terms:
                total = combined(1, total, k, terms_of(self._read_term(term)))
            self._sizes[dim._sorted_terms] = from_terms(total)
        return self._sizes[dim._sorted_terms]

    def _read_term(self, term: Any) -> dims.Size:
        if term not in self._sizes:
            self._sizes[term] = dims.product(
                dims.var(f.var) if f.var else dims.apply(f.operation, *map(self._read, f.operands))
                for f, power in term._factors
                for _ in range(power)
            )
        return self._sizes[term]

    def _write(self, size: dims.Size) -> Extent:
        """A size that is in its simplest form, so that no rule applies to its terms."""
        return sum(
            functools.reduce(operator.mul, map(self._write_atom, monomial), k)
            for monomial, k in terms_of(size).items()
        )

    def _write_atom(self, atom: Atom) -> Extent:
        if atom not in self._atoms and atom.args:
            term = _term_of(atom.op, *map(self._write, atom.args), scope=self)
            self._rules[term] = _NO_RULE
            self._atoms[atom] = DimExpr(((term, 1),), self)
        elif atom not in self._atoms:
            self._atoms[atom] = _variable(atom.op, self)
        return self._atoms[atom]


def size_of(dim: Extent) -> dims.Size:
    """One of JAX's dimensions as a size."""
    if not isinstance(dim, DimExpr):
        return operator.index(dim)
    is_read = _IS_INTACT and isinstance(dim.scope, Scope)
    return dim.scope._read(dim) if is_read else _parse(str(dim))
