"""Watches what Python code asks about symbolic sizes, and answers it.

JAX refuses `n > 4`, and answers `n == 1` with a silent false. During a trace, a question from the
user's code is answered for one concrete choice of sizes, the *point*, and recorded as a guard. A
question from JAX's own code is only noted; if JAX then fails, it is a candidate for a guard.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from polyshape.bucketing.extents import from_jax
from polyshape.frontend import frames
from polyshape.frontend.frames import Owner
from polyshape.ir.sizes import Guard, Symbols, in_dimensions
from polyshape.ir.trace import Trace
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX, Condition, Size, names
from polyshape.lowering.errors import ExportError, Suggestion

current: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)

# The value at which questions about a data-dependent size are answered: any unremarkable one.
_TYPICAL_COUNT = 5041
_MAX_NOTED = 64
_INDEXING_CHECKS = ("_gather_shape_rule", "_scatter_shape_rule")


class Question(NamedTuple):
    left: Any
    op: str
    right: Any


def make_scope(variables: Mapping[str, tuple[int, int]], relations: Any = ()) -> dict[str, Any]:
    """JAX's dimensions for the variables, in a fresh scope, under the key "" the scope itself.

    In a reused scope, a nested `jax.jit`'s cache would hide comparisons from the observer.
    """
    constraints = [f"{n} >= {low}" for n, (low, _) in variables.items() if low > 1]
    constraints += [
        f"{n} <= {high}" for n, (_, high) in variables.items() if high < INT32_MAX // 4096
    ]
    scope = jax.export.SymbolicScope([*constraints, *(f"{c.size} >= 0" for c in relations)])
    return {"": scope} | {n: jax.export.symbolic_shape(n, scope=scope)[0] for n in variables}


class Observer:
    """The questions of one trace.

    Attributes:
        facts: The guards so far, over the user's dimensions. Shared between retraces.
        aliases: Pairs of sizes that JAX was told are equal, though it cannot tell.
        computed: The data-dependent variables, with their upper limits.
        hashed: The variables that the user's code hashed, and where.
        relied_on: The facts that anything asked about, other than the shape checks of indexing.
    """

    def __init__(
        self,
        symbols: Symbols,
        facts: list[Guard],
        point: Mapping[str, int],
        dims: Mapping[str, Any] | None = None,
    ) -> None:
        """`dims`, as from `make_scope`, continues in an existing scope."""
        self.symbols = symbols
        self.facts = facts
        self.point = dict(point)
        self.dims = dict(dims or make_scope(symbols.ranges, symbols.relations))
        self.scope = self.dims.pop("")
        self.aliases: list[tuple[Size, Size]] = []
        self.computed: dict[str, Size] = {}
        self.counts: dict[int, tuple[Any, Any]] = {}
        self.hashed: dict[str, str | None] = {}
        self.relied_on: set[Condition] = set()
        self._known = {fact.condition for fact in facts}
        self._noted: list[Question] = []
        self._site: tuple[Any, int] | None = None
        self._site_line: tuple[str, int] | None = None

    @staticmethod
    def resuming(trace: Trace) -> Observer:
        """One that gives the answers that `trace` was given."""
        dims = {**trace.dims, "": trace.scope}
        observer = Observer(trace.symbols, list(trace.facts), trace.point, dims)
        observer.computed.update(trace.computed)
        return observer

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    def new_variable(self, limit: Any) -> Any:
        """A fresh variable for a data-dependent size. It is that size plus 1."""
        name = f"count{len(self.computed)}_plus1"
        while name in self.dims or name in self.symbols.sizes:
            name += "_"
        self.computed[name] = from_jax(limit) + 1
        self.point[name] = _TYPICAL_COUNT
        (self.dims[name],) = jax.export.symbolic_shape(name, scope=self.scope)
        return self.dims[name]

    def condition(self, question: Question) -> Condition:
        left, right = (in_dimensions(from_jax(x), self.symbols.variables) for x in question[::2])
        return Condition.of(left, question.op, right)

    def ask(self, question: Question, frame: FrameType) -> bool | None:
        """The answer to a question that JAX cannot decide, or None to leave it to JAX."""
        internal = frames.asker(frame) is Owner.JAX
        if internal and not self._known:
            self._note(question, frame)
            return None
        condition = self.condition(question)
        if not condition.names <= self.point.keys():  # It is about the lanes of a ragged batch.
            return None
        answer = condition.holds(self.point)
        fact = condition if answer else condition.negated()
        if fact not in self._known:
            if internal:
                self._note(question, frame)
                return None
            self._learn(fact, frame)
        if frame.f_code.co_name not in _INDEXING_CHECKS:
            self.relied_on.add(fact)
        if answer and question.op == "==":
            self.aliases.append((from_jax(question.left), from_jax(question.right)))
        return answer

    def _learn(self, fact: Condition, frame: FrameType) -> None:
        location = frames.frame_location(frame)
        if fact.names & self.computed.keys() and frames.asker(frame) is Owner.USER:
            raise ExportError(
                "Python code branches on a data-dependent size, which is not known while tracing.",
                Suggestion("use jnp.where or lax.cond on ps.ops.dimension_size(x, axis)."),
                location=location,
            )
        self._known.add(fact)
        self.facts.append(Guard(fact, location))

    def _note(self, question: Question, frame: FrameType) -> None:
        caller = frames.outside_jax(frame)
        site = (caller.f_code, caller.f_lasti)
        if site != self._site:
            self._site, self._noted = site, []
            self._site_line = (caller.f_code.co_filename, caller.f_lineno)
        self._noted.append(question)
        del self._noted[:-_MAX_NOTED]

    def candidates(self, error: BaseException) -> list[tuple[Condition, bool]]:
        """The open questions of the JAX call that raised `error`, likeliest cause first.

        Each comes with whether it is a routine test for a size of 0 or 1, as in any broadcast.
        """
        if self._site_line not in frames.lines(error):
            return []
        found: dict[Condition, bool] = {}
        for question in reversed(self._noted):
            left, op, right = question
            routine = op == "==" and isinstance(right, int) and right in (0, 1)
            found.setdefault(self.condition(question), routine and not str(left).startswith("mod("))
        undecided = isinstance(error, jax.errors.InconclusiveDimensionOperation)
        return sorted(found.items(), key=lambda c: (c[1], not undecided and c[0].op == ">="))


def _observer_of(dim: Any) -> Observer | None:
    observer = current.get()
    return observer if observer is not None and dim.scope is observer.scope else None


_ARRAYS = (jax.Array, np.ndarray)
_ORDER = {"__ge__": ">=", "__gt__": ">", "__le__": "<=", "__lt__": "<"}


def _is_size(value: Any, like: Any) -> bool:
    if isinstance(value, compat.DimExpr):
        return bool(value.scope is like.scope)
    return isinstance(value, int | np.integer)


def _equality(original: Callable[[Any, Any], bool], negate: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if original(self, other):
            return not negate
        observer = _observer_of(self)
        if observer is None:
            return negate
        if isinstance(other, float | np.floating) and float(other).is_integer():
            other = int(other)
        if isinstance(other, _ARRAYS) and frames.asker(sys._getframe(1)) is not Owner.JAX:
            return (jnp.not_equal if negate else jnp.equal)(jnp.asarray(self), other)
        if not _is_size(other, self) or not isinstance(self - other, compat.DimExpr):
            return negate
        return bool(observer.ask(Question(self, "==", other), sys._getframe(1))) != negate

    return method


def _ordering(name: str, original: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        observer = _observer_of(self)
        if observer is None:
            return original(self, other)
        if isinstance(other, jax.Array) or (isinstance(other, np.ndarray) and other.ndim):
            return getattr(operator, name)(jnp.asarray(self), other)
        if isinstance(other, float | np.floating):
            if not math.isfinite(other):
                return getattr(operator, name)(0, other)
            other = math.ceil(other) if name in ("__ge__", "__lt__") else math.floor(other)
        try:
            return original(self, other)
        except jax.errors.InconclusiveDimensionOperation:
            answer = observer.ask(Question(self, _ORDER[name], other), sys._getframe(1))
            if answer is None:
                raise
            return answer

    return method


def _truth(self: Any) -> bool:
    observer = _observer_of(self)
    return observer is None or not observer.ask(Question(self, "==", 0), sys._getframe(1))


def _hashing(original: Callable[[Any], int]) -> Callable[[Any], int]:
    def method(self: Any) -> int:
        # A set or dict lookup, as in `n in {1, 2}`, would miss without ever comparing.
        observer = _observer_of(self)
        if observer is not None and frames.asker(sys._getframe(1)) is Owner.USER:
            for name in names(from_jax(self)):
                observer.hashed.setdefault(name, frames.frame_location(sys._getframe(1)))
        return original(self)

    return method


def _power(original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, power: Any, modulo: Any = None) -> Any:
        fractional = isinstance(power, float) or (isinstance(power, int) and power < 0)
        if fractional and modulo is None and _observer_of(self):
            return (1.0 * self) ** float(power)
        return original(self, power, modulo)

    return method


def hooks() -> dict[str, Any]:
    """Replacements for methods of JAX's dimension class. Outside a trace they change nothing."""
    cls = compat.DimExpr
    return {name: _ordering(name, getattr(cls, name)) for name in _ORDER} | {
        "__eq__": _equality(cls.__eq__, False),
        "__ne__": _equality(cls.__eq__, True),
        "__hash__": _hashing(cls.__hash__),
        "__bool__": _truth,
        "__pow__": _power(cls.__pow__),
        "__abs__": lambda self: jax.core.max_dim(self, -self),
    }
