"""The pass `mask`: a trace under the mask transform, as a JAX function of padded arrays."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.bucketing import survey
from polyshape.bucketing.extents import Extents
from polyshape.compiler.job import Job, symbolic_limits
from polyshape.frontend.symbolic.observer import make_scope
from polyshape.frontend.symbolic.tracing import resumed
from polyshape.inputs.signature import ArraySpec
from polyshape.ir import content
from polyshape.ir.layout import IS_LIVE, Layout
from polyshape.ir.program import Program
from polyshape.ir.sizes import BY_POLICY
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Variant
from polyshape.kernels.grouping.running import ScheduleInterpreter
from polyshape.kernels.grouping.schedule import Schedule
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX, Ranges, Size
from polyshape.lowering.types import Array, Aval, Extent, Jaxpr

# Closed-over arrays of at least this many elements become arguments. As constants they would be
# copied into every module and every executable.
LARGE_CONSTANT = 1024


def large_constants(trace: Trace) -> list[Array]:
    found = {
        id(const): const
        for jaxpr in survey.walk(trace.jaxpr)
        for const in compat.open_jaxpr(jaxpr)[1]
        if getattr(const, "size", 0) >= LARGE_CONSTANT
    }
    return list(found.values())


@dataclasses.dataclass(frozen=True, eq=False)
class Symbolic:
    """A function of arrays whose capacities are symbolic: what `jax.export` is given.

    Attributes:
        specs: What `fn` takes.
        ranges: The variables that are symbolic, and `dims` JAX's object for each.
    """

    trace: Trace
    fn: Callable[..., list[Array]]
    specs: Sequence[jax.ShapeDtypeStruct]
    ranges: Ranges
    dims: Mapping[str, Extent]

    @functools.cached_property
    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        """`specs`, after the module's `dims_argument` if it has one."""
        if not self.ranges:
            return list(self.specs)
        shape = (0, *(self.dims[name] for name in self.ranges))
        return [jax.ShapeDtypeStruct(shape, np.int8), *self.specs]

    @functools.cached_property
    def jitted(self) -> Any:
        fn, skipped = self.fn, len(self.inputs) - len(self.specs)
        return jax.jit(lambda *inputs: fn(*inputs[skipped:]), keep_unused=True)

    def jaxpr(self) -> Jaxpr:
        """It raises `Unpaddable` or `NotSymbolic`. JAX keeps the trace, for lowering."""
        with symbolic_limits(self.trace), resumed(self.trace), compat.short_locations():
            return compat.plain_jaxpr(self.jitted.trace(*self.inputs))


