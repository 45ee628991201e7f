"""Finds one trace of a function that is right at given sizes, and at as many others as it can."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from polyshape.bucketing import expansion, survey
from polyshape.bucketing.extents import from_jax
from polyshape.bucketing.rules.computed import defined
from polyshape.frontend import frames, replay
from polyshape.frontend.function import Function
from polyshape.frontend.search import TYPICAL, uncovered
from polyshape.frontend.symbolic import audit, patches, selection
from polyshape.frontend.symbolic.observer import TYPICAL_COUNT, Observer, variables_of
from polyshape.frontend.symbolic.region import Region
from polyshape.inputs.dim import Dim
from polyshape.inputs.trees import Tree
from polyshape.ir.sizes import Guard, Report, in_dimensions
from polyshape.ir.trace import Trace
from polyshape.ir.wording import reword
from polyshape.lowering import compat
from polyshape.lowering.dims import Condition, Size, names, product, substitute
from polyshape.lowering.dims.bounds import is_zero
from polyshape.lowering.dims.expr import atoms
from polyshape.lowering.errors import Error, ExportError, ShapeError, Suggestion
from polyshape.lowering.types import Array, Jaxpr

MAX_RETRACES = 48
_MAX_GUESSES = 8
# Called after each run that had symbolic sizes.
CleanUp: TypeAlias = Callable[[Observer], None]


@dataclasses.dataclass
class Failure(Exception):
    """Tracing failed, and no guard helps.

    Attributes:
        guards: The sizes at which it fails in this way.
        suspects: The dimensions known to need a concrete size.
        concrete: Set if the function fails at concrete sizes too: what `jax.jit` would raise.
        inner: The data-dependent variables of loops and branches, which `guards` may name.
    """

    error: BaseException
    location: str | None
    guards: tuple[Guard, ...]
    region: Region
    suspects: frozenset[str] = frozenset()
    concrete: BaseException | None = None
    inner: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        reword(self.error, self.region.symbols.variables)

    @property
    def report(self) -> Report:
        reason = f"the code needs a concrete size ({frames.summary(self.error)})"
        return Report("retraced", reason, self.location)

    def without_frames(self) -> Failure:
        """Lets go of the trace's arrays, which its errors' frames hold."""
        for error in (self, self.error, self.concrete):
            if error is not None:
                error.__traceback__ = error.__context__ = error.__cause__ = None
        return self


def _run(function: Function, observer: Observer) -> tuple[Any, Any, Tree]:
    """The jaxpr to compile, the one to compare, and the result's structure.

    An inner function's jaxpr is still to be differentiated, so it keeps all its ops as they are.
    """
    sizes = observer.symbols.sizes
    inputs = [
        dataclasses.replace(spec, shape=tuple(substitute(size, sizes) for size in spec.shape))
        for spec in function.specs
    ]
    results, observer.codes = [], function.codes
    observer.takes_integers = not function.has_settings

    def traced(*arrays: Array) -> list[Array]:
        structure, outputs = function(arrays)
        results.append(audit.with_sizes_marked(structure, observer))
        return outputs

    with contextlib.ExitStack() as stack:

        @functools.cache
        def patch() -> None:
            stack.enter_context(patches.applied())
            stack.enter_context(patches.for_users())

        observer.make_ready = patch
        if not function.concrete:
            patch()
        if observer.symbols.variables:  # Doubts keep frames, whose arrays would count as leaks.
            stack.enter_context(jax.check_tracer_leaks(False))
        stack.enter_context(
            selection.own_caches(apart=observer.needs_own_caches or bool(function.codes))
        )
        stack.enter_context(observer.running())
        specs = [spec.struct(observer.dims) for spec in inputs]
        if function.is_inner:
            whole = jax.make_jaxpr(function.named(traced))(*specs)
            written = replay.without_high_level_ops(whole)
        else:
            written = compat.plain_jaxpr(jax.jit(function.named(traced)).trace(*specs))
        written = expansion.expanded(written, leaving=expansion.BY_SIZES)
        jaxpr = expansion.expanded(written)
        jaxpr = whole if function.is_inner else jaxpr
        observer.doubts.after_return(variables_of)
    if jaxpr.effects:
        _check_own_sizes(jaxpr, observer)
    return jaxpr, written, results[-1]


def _check_own_sizes(jaxpr: Jaxpr, observer: Observer) -> None:
    for eqn in survey.equations(jaxpr):
        if (
            eqn.primitive.name == "define_size"
            and eqn.params["variable"].scope is not observer.scope
        ):
            raise ExportError(
                "A data-dependent size comes from the cache of a nested jax.jit.",
                Suggestion("remove jax.jit from the function that calls ps.ops."),
                location=frames.equation_location(eqn),
            )


@contextlib.contextmanager
def resumed(trace: Trace) -> Iterator[None]:
    """Gives JAX the same answers when it looks at the jaxpr again."""
    with contextlib.ExitStack() as stack:
        if trace.dims and not trace.generalised:
            stack.enter_context(patches.applied())
            stack.enter_context(Observer.resuming(trace).active())
        yield


def patched(function: Function) -> contextlib.AbstractContextManager[None]:
    """Within it, what one run of the function has had patched stays so for the next."""
    return contextlib.nullcontext() if function.concrete else patches.for_users()


def trace_again(function: Function, like: Trace, clean_up: CleanUp) -> Trace:
    """The trace that the function gives now, with the answers that an earlier one was given."""
    point = like.point
    ints = [name for name, size in like.symbols.sizes.items() if isinstance(size, int)]
    earlier = function.earlier.run_at(point, ints) if function.earlier else None
    with patched(function):
        while True:
            observer = Observer.after(earlier, like.symbols, list(like.facts), point)
            try:
                jaxpr, written, result = _run(function, observer)
            finally:
                if observer.dims:
                    clean_up(observer)
            if not observer.is_stale:
                twins = tuple(observer.twins)
                return dataclasses.replace(
                    like, jaxpr=jaxpr, written=written, result=result, twins=twins
                )


def _guard_reshapes(jaxpr: Jaxpr, observer: Observer) -> Guard | None:
    """Adds the guards that JAX omits: it does not count a symbolic reshape's elements.

    Returns the condition under which one does not fit, if that is so at the observer's point.
    """
    known = {fact.condition for fact in observer.facts}
    reshapes = [eqn for eqn in survey.equations(jaxpr) if eqn.primitive.name == "reshape"]
    seen = set()
    for eqn in reshapes:
        if (types := (eqn.invars[0].aval, eqn.outvars[0].aval)) in seen:
            continue
        seen.add(types)
        before, after = (product(map(from_jax, aval.shape)) for aval in types)
        gap = observer.scope.bounds.simplified(before - after)
        fits = Condition.of(in_dimensions(gap, observer.symbols.variables), "==", 0)
        if is_zero(fits.size) or fits in known:
            continue
        location = frames.equation_location(eqn)
        if not fits.holds(observer.point):
            return Guard(fits.negated(), location)
        # The usual reason is that a division is exact, as for patches, which a guard can say.
        exact = [
            Condition.of(a.args[0] % a.args[1], "==", 0)
            for a in atoms(fits.size)
            if a.op == "floordiv"
        ]
        new = [
            c for c in dict.fromkeys([*exact, fits]) if c.holds(observer.point) and c not in known
        ]
        known.update(new)
        observer.facts.extend(Guard(condition, location) for condition in new)
    return None


def aliases_of(observer: Observer) -> dict[Size, Size]:
    """For sizes that guards make equal, the one to use in place of the others."""
    order = list(observer.computed)

    def rank(size: Size) -> tuple[int, int, str]:
        latest = max((order.index(n) for n in names(size) if n in order), default=-1)
        return latest, 0 if isinstance(size, int) else len(str(size)), str(size)

    groups: dict[Size, set[Size]] = {}
    for a, b in observer.aliases:
        merged = groups.get(a, {a}) | groups.get(b, {b})
        groups.update(dict.fromkeys(merged, merged))
    return {size: min(group, key=rank) for size, group in groups.items()}


def settle(function: Function, point: Mapping[str, int], *how: Any) -> tuple[Trace, Observer]:
    """`_settle`, at values of the data-dependent variables that the function does not fail on.

    Those in `function.counts` are given. The others start from an unremarkable one.
    """
    given = {**point, **function.counts}
    failures: list[Failure] = []
    counts: dict[str, int] | None = {}
    while counts is not None and len(failures) < _MAX_GUESSES:
        try:
            return _settle(function, given | counts, *how)
        except Failure as failure:
            failures.append(failure)
        covered = [
            [Condition(substitute(g.condition.size, given), g.condition.op) for g in f.guards]
            for f in failures
        ]
        counts = other_counts({}, covered)
    first = failures[0]
    first.guards = tuple(g for g in first.guards if g.condition.names.isdisjoint(first.inner))
    raise first


def other_counts(
    dims: Mapping[str, Dim], covered: Sequence[Sequence[Condition]]
) -> dict[str, int] | None:
    """`search.uncovered`, in which the other names of `covered` are data-dependent variables."""
    counts = sorted({name for each in covered for c in each for name in c.names} - dims.keys())
    aims = [*itertools.islice(itertools.cycle(TYPICAL), len(dims)), *[TYPICAL_COUNT] * len(counts)]
    return uncovered({**dims, **{name: Dim(name) for name in counts}}, covered, aims)


def _settle(
    function: Function,
    point: Mapping[str, int],
    fixed: Collection[str],
    given: Collection[Guard],
    lazily: bool,
    clean_up: CleanUp,
    mirrored: Trace | None = None,
) -> tuple[Trace, Observer]:
    """Traces again and again, until the symbols express all that the guards say.

    Call it within `patched`.

    Args:
        fixed: The dimensions that the function sees as ints.
        given: Guards to start from.
        lazily: Whether the trace must be right only where its arithmetic fits in int32.
        mirrored: A trace whose twins are to stand in here too.
    """
    dims = function.signature.dims
    declared = [Guard(constraint) for constraint in function.signature.constraints]
    is_mirror = mirrored is not None
    earlier = function.earlier.run_at(point, fixed, is_mirror) if function.earlier else None
    facts = [*declared, *given, *(earlier.facts if earlier else ())]
    region = Region(dims, facts, point, fixed)

    def guards(*more: Guard) -> tuple[Guard, ...]:
        listed = (
            *region.guards,
            *(g for g in facts[len(declared) :] if not region.implies(g.condition)),
            *more,
        )
        unique = {g.condition: g for g in reversed(listed) if g.condition.names}
        return tuple(reversed(unique.values()))

    for _ in range(MAX_RETRACES):
        observer = Observer.after(earlier, region.symbols, facts, point)
        if mirrored is not None:
            observer.mirror(mirrored)
        variables = observer.symbols.variables
        if variables and (lost := compat.lacking(compat.Feature.SYMBOLIC_TRACES)):
            raise Failure(
                lost, None, guards(), region, frozenset(v.dim for v in variables.values())
            )
        failure: Exception | None = None
        misfit = None
        try:
            jaxpr, written, result = _run(function, observer)
            if observer.dims:
                audit.check_callbacks(jaxpr, observer)
            misfit = _guard_reshapes(jaxpr, observer)
        except Exception as error:
            # The user's code may refuse these sizes with any error, as may a model that it calls.
            is_refusal = isinstance(error, ShapeError | compat.MissingName) or not isinstance(
                error, Error
            )
            if not is_refusal or frames.is_our_bug(error):
                reword(error, variables)
                raise
            failure = error
        finally:
            if observer.dims:
                clean_up(observer)
        before, region = region, Region(dims, facts, point, fixed)
        if observer.is_stale or (region.symbols != before.symbols and not observer.doubts.listed()):
            continue
        if failure is None and observer.symbols.variables:
            audit.check_int32(jaxpr, observer, lazily)
        if doubts := observer.doubts.listed():
            suspects = frozenset(
                variables[n].dim for d in doubts for n in d.variables if n in variables
            )
            raised = (doubt for doubt in doubts if doubt.error is failure)
            _, cause, location = next(raised, doubts[0])
            raise Failure(
                cause, location, guards(), before, suspects, inner=frozenset(observer.inner)
            )
        if misfit is not None:
            cause = TypeError("cannot reshape: the numbers of elements differ")
            raise Failure(
                cause, misfit.location, guards(misfit), region, inner=frozenset(observer.inner)
            )
        if failure is None:
            early = tuple(g for g in guards() if g.condition.names <= dims.keys())
            late = tuple(g for g in guards() if g not in early)
            trace = Trace(
                jaxpr=jaxpr,
                written=written,
                result=result,
                symbols=observer.symbols,
                scope=observer.scope,
                dims=observer.dims,
                point=observer.point,
                facts=tuple(facts),
                guards=early,
                deferred=late,
                computed=observer.computed,
                aliases=aliases_of(observer),
                inner=frozenset(observer.computed.keys() - {*defined(jaxpr, outside_bodies=True)}),
                tied=frozenset(observer.tied),
                twins=tuple(observer.twins),
                told_apart=frozenset(
                    variables[n].dim for n in observer.told_apart & variables.keys()
                ),
            )
            return trace, observer

        location = frames.error_location(failure)
        news = observer.news(failure)
        if news is None:
            asked = observer.candidates(failure)
            telling = [c for c, routine in asked if not routine] or [c for c, _ in asked]
            unmet = (Guard(c.negated(), location) for c in telling)
            raise Failure(
                failure, location, guards(*unmet), region, inner=frozenset(observer.inner)
            )
        facts.append(Guard(news, location))
        region = Region(dims, facts, point, fixed)
    endless = RuntimeError(f"the code was still comparing sizes after {MAX_RETRACES} traces")
    raise Failure(endless, facts[-1].location, (), Region(dims, declared, point, fixed))


def fewest(options: Collection[str], works: Callable[[set[str]], Any]) -> tuple[set[str], Any]:
    """A least subset of `options` for which `works` returns something, and what it returned."""
    for name in options:
        if (result := works({name})) is not None:
            return {name}, result
    chosen = set(options)
    result = works(chosen) if len(chosen) != 1 else None
    for name in options if result is not None and len(chosen) > 2 else ():
        if (smaller := works(chosen - {name})) is not None:
            chosen, result = chosen - {name}, smaller
    return chosen, result
