"""Watches what Python code asks about symbolic sizes, and answers it.

JAX refuses `n > 4`, and answers `n == 1` with a silent false. During a trace, a question is
answered for one concrete choice of sizes, the *point*, and recorded as a guard. That holds for
JAX's own code too, but for the places that are listed as harmless. Their questions are only noted,
and become guards if JAX then fails, or gives other ops than for ints.
"""

from __future__ import annotations

import contextlib
import contextvars
import traceback
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from polyshape.bucketing.extents import from_jax
from polyshape.bucketing.rules.computed import require_p
from polyshape.frontend import frames
from polyshape.frontend.frames import Owner
from polyshape.frontend.symbolic import callsites, sites
from polyshape.frontend.symbolic.doubts import Doubts
from polyshape.ir.sizes import Guard, Symbols, in_dimensions
from polyshape.ir.trace import Trace, Twin
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX, Condition, Size, direction, names, substitute
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Extent

current: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)
# By the id of their scope, those whose function is running.
_running: dict[int, Observer] = {}

# The value at which questions about a data-dependent size are answered: any unremarkable one.
TYPICAL_COUNT = 5041
_MAX_NOTED = 64
# The answers that a size of 1 or more gives.
_IF_NOT_EMPTY = {
    (">=", 1): True,
    (">", 0): True,
    ("<", 1): False,
    ("<=", 0): False,
    ("==", 0): False,
}


class NeedsScope(BaseException):
    """A data-dependent size is made in a body that has no scope. It is the `depth`th around."""

    def __init__(self, depth: int) -> None:
        self.depth = depth


class Question(NamedTuple):
    left: Extent
    op: str
    right: Extent


def make_scope(
    variables: Mapping[str, tuple[int, int]], relations: Iterable[Condition] = ()
) -> dict[str, Any]:
    """JAX's dimensions for the variables, in a fresh scope, under the key "" the scope itself.

    In a reused scope, a nested `jax.jit`'s cache would hide comparisons from the observer.
    """
    scope = compat.Scope(variables, relations)
    return {"": scope} | {name: scope.variable(name) for name in variables}