class Masked:
    """The body of a program that is still a jaxpr.

    Args:
        job: It gives the trace.
        padded: The variables to pad.
        baked: Capacities that are numbers even in `symbolic`.
        schedule: What to run in place of the trace's jaxpr.
        grown: For the size of an axis that the function extends, the size that it grows to.
        lanes: If given, the name of the size of a leading axis that the whole is mapped over.
        may_idle: Whether it takes one more argument, which is False in a lane that nobody uses.
        flags: How many of the schedule's `Flag`s there are. Their vector is its first constant.

    Attributes:
        constants: The closed-over arrays that it takes as weights.
    """

    def __init__(
        self,
        job: Job,
        padded: Sequence[str],
        baked: Mapping[str, int],
        schedule: Schedule | None = None,
        grown: Mapping[Size, Size] | None = None,
        lanes: str | None = None,
        may_idle: bool = False,
        flags: int = 0,
    ) -> None:
        self._job, self._baked, self._schedule = job, baked, schedule
        self._may_idle, self._has_flags = may_idle, flags > 0
        self._trace = trace = job.trace
        self._ranges: Ranges = {
            **trace.symbols.ranges,
            **dict.fromkeys(trace.sized, (1, INT32_MAX)),
        }
        self._last: tuple[dict[str, int], Callable[..., list[Array]]] | None = None
        self.constants = [np.zeros(flags, np.int32)] * self._has_flags + large_constants(trace)
        self._capacities = trace.capacities(padded, grown)
        avals = [*map(jax.typeof, self.constants), *trace.jaxpr.in_avals]
        inputs, first = tuple(map(self._at_capacity, avals)), len(avals) - len(job.signature.arrays)
        self._holes = trace.generalised.holes if trace.generalised else ()
        if self._holes:
            types = {
                id(x): t for inner in survey.walk(trace.jaxpr) for x, t in survey.constants(inner)
            }
            inputs += tuple(
                self._at_capacity(types[id(x)].update(weak_type=False)) for x in self._holes
            )
        if may_idle:
            inputs += (IS_LIVE,)
        outputs = tuple(map(self._at_capacity, trace.jaxpr.out_avals))
        layout = Layout(tuple(padded), inputs[:first], inputs[first:], outputs)
        self.layout = layout if lanes is None else layout.batched(lanes)

    def _at_capacity(self, aval: Aval) -> ArraySpec:
        shape = tuple(map(self._capacities.of, self._capacities.shape(aval.shape)))
        return ArraySpec(shape, aval.dtype, aval.weak_type)

    @property
    def trace(self) -> Trace:
        return self._trace

    def content(self) -> Hashable:
        """Equal for two bodies only if they compute the same at any capacities."""
        trace, positions = (
            self._trace,
            {id(x): i for i, x in enumerate((*self.constants, *self._holes))},
        )
        keys = content.Keys(
            lambda x: positions[id(x)] if id(x) in positions else content.exactly(x)
        )
        known = [list(t.items()) for t in (trace.symbols.ranges, trace.computed, trace.aliases)]
        facts = [(fact.condition.size, fact.condition.op) for fact in trace.facts]
        return (
            keys.of(trace.jaxpr),
            keys.of([known, facts, trace.sized]),
            self.layout,
            self._schedule is None,
        )

    def __call__(self, capacities: Mapping[str, Extent], *inputs: Array) -> list[Array]:
        """Returns the results, and then what the trace reports."""
        run = functools.partial(self._run, capacities)
        if self.layout.lanes is None:
            return run(*inputs)
        vector, weights, arguments = self.layout.split(inputs)
        axes = (*(0 for _ in vector), *(None for _ in weights), *(0 for _ in arguments))
        return jax.vmap(run, axes, axis_size=capacities[self.layout.lanes])(*inputs)

    def _run(self, dims: Mapping[str, Extent], *inputs: Array) -> list[Array]:
        trace, count = self._trace, len(self.constants)
        vector, weights, arguments = self.layout.split(inputs)
        given, live = len(self._job.signature.arrays), None
        if self._may_idle:
            *arguments, live = arguments
        taken = zip(
            (*self.constants, *self._holes), (*weights[:count], *arguments[given:]), strict=True
        )
        sizes = {name: vector[0][i] for i, name in enumerate(self.layout.padded)}
        extents = Extents(self._capacities, dims, sizes, live)
        interpreter = ScheduleInterpreter(
            extents,
            {id(constant): x for constant, x in taken},
            strip_debug=self._job.options.strip_debug,
            same_scope=dims.get("") is trace.scope,
            offers=bool(self._job.options.platforms),
            flags=weights[0] if self._has_flags else None,
        )
        with resumed(trace):
            body = self._schedule or trace.jaxpr
            outputs = interpreter.call(body, *weights[count:], *arguments[:given])
        for aval in trace.jaxpr.out_avals:
            for size in self._capacities.shape(aval.shape):
                extents.require_defined(size)
        return outputs

    def static(self, capacities: Mapping[str, int]) -> Callable[..., list[Array]]:
        """The function at these capacities. The last is kept, and so JAX keeps its trace."""
        last = self._last
        if last is not None and last[0] == capacities:
            return last[1]

        def padded(*inputs: Array) -> list[Array]:
            return self(capacities, *inputs)

        padded.__name__ = padded.__qualname__ = self._job.name
        self._last = dict(capacities), padded
        return padded

    def static_jaxpr(self) -> Jaxpr:
        """The jaxpr at the capacities of the trace's point."""
        capacities = self._job.capacities(self.layout.padded)
        specs = (spec.struct(capacities) for spec in self.layout.inputs)
        return jax.jit(self.static(capacities)).trace(*specs).jaxpr

    @functools.cached_property
    def symbolic(self) -> Symbolic:
        trace, layout = self._trace, self.layout
        ranges = {n: ends for n, ends in self._ranges.items() if n not in self._baked}
        dims = {**trace.dims, "": trace.scope}
        if layout.padded or trace.sized:
            # Capacities live in a fresh scope: they do not meet the relations that true sizes do.
            exact = ranges.keys() - {*layout.padded, *trace.sized}
            relations = [c for c in trace.symbols.relations if c.names <= exact]
            dims = make_scope(ranges, relations) | dict(self._baked)
        if layout.lanes is not None:
            dims[layout.lanes] = dims[""].variable(layout.lanes)
            ranges[layout.lanes] = (1, INT32_MAX)
        with resumed(trace):
            specs = [spec.struct(dims) for spec in layout.inputs]
        return Symbolic(trace, functools.partial(self, dims), specs, ranges, dims)


def masked(job: Job, padded: Sequence[str], baked: Mapping[str, int], **options: Any) -> Program:
    body = Masked(job, padded, baked, **options)
    return Program(body, body.layout, baked)


def body_of(program: Program) -> Masked:
    """That of a program which has not been lowered."""
    assert isinstance(program.body, Masked)
    return program.body


def outline(job: Job) -> Variant:
    """All that a call needs to know of a trace, short of its programs."""
    trace = job.trace
    shape = trace.capacities(()).shape
    fallbacks = {trace.variables[name].dim: report for name, report in job.fallbacks.items()}
    for variable in trace.variables.values():
        if job.is_exact(variable.dim):
            fallbacks[variable.dim] = BY_POLICY
    return Variant(
        guards=trace.guards,
        variables=trace.variables,
        result=trace.result,
        outputs=[ArraySpec(shape(a.shape), a.dtype, a.weak_type) for a in trace.results],
        computed=trace.computed,
        deferred=trace.deferred,
        sized=trace.sized,
        may_repeat=trace.may_repeat,
        footprints=sorted(survey.footprints(trace.jaxpr, trace.computed), key=str),
        checks=trace.checks,
        int32_sizes=sorted(survey.int32_sizes(trace.jaxpr), key=str),
        intermediates=sorted(survey.intermediates(trace.jaxpr), key=str),
        reports={**trace.fixed, **fallbacks},
    )


def mask(job: Job, variant: Variant) -> Variant:
    """Adds the padded programs, and for an export the exact one. An op with no rule shows here."""
    if not job.options.platforms:
        program = masked(job, job.padded, {}, schedule=job.schedule, flags=len(variant.packed))
        variant.check_int32(job.capacities(job.padded), job.sizes, are_true=False)
        body_of(program).static_jaxpr()
        return variant.with_programs("padded", program)
    padded = (
        [masked(job, job.padded, baked, schedule=job.schedule) for baked in job.baked]
        if job.padded or job.trace.generalised
        else []
    )
    for program in padded:
        body_of(program).symbolic.jaxpr()
    variant = variant.with_programs("padded", *padded)
    if job.trace.generalised:  # JAX would check each op's sizes, and cannot follow guessed ones.
        return dataclasses.replace(variant, why_no_exact="a dimension is retraced")
    return variant.with_programs("exact", masked(job, [], {}))
