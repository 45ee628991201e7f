"""What the passes are given, and the typed failures that make the pipeline start again."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jaxlib.mlir import ir

from polyshape.bucketing import survey
from polyshape.bucketing.policies import Policy
from polyshape.frontend import frames
from polyshape.inputs.options import Options
from polyshape.inputs.signature import Signature
from polyshape.ir.sizes import Report, capacities_at, with_rooms
from polyshape.ir.trace import Trace
from polyshape.ir.wording import in_users_words
from polyshape.kernels.grouping import work
from polyshape.kernels.grouping.schedule import Schedule
from polyshape.lowering import compat
from polyshape.lowering.errors import Error, RefinementError, Suggestion

# How JAX refuses a symbolic size where it needs a number, or an op that it cannot batch or lower.
_JAX_LIMITS = (
    jax.errors.InconclusiveDimensionOperation,
    RuntimeError,
    TypeError,
    ValueError,
    AssertionError,
    ir.MLIRError,
)
# These files do no arithmetic on symbolic sizes, so an error raised in one is a bug of ours.
_PASSES = os.path.dirname(__file__) + os.sep


@dataclasses.dataclass(frozen=True)
class Job:
    """One trace to compile.

    Attributes:
        name: The function's.
        buckets: The bucket of each dimension at the trace's point. Programs are tried out there.
        fallbacks: By variable, those that are exact or baked.
        baked: For each padded program to make, the capacities to build into it.
        failure: Why the padded program could not be lowered, if it could not.
        example: The sizes of the user's example.
        lanes: How many lanes its schedule is meant for.
    """

    name: str
    trace: Trace
    signature: Signature
    policies: Mapping[str, Policy]
    buckets: Mapping[str, int]
    options: Options
    fallbacks: Mapping[str, Report] = dataclasses.field(default_factory=dict)
    baked: Sequence[Mapping[str, int]] = ({},)
    failure: NotSymbolic | None = None
    example: Mapping[str, int] = dataclasses.field(default_factory=dict)
    lanes: int = 1

    @property
    def padded(self) -> list[str]:
        """The variables to pad."""
        exact = {name for name, report in self.fallbacks.items() if report.strategy != "baked"}
        return [
            name
            for name, variable in self.trace.variables.items()
            if name not in exact and not self.is_exact(variable.dim)
        ]

    def is_exact(self, dim: str) -> bool:
        return dim in self.policies and self.policies[dim].kind == "exact"

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each dimension at the trace's point."""
        return {name: self.trace.point[name] for name in self.signature.dims}

    def capacities(self, padded: Sequence[str]) -> dict[str, int]:
        """Those of the variables at the trace's point."""
        point = self.trace.point
        found = capacities_at(self.trace.variables, point, padded, {**point, **self.buckets})
        return with_rooms(self.trace.computed, self.trace.sized, found, {})

    @functools.cached_property
    def schedule(self) -> Schedule | None:
        """What the mask transform runs in place of the jaxpr, if the kernels are worth it."""
        trace, options = self.trace, self.options
        is_for_cpu = "cpu" in options.platforms or not options.platforms
        is_sharded = options.has_shardings or not jax.sharding.get_abstract_mesh().empty
        if not (options.kernels and self.padded and is_for_cpu) or is_sharded:
            return None
        if any(survey.runs_any(eqn, ["shard_map"]) for eqn in trace.jaxpr.eqns):
            return None
        holes = set(map(id, trace.generalised.holes if trace.generalised else ()))
        capacities, sizes = trace.capacities(self.padded), trace.typical_sizes()
        return work.worthwhile_schedule(trace.jaxpr, capacities, holes, sizes, self.lanes)


class NotSymbolic(Exception):
    """JAX cannot trace or lower a program while its sizes are symbolic, or it cannot be refined.

    Attributes:
        error: What was raised.
        location: The user's line behind it.
        fix: The advice, if a `max` would get past it.
    """

    def __init__(
        self, error: Exception, location: str | None = None, fix: Suggestion | None = None
    ) -> None:
        super().__init__(frames.summary(error))
        self.error = error
        self.fix = fix
        self.location = location or (
            error.location if isinstance(error, Error) else frames.error_location(error)
        )


class NeedsEachSize(Exception):
    """Some dimensions must be traced and compiled at each size. `reports` says which, and why."""

    def __init__(self, reports: Mapping[str, Report]) -> None:
        super().__init__(reports)
        self.reports = reports


class CannotLower(NotSymbolic):
    """Neither a padded nor an exact program can be made, so some dimension must be concrete."""


@contextlib.contextmanager
def symbolic_limits(trace: Trace) -> Iterator[None]:
    """Turns the errors that mean `NotSymbolic` into that. Any other passes through."""
    try:
        with in_users_words(trace.variables):
            yield
    except (RefinementError, compat.MissingName) as error:
        raise NotSymbolic(error) from error
    except Error:
        raise
    except _JAX_LIMITS as error:
        if frames.raised_in(error).startswith(_PASSES):
            raise
        raise NotSymbolic(error) from error
    except AttributeError as error:
        missing_on: Any = error.obj
        if not isinstance(missing_on, compat.DimExpr):
            raise
        raise NotSymbolic(error) from error