class Observer:
    """The questions of one trace.

    Attributes:
        facts: The guards so far, over the user's dimensions. Shared between retraces.
        aliases: Pairs of sizes that JAX was told are equal, though it cannot tell.
        computed: The data-dependent variables, with their upper limits.
        doubts: Where a size may not have behaved as an int.
        twins: The twins that stood in for functions of JAX, and the sizes that made them.
        mirrored: At real ints, the `twins` of another trace by their values. They stand in again.
        needs_own_caches: Whether a nested `jax.jit` must run again, whatever it has cached.
        earlier: That of the trace whose scope it has taken over.
        told_apart: The variables of which the code may have asked whether they are ints.
        codes: The function's `checkify` codes, of which this run has had `codes_used`.
        is_stale: Whether the function must run again, now that more is patched.
        make_ready: Called before a data-dependent size is made, to patch JAX if it is not yet.
        inner: The data-dependent variables of loops and branches, and `tied` as in a `Trace`.
        bodies: For each loop or branch that is being traced, whether it has a scope.
        takes_integers: Whether a traced integer may be used as a size.
        until_done: Contexts that last for the rest of the run.
    """

    def __init__(
        self,
        symbols: Symbols,
        facts: list[Guard],
        point: Mapping[str, int],
        dims: Mapping[str, Extent] | None = None,
    ) -> None:
        """`dims`, as from `make_scope`, continues in an existing scope."""
        self.symbols = symbols
        self.facts = facts
        self.point = dict(point)
        self.dims = dict(dims or make_scope(symbols.ranges, symbols.relations))
        self.scope: compat.Scope = self.dims.pop("")
        self.aliases: list[tuple[Size, Size]] = []
        self.computed: dict[str, Size] = {}
        self.counts: dict[Any, tuple[Any, Any]] = {}
        self.doubts = Doubts()
        self.is_stale = False
        self.twins: list[Twin] = []
        self.mirrored: dict[tuple[str, tuple[Size, ...]], list[tuple[Extent, ...] | None]] = {}
        self.needs_own_caches = False
        self.earlier: Observer | None = None
        self.told_apart: frozenset[str] = frozenset()
        self.codes: list[int] = []
        self.codes_used = 0
        self.make_ready: Callable[[], None] = lambda: None
        self.inner: set[str] = set()
        self.tied: set[str] = set()
        self.bodies: list[bool] = []
        self.takes_integers = True
        self.until_done = contextlib.ExitStack()
        self._known = {fact.condition for fact in facts}
        self._noted: list[Question] = []
        self._shortcuts: dict[tuple[int, int], Question] = {}
        self._site: tuple[Any, int] | None = None
        self._site_line: tuple[str, int] | None = None

    @staticmethod
    def resuming(trace: Trace) -> Observer:
        """One that gives the answers that `trace` was given."""
        dims = {**trace.dims, "": trace.scope}
        observer = Observer(trace.symbols, list(trace.facts), trace.point, dims)
        observer.computed.update(trace.computed)
        observer.inner |= trace.inner
        return observer

    @staticmethod
    def after(
        earlier: Observer | None, symbols: Symbols, facts: list[Guard], point: Mapping[str, int]
    ) -> Observer:
        """One in which the jaxprs of an earlier trace can be used, if the symbols allow that."""
        if earlier is None or not earlier.symbols.sizes.items() <= symbols.sizes.items():
            return Observer(symbols, facts, point)
        known = earlier.symbols.variables
        if any(v.low != (known[n].low if n in known else 1) for n, v in symbols.variables.items()):
            return Observer(symbols, facts, point)
        dims = {n: earlier.scope.variable(n) for n in symbols.variables}
        counts = {name: earlier.point[name] for name in earlier.computed}
        made = Observer(
            symbols, facts, {**point, **counts}, dims | earlier.dims | {"": earlier.scope}
        )
        made.earlier, made.needs_own_caches = earlier, bool(earlier.dims)
        made.computed |= earlier.computed
        made.aliases += earlier.aliases
        made.told_apart = earlier.told_apart
        made.twins += earlier.twins
        made.inner |= earlier.inner
        made.tied |= earlier.tied
        made._shortcuts |= earlier._shortcuts  # noqa: SLF001
        return made

    def mirror(self, trace: Trace) -> None:
        """Has the twins of a symbolic trace stand in for the same calls at real ints."""
        values = {name: v.value(self.point[v.dim]) for name, v in trace.variables.items()}
        for name, dims, is_used in trace.twins:
            sizes = tuple(substitute(from_jax(dim), values) for dim in dims)
            self.mirrored.setdefault((name, sizes), []).append(dims if is_used else None)
        self.needs_own_caches = True

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = current.set(self)
        try:
            with self.until_done:
                yield
        finally:
            current.reset(token)

    @contextlib.contextmanager
    def body(self, *, is_scoped: bool) -> Iterator[None]:
        """While the body of a loop or a branch is traced."""
        counts = dict(self.counts)
        self.bodies.append(is_scoped)
        try:
            yield
        finally:
            self.bodies.pop()
            self.counts = counts

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Like `active`, while the function itself runs."""
        _running[id(self.scope)] = self
        try:
            with self.active():
                yield
        finally:
            del _running[id(self.scope)]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Lets code that is right at all sizes ask JAX about them, with no guard."""
        running = _running.pop(id(self.scope), None)
        token = current.set(None)
        try:
            yield
        finally:
            current.reset(token)
            if running is not None:
                _running[id(self.scope)] = running

    @property
    def is_running(self) -> bool:
        return id(self.scope) in _running

    @property
    def values(self) -> dict[str, int]:
        """Each variable's value at the point."""
        return {name: v.value(self.point[v.dim]) for name, v in self.symbols.variables.items()}

    def refuse(self, error: BaseException, frame: FrameType, *sizes: Extent) -> None:
        """Notes that `error` is raised because these sizes have no value. JAX expects that."""
        if frames.asker(frame) is Owner.JAX:
            self.touched(frame, *sizes)
        else:
            self.doubts.add(frozenset().union(*map(variables_of, sizes)), error, frame)

    def touched(self, frame: FrameType, *sizes: Extent) -> None:
        """Notes that JAX's code, at `frame`, cannot know what it wants to about these sizes."""
        caller, call = frames.outside_jax(frame)
        if call is not None and self.is_running:
            self.doubts.entered(call, caller, *sizes)

    def take_back(self, facts: int, aliases: int) -> None:
        """Forgets what was asked about data-dependent sizes since there were so many of each."""
        dropped = [f for f in self.facts[facts:] if f.condition.names & self.computed.keys()]
        self.facts[facts:] = [fact for fact in self.facts[facts:] if fact not in dropped]
        self._known -= {fact.condition for fact in dropped}
        del self.aliases[aliases:]

    def wrote(self, variables: frozenset[str], frame: FrameType) -> None:
        actor, logs = frames.acting(frame), False
        for inner, _ in traceback.walk_stack(frame):
            logs |= "logging" in inner.f_globals.get("__name__", "").split(".")
            if inner is actor:
                break
        if not logs and not callsites.writes_a_message(actor):
            self.doubts.add(variables, "the code makes text of the size", frame)

    def largest(self, size: Size, kept: Container[str]) -> Size:
        """A size with its data-dependent variables, but those `kept`, where it is largest."""
        for name in reversed(self.computed):
            if name in names(size) and name not in kept:
                end = {1: self.computed[name], -1: 1}.get(direction(size, name) or 0)
                size = size if end is None else substitute(size, {name: end})
        return size

    def _is_impossible(self, condition: Condition) -> bool:
        """Whether it is an equality that bounds rule out, as for a data-dependent size of -1."""
        if condition.op != "==" or not condition.names <= self.computed.keys():
            return False
        return self.scope.bounds.decide(condition) is False

    def _is_checked_later(self, question: Question, frame: FrameType) -> bool:
        """Whether JAX only asks if a data-dependent size is 0, in order to raise."""
        left, op, right = question
        if type(right) is not int or (op, right) not in _IF_NOT_EMPTY:
            return False
        if variables_of(left).isdisjoint(self.computed) or frames.asker(frame) is not Owner.JAX:
            return False
        site = sites.site(frame)
        if site in compat.REDUCES_ELEMENTS and self.is_running:
            reason = "A selection of 0 elements meets a reduction that has no identity."
            require_p.bind(jnp.asarray(left) > 0, reason=reason)
        return site in compat.REDUCES_ELEMENTS or site in compat.PICKS_ELEMENTS

    def new_variable(self, limit: Extent) -> Extent:
        """A fresh variable for a data-dependent size. It is that size plus 1."""
        if error := compat.lacking(compat.Feature.SYMBOLIC_TRACES):
            raise error
        if False in self.bodies:
            raise NeedsScope(self.bodies.index(False))
        self.make_ready()
        name = f"count{len(self.computed)}_plus1"
        while name in self.dims or name in self.symbols.sizes:
            name += "_"
        self.computed[name] = from_jax(limit) + 1
        self.point.setdefault(name, TYPICAL_COUNT)
        if self.bodies:
            self.inner.add(name)
        self.dims[name] = self.scope.variable(name)
        return self.dims[name]

    def condition(self, question: Question) -> Condition:
        left, right = (in_dimensions(from_jax(x), self.symbols.variables) for x in question[::2])
        return Condition.of(left, question.op, right)

    def ask(self, question: Question, frame: FrameType) -> bool | None:
        """The answer to a question that JAX cannot decide, or None to leave it to JAX."""
        if question.op != "==":
            asked = Condition.of(from_jax(question.left), question.op, from_jax(question.right))
            if (proven := self.scope.bounds.decide(asked)) is not None:
                return proven
        if self.computed and self._is_checked_later(question, frame):
            return _IF_NOT_EMPTY[question.op, question.right]
        internal = frames.asker(frame) is Owner.JAX
        if internal and self.computed and _is_past_int32(question.right):
            return question.op in ("<", "<=")  # No axis is that long.
        internal = internal and (not self.is_running or sites.is_harmless(frame))
        if not internal and question.op == "==" and callsites.calls_a_cache(frames.acting(frame)):
            return None  # It tries other keys by chance, and a miss does no harm.
        if internal and not self._known:
            self._note(question, frame)
            return None
        condition = self.condition(question)
        if not condition.names <= self.point.keys():  # It is about the lanes of a ragged batch.
            return None
        answer = condition.holds(self.point)
        fact = condition if answer else condition.negated()
        if fact not in self._known:
            if not internal and self._is_impossible(condition):
                return False
            if internal:
                self._note(question, frame)
                return None
            self._learn(fact, frame)
        if answer and question.op == "==":
            self.aliases.append((from_jax(question.left), from_jax(question.right)))
        return answer

    def _learn(self, fact: Condition, frame: FrameType) -> None:
        location = frames.frame_location(frame)
        if fact.op != "==" and fact.names & self.inner and frames.asker(frame) is Owner.USER:
            raise ExportError(
                "Python code branches on a size that differs between the steps of a loop.",
                Suggestion("use lax.cond or jnp.where on ps.ops.dimension_size(x, axis)."),
                location=location,
            )
        self._known.add(fact)
        self.facts.append(Guard(fact, location))

    def _note(self, question: Question, frame: FrameType) -> None:
        caller, _ = frames.outside_jax(frame)
        self.touched(frame, question.left, question.right)
        site = (caller.f_code, caller.f_lasti)
        if site != self._site:
            self._site, self._noted = site, []
            self._site_line = (caller.f_code.co_filename, caller.f_lineno)
        self._noted.append(question)
        if question.op == "==":
            self.note_shortcut(question)

    def tell_apart(self, *sizes: Extent) -> None:
        """Notes that the code may ask whether these sizes are ints."""
        self.told_apart = self.told_apart.union(*map(variables_of, sizes))

    def note_shortcut(self, question: Question) -> None:
        """Notes that it is taken to be false. Where it is true, ints may get other ops."""
        self._shortcuts[id(question.left), id(question.right)] = question
        del self._noted[:-_MAX_NOTED]

    def shortcuts(self, sizes: Mapping[str, int]) -> list[Condition]:
        """The conditions that hold at these sizes, and that have been taken to be false."""
        asked = dict.fromkeys(map(self.condition, self._shortcuts.values()))
        found = (c for c in asked if c.names and c.names <= sizes.keys() and c.holds(sizes))
        return sorted((c for c in found if c not in self._known), key=lambda c: len(str(c)))

    def news(self, error: BaseException) -> Condition | None:
        """The answer that is likeliest to get JAX past `error`.

        JAX already takes an open equality to be false, so only a true one is news.
        """
        answers = (c if c.holds(self.point) else c.negated() for c, _ in self.candidates(error))
        return next((answer for answer in answers if answer.op != "!="), None)

    def candidates(self, error: BaseException) -> list[tuple[Condition, bool]]:
        """The open questions of the JAX call that raised `error`, likeliest cause first.

        Each comes with whether it is a routine test for a size of 0 or 1, as in any broadcast.
        """
        if self._site_line not in frames.lines(error):
            return []
        found: dict[Condition, bool] = {}
        for question in reversed(self._noted):
            left, op, right = question
            if self.scope.bounds.decide(Condition.of(from_jax(left), op, from_jax(right))) is False:
                continue
            routine = op == "==" and isinstance(right, int) and right in (0, 1)
            found.setdefault(self.condition(question), routine and "mod(" not in str(left))
        undecided = isinstance(error, jax.errors.InconclusiveDimensionOperation)
        return sorted(found.items(), key=lambda c: (c[1], not undecided and c[0].op == ">="))


def _is_past_int32(size: Extent) -> bool:
    return type(size) is int and size > INT32_MAX


def observer_of(dim: Extent) -> Observer | None:
    """That of a symbolic size's trace, also in a thread that the traced function has started."""
    if type(dim) is not compat.DimExpr:
        return None
    observer = current.get()
    return observer if observer and dim.scope is observer.scope else _running.get(id(dim.scope))


def variables_of(size: Extent) -> frozenset[str]:
    """Those of a size, in JAX's form or ours. Anything else has none."""
    return names(from_jax(size) if type(size) is compat.DimExpr else size)
