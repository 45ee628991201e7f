"""A trace under the mask transform, as a JAX function of padded arrays."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.bucketing import survey
from polyshape.bucketing.extents import Capacities, Extents, to_jax
from polyshape.bucketing.interpreter import Interpreter
from polyshape.bucketing.site import Unpaddable
from polyshape.inputs.signature import ArraySpec
from polyshape.lowering import compat
from polyshape.lowering.dims import Size
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.runtime.variant import Layout, Variant
from polyshape.tracing import frames
from polyshape.tracing.trace import Report, Trace

# Closed-over arrays of at least this many elements become arguments. As constants they would be
# copied into every module and every executable.
LARGE_CONSTANT = 1024


def large_constants(trace: Trace) -> list[Any]:
    found = {
        id(const): const
        for jaxpr in survey.walk(trace.jaxpr)
        for const in compat.open_jaxpr(jaxpr)[1]
        if getattr(const, "size", 0) >= LARGE_CONSTANT
    }
    return list(found.values())


def to_variant(trace: Trace) -> Variant:
    """All that a call needs to know of a trace, short of its programs."""
    size = Staged(trace, (), ()).capacities.size
    outputs = [
        ArraySpec(tuple(map(size, aval.shape)), aval.dtype, aval.weak_type)
        for aval in trace.jaxpr.out_avals
    ]
    return Variant(
        guards=trace.guards,
        variables=trace.region.variables,
        result=trace.result,
        outputs=outputs,
        computed=dict(trace.observer.computed),
        deferred=trace.deferred,
        int32_sizes=sorted(survey.int32_sizes(trace.jaxpr), key=str),
        reports=dict(trace.fixed),
    )


def blame(trace: Trace, error: Unpaddable) -> dict[str, Report]:
    """The variables that must fall back because of an op."""
    location = frames.equation_location(*error.eqns)
    if error.variables & trace.observer.computed.keys():
        raise ExportError(
            f"{error.reason}, and that size depends on data, so it cannot be compiled for.",
            Suggestion("return the array, and apply the op in a second call."),
            location=location,
        )
    return dict.fromkeys(error.variables, Report(error.strategy, error.reason, location))


class Staged:
    """A trace with some of its variables padded.

    Attributes:
        layout: The shapes at capacity of the trace's inputs and outputs.
    """

    def __init__(
        self,
        trace: Trace,
        padded: Collection[str],
        constants: Sequence[Any],
        strip_debug: bool = False,
        grown: Mapping[Size, Size] | None = None,
    ) -> None:
        self._trace = trace
        self._constants = constants
        self._strip_debug = strip_debug
        variables = trace.region.variables
        ranges = {name: (v.low, v.high) for name, v in variables.items()}
        self.capacities = capacities = Capacities(
            ranges, padded, trace.observer.computed, trace.aliases(), grown
        )

        def at_capacity(aval: Any) -> ArraySpec:
            shape = tuple(map(capacities.of, capacities.shape(aval.shape)))
            return ArraySpec(shape, aval.dtype, aval.weak_type)

        counts = [ArraySpec((), np.dtype(np.int32))] * len(trace.observer.computed)
        self.layout = Layout(
            padded=tuple(name for name in variables if name in padded),
            inputs=[
                *map(at_capacity, map(jax.typeof, constants)),
                *map(at_capacity, trace.jaxpr.in_avals),
            ],
            outputs=[*map(at_capacity, trace.jaxpr.out_avals), *counts],
        )

    def shape(self, spec: ArraySpec, dims: Mapping[str, Any]) -> tuple[Any, ...]:
        """The shape of an input of `layout`, written as the mask rules write it."""
        return tuple(
            jax.core.max_dim(to_jax(size, dims), 1)
            if self.capacities.is_padded(size)
            else to_jax(size, dims)
            for size in spec.shape
        )

    def __call__(self, dims: Mapping[str, Any], *args: Any, same_scope: bool = False) -> list[Any]:
        """Runs on `[sizes,] *constants, *weights, *arguments`, at the capacities `dims`.

        Returns the outputs, and then the value of each data-dependent variable.
        """
        trace, padded = self._trace, self.layout.padded
        sizes, arrays = (args[0], args[1:]) if padded else ((), args)
        extents = Extents(self.capacities, dims, {name: sizes[i] for i, name in enumerate(padded)})
        count = len(self._constants)
        constants = dict(zip(map(id, self._constants), arrays[:count], strict=True))
        interpreter = Interpreter(
            extents, constants, strip_debug=self._strip_debug, same_scope=same_scope
        )
        with trace.active():
            outputs = interpreter.call(trace.jaxpr, *arrays[count:])
        # A size that was computed inside a loop or a branch is not known out here: 0 says so.
        counts = {n: extents.variables.get(n, np.int32(0)) for n in trace.observer.computed}
        for size in (
            *(size for aval in trace.jaxpr.out_avals for size in self.capacities.shape(aval.shape)),
            *(guard.condition.size for guard in trace.deferred),
        ):
            extents.require_defined(size)
        return [*outputs, *counts.values()]
